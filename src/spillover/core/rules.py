"""Rules say what happens at a site; refinements say which rule goes where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from spillover.core.sites import Site, SiteMap
from spillover.core.streams import Streams


class Pass(NamedTuple):
    """One forward and backward pass: a stream for each row of the batch, and the model's number format."""

    streams: Streams
    dtype: torch.dtype


@runtime_checkable
class ForwardRule(Protocol):
    """Edits a site's value, which it always sees with the batch as the first axis."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        """The rule's input for one pass. It runs outside compiled code, so draw random numbers here."""

    def forward(self, value: Tensor, state: Tensor) -> tuple[Tensor, Tensor | None]:
        """The new value, and what to carry to this batch's next pass."""


class Flow(NamedTuple):
    """The backward pass at a site. Where the site is a value, not an operator, both gradients start equal."""

    input: Tensor
    output_gradient: Tensor
    input_gradient: Tensor


class BackwardRule(Protocol):
    """Edits the gradient that leaves a site. The forward pass is untouched."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor: ...

    def backward(self, flow: Flow, state: Tensor) -> Tensor:
        """The new input gradient."""


Rule = ForwardRule | BackwardRule


@dataclass(frozen=True)
class Binding:
    """A refinement fitted to one model. `settings` goes into the run's record, `note` to the user."""

    rules: Sequence[tuple[Site, Rule]]
    settings: Mapping[str, object] = field(default_factory=dict)
    note: str = ""


class Refinement(Protocol):
    def bind(self, sites: SiteMap) -> Binding: ...
