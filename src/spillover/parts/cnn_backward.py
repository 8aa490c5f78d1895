"""Published edits of a CNN's backward pass. `start` is the first branch that is edited, counted from 0."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, Flow, Rule, State, Stateless
from spillover.core.sites import Kind, Site, SiteMap, Window
from spillover.core.tensors import divide, image_norm
from spillover.parts import depth


@dataclass(frozen=True)
class ScaleGradient(Stateless):
    scale: float

    def backward(self, flow: Flow, state: State) -> Tensor:
        return flow.input_gradient * self.scale


@dataclass(frozen=True)
class DampBranches:
    """SGM: scale the gradient through branches. In a residual CNN, each stage's first block is exempt.

    `decay` defaults to the published 0.2 there, and otherwise to DenseNet's 0.5.
    """

    decay: float | None = None

    def __post_init__(self) -> None:
        require_in("SGM's decay", self.decay, "[0, 1)")

    def bind(self, sites: SiteMap) -> Binding:
        branches = sites.select("SGM", Kind.BRANCH)
        is_residual_cnn = not (depth.is_dense(branches) or sites.of(Kind.ATTENTION_MAP))
        if is_residual_cnn:
            branches = depth.past_stage_starts(branches)
        rule = ScaleGradient((0.2 if is_residual_cnn else 0.5) if self.decay is None else self.decay)
        return Binding([(site, rule) for site in branches], {"decay": rule.scale})


@dataclass(frozen=True, kw_only=True)
class LinearBackward(Stateless):
    """LinBP: skip the activations inside late branches, then restore the norm of each branch's gradient.

    A network without branches only skips its last activations.
    """

    start: int | None = None
    decay: float = 1.0

    def __post_init__(self) -> None:
        require_in("LinBP's decay", self.decay, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        activations = sites.select("LinBP", Kind.ACTIVATION)
        if not sites.of(Kind.BRANCH):
            skipped = depth.late_activations(sites, "LinBP", self.start, activations)
            return Binding([(site, _Identity()) for site in skipped])
        branches, rules = depth.late_branches(sites, "LinBP", self.start), list[tuple[Site, Rule]]()
        for branch in branches:
            if skipped := depth.inside(sites, branch, Kind.ACTIVATION):
                rules += [*((site, _Identity()) for site in skipped), (branch, self)]
        return Binding(rules, {"start": branches[0].index})

    def merge(self, edited: Tensor, true: Tensor) -> Tensor:
        return edited * (self.decay * divide(image_norm(true), image_norm(edited)))


@dataclass(frozen=True)
class _Identity(Stateless):
    def backward(self, flow: Flow, state: State) -> Tensor:
        return flow.output_gradient


@dataclass(frozen=True, kw_only=True)
class SoftplusBackward(Stateless):
    """ConBP: late ReLUs take the derivative of a softplus. Its published settings are unconfirmed."""

    sharpness: float = 1.0
    start: int | None = None

    def __post_init__(self) -> None:
        require_in("ConBP's sharpness", self.sharpness, "(0, 1000]")

    def bind(self, sites: SiteMap) -> Binding:
        chosen = depth.late_activations(sites, "ConBP", self.start, depth.relus(sites, "ConBP"))
        return Binding([(site, self) for site in chosen], {"activations": len(chosen)})

    def backward(self, flow: Flow, state: State) -> Tensor:
        return flow.output_gradient * (self.sharpness * flow.input).sigmoid_()


@dataclass(frozen=True, kw_only=True)
class RecoverGradient(Stateless):
    """BPA: late ReLUs take SiLU's derivative, and max-pools a softmax over each window.

    `temperature` defaults to ResNet's 10, or without branches to VGG's 1.
    """

    temperature: float | None = None
    start: int | None = None

    def __post_init__(self) -> None:
        require_in("BPA's temperature", self.temperature, "(0, 1000]")

    def bind(self, sites: SiteMap) -> Binding:
        chosen = depth.late_activations(sites, "BPA", self.start, depth.relus(sites, "BPA"))
        require(chosen, f"BPA finds no ReLU in the late blocks of {sites.model}.")
        temperature = self.temperature or (10.0 if sites.of(Kind.BRANCH) else 1.0)
        pools = [
            (site, SoftmaxPool(site.window, temperature)) for site in sites.of(Kind.MAX_POOL) if site.window
        ]
        return Binding([*pools, *((site, self) for site in chosen)], {"temperature": temperature})

    def backward(self, flow: Flow, state: State) -> Tensor:
        return torch.ops.aten.silu_backward(flow.output_gradient, flow.input)


@dataclass(frozen=True)
class SoftmaxPool(Stateless):
    window: Window
    temperature: float

    def backward(self, flow: Flow, state: State) -> Tensor:
        window, above = self.window, flow.output_gradient
        (top, left), (height, width) = window.padding, flow.input.shape[2:]
        # A pool that rounds its size up reaches one stride past its padding.
        border = left, left + window.stride[1], top, top + window.stride[0]
        padded = F.pad(flow.input * self.temperature, border, value=-torch.inf)
        taps = [
            [slice(tap * gap, tap * gap + (count - 1) * stride + 1, stride) for tap in range(size)]
            for size, gap, stride, count in zip(
                window.kernel, window.dilation, window.stride, above.shape[2:], strict=True
            )
        ]
        views = [padded[:, :, rows, columns] for rows, columns in product(*taps)]
        # With the window's maximum subtracted, nothing overflows.
        largest = views[0]
        for view in views[1:]:
            largest = torch.maximum(largest, view)
        weights = [(view - largest).clamp_(min=-60).exp_() for view in views]
        share, result = above / sum(weights), torch.zeros_like(padded)
        for (rows, columns), weight in zip(product(*taps), weights, strict=True):
            result[:, :, rows, columns].addcmul_(weight, share)
        return result[:, :, top : top + height, left : left + width]
