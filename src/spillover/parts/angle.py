"""The angle loss, as an edit of the logit loss's backward pass."""

from dataclasses import dataclass

from torch import Tensor

from spillover.core.errors import require
from spillover.core.rules import Binding, Flow, State, Stateless
from spillover.core.sites import Kind, SiteMap
from spillover.core.tensors import divide, image_axes, image_norm, unit_length
from spillover.parts.depth import stages


@dataclass(frozen=True)
class FollowAngle(Stateless):
    """A logit's gradient at the classifier's input is its row of weights. This turns it into the gradient
    of the cosine between that row and the input."""

    def bind(self, sites: SiteMap) -> Binding:
        sites.select("The angle loss", Kind.LINEAR)
        # A distilled model has two classifiers, side by side.
        heads = stages(sites.of(Kind.CONV, Kind.LINEAR))[-1]
        require(
            len(heads[0].shape) == 1,
            f"The angle loss needs a linear classifier as the last layer, and {sites.model} has none.",
        )
        return Binding([(site, self) for site in heads], {"layers": [site.module for site in heads]})

    def backward(self, flow: Flow, state: State) -> Tensor:
        row, features = unit_length(flow.input_gradient), unit_length(flow.input)
        cosine = (row * features).sum(image_axes(row), keepdim=True)
        return divide(row - cosine * features, image_norm(flow.input))
