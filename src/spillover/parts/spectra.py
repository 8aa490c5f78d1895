"""Views that change an image's spectrum."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Batch
from spillover.core.errors import require_in
from spillover.core.streams import Streams
from spillover.core.tensors import beside, straight_through


@lru_cache(8)
def cosine_basis(side: int) -> np.ndarray:
    """The orthonormal DCT of type II, with one wave in each row."""
    places = np.arange(side)
    waves = np.cos(math.pi * places[:, None] * (places + 0.5) / side)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class JitterSpectrum:
    """SSA: add noise, then scale each DCT coefficient by 1 ± `spread`. The gradient is not mapped back."""

    copies: int = 20
    spread: float = 0.5
    noise: float = 16 / 255

    def __post_init__(self) -> None:
        require_in("SSA's copies", self.copies, f"[1, {MAX_COPIES}]")
        require_in("SSA's spread", self.spread, "(0, 1]")
        require_in("SSA's noise", self.noise, "[0, 1]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return straight_through(self.apply(images.detach(), batch.streams), images)

    def apply(self, images: Tensor, streams: Streams) -> Tensor:
        down, across = (beside(images, cosine_basis(side)) for side in images.shape[2:])
        spectrum = down @ images.add(streams.normal(images), alpha=self.noise) @ across.T
        return down.T @ (spectrum * (1 + self.spread * streams.uniform(images))) @ across
