"""Statistics taken per image, shaped to broadcast against the batch."""

import numpy as np
import torch
from torch import Tensor


def image_axes(values: Tensor) -> tuple[int, ...]:
    return tuple(range(1, values.ndim))


def image_mean(values: Tensor) -> Tensor:
    return values.mean(image_axes(values), keepdim=True)


def image_norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=image_axes(values), keepdim=True)


def divide(values: Tensor, size: Tensor) -> Tensor:
    """`values / size`, where a size of zero leaves the values alone."""
    return values / torch.where(size > 0, size, 1)


def unit_length(values: Tensor) -> Tensor:
    # Scaling first keeps the squares of a faint gradient from underflowing.
    scaled = divide(values, values.abs().amax(image_axes(values), keepdim=True))
    return divide(scaled, image_norm(scaled))


def normalised(values: Tensor) -> Tensor:
    """Divide by the mean magnitude. The papers print the L1 norm, which gives the same signs."""
    return divide(values, image_mean(values.abs()))


def straight_through(values: Tensor, source: Tensor) -> Tensor:
    """Exactly `values`, with the gradient of `source`."""
    return values.detach() + (source - source.detach())


def beside(like: Tensor, array: np.ndarray) -> Tensor:
    """A host array on the device of `like`, and in its dtype if it holds floats."""
    if array.dtype.kind == "f":
        array = array.astype(np.float64 if like.dtype == torch.float64 else np.float32, copy=False)
    values = torch.from_numpy(array)
    # CUDA stages the bytes before it returns. MPS reads them later, when this array may be gone.
    return values.to(like.device, like.dtype if values.is_floating_point() else None, like.is_cuda)


def to_levels(images: Tensor) -> Tensor:
    return images.mul(255).round().to(torch.uint8)
