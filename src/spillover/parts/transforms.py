"""Views of a whole image."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Batch
from spillover.core.errors import require_in, unknown
from spillover.core.streams import Streams
from spillover.core.tensors import beside
from spillover.parts.warps import placed

_INTERPOLATIONS = ("bilinear", "nearest")


@dataclass(frozen=True, kw_only=True)
class DiverseInput:
    """DI: at random, enlarge an image, pad it to `ratio` times its size, and resize it back."""

    probability: float = 0.5
    ratio: float = 1.1
    interpolation: str = "bilinear"
    fill: float = 0.0
    copies: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_in("DI's probability", self.probability, "(0, 1]")
        require_in("DI's ratio", self.ratio, "(1, 4]")
        require_in("DI's fill", self.fill, "[0, 1]")
        if self.interpolation not in _INTERPOLATIONS:
            raise unknown("interpolation", self.interpolation, _INTERPOLATIONS)

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return self.apply(images, batch.streams.fractions(4))

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        """Each image's draws, in [0, 1), decide whether it changes, its new size, its top and its left."""
        size = np.array(images.shape[2:])
        canvas = np.maximum((size * self.ratio + 1e-6).astype(int), size + 1)
        padded = placed(images, draws[:, 1:], size, canvas, self.interpolation, self.fill)
        views = F.interpolate(padded, size.tolist(), mode=self.interpolation)
        return torch.where(beside(images, draws[:, 0] < self.probability).view(-1, 1, 1, 1), views, images)


@dataclass(frozen=True)
class Darken:
    """SI: copy i is the image divided by 2 to the i."""

    copies: int = 5

    def __post_init__(self) -> None:
        require_in("The number of scales", self.copies, "[2, 16]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return images / 2**copy


@dataclass(frozen=True, kw_only=True)
class MixIn:
    """Admix: add a little of a picture from the pool, of another class if it has one, unclipped."""

    copies: int = 3
    strength: float = 0.2

    def __post_init__(self) -> None:
        require_in("Admix's partners", self.copies, f"[1, {MAX_COPIES}]")
        require_in("Admix's strength", self.strength, "(0, 1]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        pool = batch.pool()
        ranks = beside(images, batch.streams.fractions(len(pool.labels))) + (
            pool.labels == batch.labels[:, None]
        )
        return images.add(pool.images[ranks.argmin(1)], alpha=self.strength)


@dataclass(frozen=True, kw_only=True)
class PatchOut:
    """PNA: show the perturbation on a random share of the patches, and the clean image on the rest."""

    keep: float = 130 / 196
    patch: int = 16
    copies: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_in("PatchOut's share", self.keep, "(0, 1)")
        require_in("PatchOut's patch", self.patch, "[1, 4096]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return torch.where(self.mask(images, batch.streams), images, batch.clean)

    def mask(self, images: Tensor, streams: Streams) -> Tensor:
        rows, columns = (np.arange(size) // self.patch for size in images.shape[2:])
        grid = int(rows[-1]) + 1, int(columns[-1]) + 1
        ranks = streams.fractions(grid[0] * grid[1]).argsort(1)
        kept = (ranks < max(round(self.keep * ranks.shape[1]), 1)).reshape(-1, 1, *grid)
        return beside(images, kept.take(rows, 2).take(columns, 3))


@dataclass(frozen=True)
class NearClean:
    """Take the gradient where the perturbation is only `share` of what it is."""

    share: float
    copies: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_in("The share of the perturbation", self.share, "[0, 1]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return images.add((batch.clean - images).detach(), alpha=1 - self.share)
