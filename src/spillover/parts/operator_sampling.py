"""OPS (CVPR 2025): gradients over many noises and many chains of simple operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.functional import rotate

from spillover.core.attack import Batch, Gradient
from spillover.core.errors import require_in
from spillover.parts.transforms import DiverseInput

Operator = Callable[[Tensor, np.random.Generator], Tensor]
_RADII = (0.5, 1, 1.5, 2, 2.5, 3)


def _flip(axis: int, image: Tensor, stream: np.random.Generator) -> Tensor:
    return image.flip(axis)


def _roll(axis: int, image: Tensor, stream: np.random.Generator) -> Tensor:
    return image.roll(int(stream.integers(image.shape[axis])), axis)


def _rotate(angle: float, image: Tensor, stream: np.random.Generator) -> Tensor:
    return rotate(image, angle)


def _divide(divisor: int, image: Tensor, stream: np.random.Generator) -> Tensor:
    return image / divisor


def _resize_and_pad(ratio: float, image: Tensor, stream: np.random.Generator) -> Tensor:
    return DiverseInput(probability=1, ratio=ratio).apply(image, stream.random((1, 4)))


OPERATORS: tuple[Operator, ...] = (
    *(partial(move, axis) for move in (_flip, _roll) for axis in (2, 3)),
    *(partial(_rotate, angle) for angle in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *(partial(_divide, divisor) for divisor in range(1, 9)),
    *(partial(_resize_and_pad, tenths / 10) for tenths in range(11, 30, 2)),
)


def _chained(image: Tensor, stream: np.random.Generator) -> Tensor:
    for index in stream.integers(len(OPERATORS), size=stream.integers(2, 5)):
        image = OPERATORS[index](image, stream)
    return image


@dataclass(frozen=True, kw_only=True)
class OperatorSampling:
    """Each step takes `noises` from a pool that is drawn once, and `operators` chains for each of them."""

    noises: int = 10
    operators: int = 20

    def __post_init__(self) -> None:
        require_in("OPS's noises", self.noises, "[1, 50]")
        require_in("OPS's operators", self.operators, "[1, 50]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, pool: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        streams = batch.streams
        if pool is None:
            pool = images.new_empty(len(images), len(_RADII) * self.noises, *images.shape[1:])
            for index, noise in enumerate(pool.unbind(1)):
                noise.copy_(_RADII[index % len(_RADII)] * batch.budget.sample(images, streams))
        total = gradient_at(images)
        for picks in streams.fractions(pool.shape[1]).argsort(1).T[: self.noises]:
            noisy = (
                images + torch.stack([row[pick] for row, pick in zip(pool, picks, strict=True)])
            ).requires_grad_()
            for _ in range(self.operators):
                with torch.enable_grad():
                    view = torch.cat(
                        [_chained(*pair) for pair in zip(noisy.split(1), streams.host, strict=True)]
                    )
                total = total + torch.autograd.grad(view, noisy, gradient_at(view.detach()))[0]
        return total / (self.noises * self.operators + 1), pool
