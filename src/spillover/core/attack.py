"""An attack is one frozen value: a budget, and a part in each slot of the loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

from torch import Tensor

from spillover.core.budget import Budget, LInf
from spillover.core.errors import require
from spillover.core.rules import Refinement
from spillover.core.streams import Streams

MAX_STEPS = 10_000


@dataclass(frozen=True)
class Batch:
    """What stays fixed while one batch is attacked. `labels` holds the targets of a targeted attack."""

    clean: Tensor
    labels: Tensor
    streams: Streams
    budget: Budget
    step_size: float


class Estimator(Protocol):
    def __call__(
        self, gradient_at: Callable[[Tensor], Tensor], images: Tensor, state: Any, batch: Batch
    ) -> tuple[Tensor, Any]:
        """Choose where to sample gradients and combine them. `state` is None on the first step."""


class Update(Protocol):
    def __call__(self, direction: Tensor, state: Any, batch: Batch) -> tuple[Tensor, Any]:
        """One link in the chain from gradient to step. `state` is None on the first step."""


class Transform(Protocol):
    @property
    def copies(self) -> int: ...

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        """One differentiable view of the images. Copies run one at a time, so memory does not grow."""


class Loss(Protocol):
    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One value per image, which rises as the model moves away from the label."""


class Ensemble(Protocol):
    def __call__(self, members: Sequence[Callable[[Tensor], Tensor]], images: Tensor) -> Tensor:
        """One set of logits from several surrogates."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """Make one with `spillover.attack`, and change its parts with `dataclasses.replace`."""

    name: str = "custom"
    estimator: Estimator
    updates: tuple[Update, ...]
    loss: Loss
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

    @property
    def resolved_step_size(self) -> float:
        return self.budget.eps / self.steps if self.step_size is None else self.step_size

    def describe(self) -> dict[str, Any]:
        """Every setting of every part, as JSON values."""
        return {**_describe(self), "step_size": self.resolved_step_size}


def _describe(value: Any) -> Any:
    if is_dataclass(value):
        settings = {field.name: _describe(getattr(value, field.name)) for field in fields(value)}
        return {"part": type(value).__name__, **settings}
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if isinstance(value, dict):
        return {key: _describe(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
