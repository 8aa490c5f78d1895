"""How far an adversarial image may lie from its clean image."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.core.streams import Streams
from spillover.core.tensors import image_norm, unit_length

# In grey levels. It absorbs float32 error in k/255, which would otherwise cost a whole level.
_SLACK = 1e-3


class Budget(Protocol):
    @property
    def eps(self) -> float: ...

    def per_pixel(self, images: Tensor) -> float:
        """How far each pixel moves when the whole budget is spread evenly."""

    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit step that climbs fastest."""

    def sample(self, clean: Tensor, streams: Streams) -> Tensor:
        """A random perturbation inside the budget."""

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Bring images into the budget and into [0, 1]."""

    def to_grid(self, images: Tensor, clean: Tensor) -> Tensor:
        """Round to 8-bit levels without leaving the budget."""


def _require_one_level(eps: float) -> None:
    require(
        math.isfinite(eps) and eps * 255 >= 1 - _SLACK,
        f"eps must be at least 1/255, or no 8-bit pixel can change; got {eps:g}.",
    )


@dataclass(frozen=True)
class LInf:
    """No pixel moves by more than `eps`."""

    eps: float = 16 / 255

    def __post_init__(self) -> None:
        _require_one_level(self.eps)
        require(self.eps < 1, f"eps {self.eps:g} covers all of [0, 1]: did you mean {self.eps:g}/255?")

    def per_pixel(self, images: Tensor) -> float:
        return self.eps

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, clean: Tensor, streams: Streams) -> Tensor:
        return self.eps * streams.uniform(clean)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return images.clamp(clean - self.eps, clean + self.eps).clamp(0, 1)

    def to_grid(self, images: Tensor, clean: Tensor) -> Tensor:
        lowest = ((clean - self.eps) * 255 - _SLACK).ceil()
        highest = ((clean + self.eps) * 255 + _SLACK).floor()
        return (images * 255).round().clamp(lowest, highest).clamp(0, 255) / 255


@dataclass(frozen=True)
class L2:
    """The perturbation's Euclidean length is at most `eps`."""

    eps: float

    def __post_init__(self) -> None:
        _require_one_level(self.eps)

    def per_pixel(self, images: Tensor) -> float:
        return self.eps / math.sqrt(images[0].numel())

    def steepest(self, gradient: Tensor) -> Tensor:
        return unit_length(gradient)

    def sample(self, clean: Tensor, streams: Streams) -> Tensor:
        direction = self.steepest(streams.normal(clean))
        quantile = (streams.uniform(clean[:, :1, :1, :1]) + 1) / 2
        return self.eps * quantile ** (1 / clean[0].numel()) * direction

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        change = images - clean
        return (clean + change * (self.eps / image_norm(change)).clamp(max=1)).clamp(0, 1)

    def to_grid(self, images: Tensor, clean: Tensor) -> Tensor:
        # Plain rounding lengthens a large perturbation and erases a faint one, so bisect for the
        # largest stretch whose rounded length is no more than the length that the attack reached.
        change = images - clean

        def rounded(stretch: Tensor) -> Tensor:
            return ((clean + stretch * change).clamp(0, 1) * 255).round() / 255

        low = torch.zeros_like(image_norm(change))
        high = low + 256
        floor = image_norm(rounded(low) - clean)
        require(
            (floor <= self.eps).all(),
            f"Rounding these images to 8 bits already moves them by more than eps {self.eps:g}. "
            "Round them first: (images * 255).round() / 255.",
        )
        length = torch.hypot(image_norm(change), floor).clamp(max=self.eps)
        for _ in range(24):
            middle = (low + high) / 2
            fits = image_norm(rounded(middle) - clean) <= length
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        return rounded(low)
