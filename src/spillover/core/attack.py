"""An attack is one frozen value: a budget, and a part in each slot of the loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from spillover.core.budget import Budget, LInf
from spillover.core.errors import require
from spillover.core.rules import Checked, Dials, Refinement, Rule
from spillover.core.sites import SiteMap
from spillover.core.streams import Streams

MAX_STEPS = 10_000
MAX_COPIES = 1_000
MAX_GRADIENTS = 1_000_000


class Pool(NamedTuple):
    """Fixed clean images for parts that mix in other pictures, with the first surrogate's predictions."""

    images: Tensor
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What parts know of a batch at one step. `labels` holds the targets of a targeted attack, and
    `update_states` pairs each link of the update chain with the state that the last step left it in."""

    clean: Tensor
    current: Tensor
    labels: Tensor
    streams: Streams
    budget: Budget
    step_size: float
    pool: Callable[[], Pool]
    is_last_step: bool = False
    # The share of the steps that have been taken.
    progress: float = 0.0
    steps: int = 1
    update_states: tuple[tuple["Update", Any], ...] = ()
    targeted: bool = False
    # What the earlier attack of a `Guided` loss made of the images.
    guide: Tensor | None = None

    @property
    def pixel_step(self) -> float:
        """How far a step moves a typical pixel. Under L-infinity it is the step size."""
        return self.step_size * self.budget.per_pixel(self.clean) / self.budget.eps


class Sighting(NamedTuple):
    """What a part may know of a surrogate. `side` is that of its own input, after any resizing.

    `sites` is None where the model cannot be captured. `runs_at` says whether it has the same sites at some
    share of its side.
    """

    name: str
    weights_hash: str
    identity: str
    side: int
    image_side: int
    sites: SiteMap | None
    runs_at: Callable[[float], bool]


class Gradient(Protocol):
    @property
    def members(self) -> int: ...

    @property
    def logits(self) -> Tensor:
        """Those that the loss saw in the last call, averaged over the copies."""

    @property
    def losses(self) -> Tensor:
        """Each image's loss in the last call, with the sign that the attack raises."""

    @property
    def probes(self) -> Sequence["Probe"]:
        """The members that have a rule whose role is `Role.GIVES_FEATURES`."""

    def __call__(
        self,
        images: Tensor,
        *,
        member: int | None = None,
        dials: Dials | None = None,
        transformed: bool = True,
        through: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The loss's gradient, averaged over the transforms' copies: the ensemble's, or one member's.

        The logits pass `through` a function on their way to the loss.
        """

    def logits_at(self, images: Tensor) -> Tensor:
        """The ensemble's, from a forward pass alone and without the transforms."""


class Estimator(Protocol):
    def __call__(self, gradient_at: Gradient, images: Tensor, state: Any, batch: Batch) -> tuple[Tensor, Any]:
        """Choose where to sample gradients and combine them. `state` is None on the first step."""


class Update(Protocol):
    def __call__(self, direction: Tensor, state: Any, batch: Batch, /) -> tuple[Tensor, Any]:
        """One link in the chain from gradient to step. `state` is None on the first step."""


class Transform(Protocol):
    @property
    def copies(self) -> int: ...

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        """One differentiable view of the images. Copies run one at a time, so memory does not grow."""


class Loss(Protocol):
    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One value per image, which rises as the model moves away from the label."""


@runtime_checkable
class Anchored(Protocol):
    """A loss that must know what the surrogates make of the clean images."""

    def anchored(self, clean_logits: Tensor) -> Loss: ...


@runtime_checkable
class Guided(Protocol):
    """A loss that builds on an earlier attack, whose images it finds in `Batch.guide`."""

    def guide(self, attack: "Attack") -> "Attack": ...


class Probe(Protocol):
    """One surrogate's features at a feature loss's layer, with the channels as the second axis."""

    @property
    def tap(self) -> Rule:
        """The rule that gives the features."""

    def features(self, images: Tensor) -> Tensor: ...

    def feature_gradient(
        self, images: Tensor, score: Callable[[Tensor], Tensor], *, transformed: bool = True
    ) -> Tensor:
        """The gradient, with respect to the features, of a score of the logits."""

    def image_gradient(self, images: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
        """The same with respect to the images, without the transforms."""


@runtime_checkable
class FeatureLoss(Refinement, Protocol):
    """A loss on one layer. It binds a rule there whose role is `Role.GIVES_FEATURES`."""

    def reference(self, probe: Probe, batch: Batch) -> Any:
        """What the loss compares with, worked out once for each batch and surrogate."""

    def __call__(self, features: Tensor, reference: Any) -> Tensor: ...


@runtime_checkable
class Adaptive(Protocol):
    """A refinement that waits to see the surrogates."""

    def adapt(self, attack: "Attack", models: Sequence[Sighting]) -> tuple["Attack", list[str]]:
        """The attack to run in this one's place, and notes on the choice."""


@runtime_checkable
class Scaled(Protocol):
    """A refinement whose surrogate runs at this share of its side."""

    @property
    def resolution(self) -> float: ...


class Ensemble(Protocol):
    def __call__(self, members: Sequence[Callable[[Tensor], Tensor]], images: Tensor) -> Tensor:
        """One set of logits from several surrogates."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """Make one with `spillover.attack`, and change its parts with `dataclasses.replace`."""

    name: str = "custom"
    estimator: Estimator
    updates: tuple[Update, ...]
    loss: Loss | FeatureLoss
    ensemble: Ensemble
    transforms: tuple[Transform, ...] = ()
    refinements: tuple[Refinement, ...] = ()
    budget: Budget = LInf()  # noqa: RUF009
    steps: int = 10
    step_size: float | None = None
    random_start: bool = False
    targeted: bool = False

    def __post_init__(self) -> None:
        require(
            isinstance(self.steps, int) and 1 <= self.steps <= MAX_STEPS,
            f"steps must be a whole number from 1 to {MAX_STEPS}; got {self.steps}.",
        )
        size = self.resolved_step_size
        require(math.isfinite(size) and size > 0, f"The step size must be above zero; got {size:g}.")
        require(
            size < 1 or not isinstance(self.budget, LInf),
            f"A step size of {size:g} covers all of [0, 1]: did you mean {size:g}/255?",
        )
        require(
            1 <= self.copies <= MAX_COPIES,
            f"Copies multiply across transforms, to {self.copies} here; the limit is {MAX_COPIES}.",
        )
        for part in (self.estimator, *self.updates, self.loss, *self.transforms, *self.refinements):
            if isinstance(part, Checked):
                part.check(self)

    @property
    def copies(self) -> int:
        return math.prod(transform.copies for transform in self.transforms)

    @property
    def resolved_step_size(self) -> float:
        return self.budget.eps / self.steps if self.step_size is None else self.step_size
