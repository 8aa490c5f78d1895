"""Estimators that make their own views, because a view depends on the model's answer to another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Attack, Batch, FeatureLoss, Gradient
from spillover.core.errors import require, require_in
from spillover.core.tensors import beside, straight_through
from spillover.parts.transforms import DiverseInput
from spillover.parts.warps import sample


def pulled_back(
    gradient_at: Callable[[Tensor], Tensor], view_of: Callable[[Tensor], Tensor], source: Tensor
) -> Tensor:
    """The gradient at a view, with respect to what the view is made from."""
    source = source.detach().requires_grad_()
    with torch.enable_grad():
        view = view_of(source)
    return torch.autograd.grad(view, source, gradient_at(view.detach()))[0]


@dataclass(frozen=True)
class FusedScales:
    """DEM: one loss, of the mean logits of a DI view at each of the `ratios`.

    All views but one also take a forward pass beforehand, so that only one pass is in memory at a time.
    """

    ratios: tuple[float, ...] = (1.14, 1.27, 1.4, 1.53, 1.66)

    def __post_init__(self) -> None:
        require_in("The number of DEM's ratios", len(self.ratios), f"[2, {MAX_COPIES}]")
        for ratio in self.ratios:
            require_in("DEM's ratios", ratio, "(1, 4]")

    def check(self, attack: Attack) -> None:
        require(
            not isinstance(attack.loss, FeatureLoss), "DEM averages logits, which a feature loss ignores."
        )

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        first, *others = (
            partial(DiverseInput(probability=1, ratio=ratio).apply, draws=batch.streams.fractions(4))
            for ratio in self.ratios
        )
        rest, count = sum(gradient_at.logits_at(view_of(images)) for view_of in others), len(self.ratios)
        total = pulled_back(partial(gradient_at, through=lambda own: (own + rest) / count), first, images)
        mean = gradient_at.logits
        at_mean = partial(gradient_at, through=lambda own: straight_through(mean, own / count))
        return sum((pulled_back(at_mean, view_of, images) for view_of in others), total), None


@dataclass(frozen=True, kw_only=True)
class EasedWarps:
    """DeCowA: average over warps that move the image's centre, each after one step that lowers the loss."""

    samples: int = 20
    reach: float = 1.0
    rate: float = 0.01

    def __post_init__(self) -> None:
        require_in("DeCowA's samples", self.samples, f"[1, {MAX_COPIES}]")
        require_in("DeCowA's reach", self.reach, "(0, 2]")
        require_in("DeCowA's rate", self.rate, "(0, 100]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        total = torch.zeros_like(images)
        for _ in range(self.samples):
            moves = beside(images, self.reach * (2 * batch.streams.fractions(2) - 1))
            moves = moves - self.rate * pulled_back(gradient_at, partial(warped, images), moves)
            # A broken gradient is already on record, and sampling at NaN is undefined.
            total += pulled_back(gradient_at, partial(warped, moves=moves.nan_to_num(0, 0, 0)), images)
        return total / self.samples, None


def warped(images: Tensor, moves: Tensor) -> Tensor:
    """The centre reads from `moves` away, across and then down, where the image spans -1 to 1."""
    bump = beside(images, _bump(*images.shape[2:]))

    def along(side: int, move: Tensor, axis: int) -> Tensor:
        places = beside(images, np.linspace(-1, 1, side)).unsqueeze(1 - axis) + bump * move[:, None, None]
        return ((places + 1) * side - 1) / 2

    rows, columns = (along(side, moves[:, 1 - axis], axis) for axis, side in enumerate(images.shape[2:]))
    return sample(images, rows, columns, "bilinear", outside="zeros")


@lru_cache(4)
def _bump(height: int, width: int) -> np.ndarray:
    """The thin-plate spline that is 1 at the centre of a 3 by 3 grid, and 0 at its other points."""
    knots = np.array(list(product((-1.0, 0.0, 1.0), repeat=2)))

    def terms(points: np.ndarray) -> np.ndarray:
        squares = np.square(points[..., None, :] - knots).sum(-1)
        return np.concatenate([squares * np.log(squares + 1e-9), np.ones_like(points[..., :1]), points], -1)

    at_knots = terms(knots)
    system = np.vstack([at_knots, np.pad(at_knots[:, len(knots) :].T, ((0, 0), (0, 3)))])
    weights = np.linalg.solve(system, np.eye(len(system))[len(knots) // 2])
    pixels = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return terms(np.stack(pixels, -1)) @ weights
