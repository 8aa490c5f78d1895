"""Links in the chain from a gradient to a step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import Attack, Batch
from spillover.core.budget import LInf
from spillover.core.errors import require, require_in
from spillover.core.tensors import divide, image_norm, normalised


@dataclass(frozen=True)
class Normalize:
    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        return normalised(direction), None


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


@dataclass(frozen=True)
class RewardLength:
    """PNA: add the gradient of `weight` times the perturbation's L2 norm."""

    weight: float = 0.1

    def __post_init__(self) -> None:
        require_in("PNA's length weight", self.weight, "(0, 100]")

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        change = batch.current - batch.clean
        return direction.add(divide(change, image_norm(change)), alpha=self.weight), None


@dataclass(frozen=True)
class FavourBrightness:
    """Add `weight` times the channels' mean. Models agree more on brightness than on colour."""

    weight: float = 2.0

    def __post_init__(self) -> None:
        require_in("The brightness's weight", self.weight, "[0, 100]")

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        return direction.add(direction.mean(1, keepdim=True), alpha=self.weight), None


def _require_odd(what: str, size: int) -> None:
    require(size % 2 and 3 <= size <= 99, f"{what} must be an odd number from 3 to 99; got {size}.")


def _filtered(images: Tensor, kernel: Tensor) -> Tensor:
    channels = images.shape[1]
    return F.conv2d(images, kernel.repeat(channels, 1, 1, 1), padding="same", groups=channels)


@dataclass(frozen=True)
class SmoothGradient:
    """TI: a Gaussian blur out to three deviations, as in the authors' code; the paper prints a wider one."""

    size: int = 15

    def __post_init__(self) -> None:
        _require_odd("TI's size", self.size)

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        points = torch.linspace(-3, 3, self.size, dtype=direction.dtype, device=direction.device)
        taps = (-(points**2) / 2).softmax(0)
        return _filtered(_filtered(direction, taps[:, None]), taps[None]), None


@dataclass(frozen=True)
class DampFlips:
    """GRA: a pixel's step shrinks by `decay` each time that its sign flips."""

    decay: float = 0.94

    def __post_init__(self) -> None:
        require_in("GRA's decay", self.decay, "(0, 1]")

    def __call__(
        self, direction: Tensor, state: tuple[Tensor, Tensor] | None, batch: Batch
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        factor, before = state or (torch.full_like(direction, 1 / self.decay), torch.zeros_like(direction))
        signs = direction.sign()
        factor = torch.where(signs == before, factor, factor * self.decay)
        return factor * direction, (factor, signs)


@dataclass(frozen=True, kw_only=True)
class SpillToNeighbours:
    """PI: take a longer step, and hand what overflows the budget to the pixels around.

    `spill` is the size of what they get, as a share of the longer step.
    """

    amplification: float = 10.0
    spill: float = 1.0
    size: int = 3

    def __post_init__(self) -> None:
        require_in("PI's amplification", self.amplification, "[1, 100]")
        require_in("PI's spill", self.spill, "(0, 100]")
        _require_odd("PI's size", self.size)

    def check(self, attack: Attack) -> None:
        require(
            isinstance(attack.budget, LInf), "PI moves what overflows a pixel's budget, so it needs linf."
        )

    def __call__(self, signs: Tensor, total: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        # Lengths here are in steps. The slack keeps rounding from counting a full budget as overflow.
        step, room = self.amplification * signs, batch.budget.eps / batch.step_size * (1 + 1e-6)
        total = step if total is None else total + step
        offsets = torch.arange(self.size**2, device=signs.device).view(self.size, self.size)
        around = _filtered(F.softshrink(total, room), (offsets != self.size**2 // 2).to(signs.dtype))
        spilled = self.spill * self.amplification * F.hardshrink(around, 1e-3).sign()
        return step + spilled, total + spilled
