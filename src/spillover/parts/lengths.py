"""Published lengths, carried over to images of any size."""

import math

from torch import Tensor

_PUBLISHED_VALUES = 3 * 224 * 224


def published_length(length: float, images: Tensor) -> float:
    """The L2 length that moves a typical pixel of these images as far as `length` does at 224 by 224."""
    return length * math.sqrt(images[0].numel() / _PUBLISHED_VALUES)
