"""Rules say what happens at a site; refinements say which rule goes where."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from spillover.core.sites import Site, SiteMap
from spillover.core.streams import Streams

# A tensor, or a tuple of them.
State = Any
# Values that an estimator sets for one pass, by the class of the rule that reads them.
Dials = Mapping[type, Any]


class Role(Enum):
    """A forward rule with a `role` carries its site's value out, and the loop makes use of it.

    A rule that reads the clean view may have a `noise`: the deviation of fresh noise on the clean image.
    """

    GIVES_FEATURES = auto()
    READS_CLEAN_VIEW = auto()
    READS_CLEAN_AND_POOL = auto()


class Pass(NamedTuple):
    """One forward and backward pass: a stream for each row of the batch, and the model's number format.

    `clean` and `pool` are the site's values on those images, for a rule whose role asks for them. They are
    None while they are being recorded. `fooled` marks the images on which the previous pass succeeded.
    """

    streams: Streams
    dtype: torch.dtype
    dial: Any = None
    clean: Tensor | None = None
    pool: Tensor | None = None
    fooled: Tensor | None = None


class Stateless:
    """A base for rules that need no input for a pass."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> State:
        return ()


@dataclass
class Notebook:
    """What one member's rules learn from the backward passes of one batch."""

    pages: dict[object, Any] = field(default_factory=dict)
    # Tensors in this pass's states, each with the function that is to be told its gradient.
    listeners: list[tuple[Tensor, Callable[[Tensor], None]]] = field(default_factory=list)
    is_rehearsal: bool = False


class KeepsNotes:
    """A base for rules whose dial is the `Notebook`, or None in a pass that only records or checks.

    If one `rehearses`, every pass is run twice at the same point, and only the second gradient is used.
    """

    rehearses: ClassVar[bool] = False


@runtime_checkable
class ForwardRule(Protocol):
    """Edits a site's value, which it always sees with the batch as the first axis."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> State:
        """The rule's input for one pass. It runs outside compiled code, so draw random numbers here."""

    def forward(self, value: Tensor, state: State) -> tuple[Tensor, Tensor | None]:
        """The new value, and what to carry to this batch's next pass."""


class Flow(NamedTuple):
    """The backward pass at a site. Where the site is a value, not an operator, both gradients start equal."""

    input: Tensor
    output_gradient: Tensor
    input_gradient: Tensor


@runtime_checkable
class BackwardRule(Protocol):
    """Edits the gradient that leaves a site. The forward pass is untouched."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> State: ...

    def backward(self, flow: Flow, state: State) -> Tensor:
        """The new input gradient."""


@runtime_checkable
class TwinRule(Protocol):
    """At a branch: the branch runs a second time, without rules, so that both gradients can be compared."""

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> State: ...

    def merge(self, edited: Tensor, true: Tensor) -> Tensor:
        """The gradient that leaves the branch's input."""


Rule = ForwardRule | BackwardRule | TwinRule


@dataclass(frozen=True)
class Binding:
    """A refinement fitted to one model. `settings` goes into the run's record, `note` to the user."""

    rules: Sequence[tuple[Site, Rule]]
    settings: Mapping[str, object] = field(default_factory=dict)
    note: str = ""


class Refinement(Protocol):
    def bind(self, sites: SiteMap) -> Binding: ...


@runtime_checkable
class Checked(Protocol):
    """A part that makes no sense in some attacks."""

    def check(self, attack: Any) -> None:
        """Raise if this is one of them."""


@dataclass(frozen=True)
class OnMembers:
    """A refinement for some members of an ensemble, counted from 0."""

    refinement: Refinement
    members: tuple[int, ...]

    def bind(self, sites: SiteMap) -> Binding:
        return self.refinement.bind(sites)

    def check(self, attack: object) -> None:
        if isinstance(self.refinement, Checked):
            self.refinement.check(attack)
