"""Views of an image."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import Batch
from spillover.core.errors import require


@dataclass(frozen=True, kw_only=True)
class DiverseInput:
    """DI: at random, enlarge an image, pad it with black to `ratio` times its size, and resize it back."""

    probability: float = 0.5
    ratio: float = 1.1
    copies: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require(0 < self.probability <= 1, f"DI's probability must lie in (0, 1]; got {self.probability}.")
        require(1 < self.ratio <= 4, f"DI's ratio must lie in (1, 4]; got {self.ratio}.")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return torch.cat(
            [self._view(*pair) for pair in zip(images.split(1), batch.streams.host, strict=True)]
        )

    def _view(self, image: Tensor, stream: np.random.Generator) -> Tensor:
        if stream.random() >= self.probability:
            return image
        size = np.array(image.shape[2:])
        canvas = np.maximum((size * self.ratio).astype(int), size + 1)
        enlarged = size + (stream.random() * (canvas - size)).astype(int)
        top, left = stream.integers(canvas - enlarged + 1).tolist()
        bottom, right = (canvas - enlarged - (top, left)).tolist()
        padded = F.pad(F.interpolate(image, enlarged.tolist(), mode="bilinear"), (left, right, top, bottom))
        return F.interpolate(padded, size.tolist(), mode="bilinear")
