"""Links in the chain from a gradient to a step."""

from dataclasses import dataclass

from torch import Tensor

from spillover.core.attack import Batch
from spillover.core.errors import require
from spillover.core.tensors import divide, image_mean


@dataclass(frozen=True)
class Normalize:
    """Divide by the mean magnitude. The papers print the L1 norm, which gives the same signs."""

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        return divide(direction, image_mean(direction.abs())), None


@dataclass(frozen=True)
class Momentum:
    """Accumulate directions (FPR, Algorithm 1, line 8)."""

    decay: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.decay <= 2, f"Momentum must lie between 0 and 2; got {self.decay}.")

    def __call__(self, direction: Tensor, velocity: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        velocity = direction if velocity is None else direction.add(velocity, alpha=self.decay)
        return velocity, velocity


@dataclass(frozen=True)
class Steepest:
    """The sign under L-infinity; the unit vector under L2."""

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        return batch.budget.steepest(direction), None
