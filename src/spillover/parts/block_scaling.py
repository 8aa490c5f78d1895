"""S4ST: a simple change to the whole image, then a scale of its own for each block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import functional as colours

from spillover.core.attack import Batch
from spillover.core.errors import require, require_in
from spillover.core.numerics import where_supported
from spillover.core.tensors import straight_through

_LAYOUTS = ((2, 3), (3, 2))
_SHORTEST_PIECE = 30 / 224
_BLENDS = (colours.adjust_contrast, colours.adjust_brightness, colours.adjust_saturation)
# Brightening can clip every pixel of a pale image, and a gradient of all zeros counts as broken.
_LEAK = 1e-9


@dataclass(frozen=True, kw_only=True)
class ScaleBlocks:
    """Each of six blocks is scaled with the given `probability`, by a factor from 1 / `ratio` to `ratio`."""

    ratio: float = 1.9
    probability: float = 0.9
    copies: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_in("S4ST's ratio", self.ratio, "(1, 10]")
        require_in("S4ST's probability", self.probability, "(0, 1]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        require(min(images.shape[2:]) >= 3, "S4ST cannot cut these images 3 ways.")
        pairs = zip(images.split(1), batch.streams.host, strict=True)
        return torch.cat([self._view(image, stream) for image, stream in pairs])

    def _view(self, image: Tensor, stream: np.random.Generator) -> Tensor:
        image = restyled(image, int(stream.integers(5)), stream.random())
        layout = _LAYOUTS[stream.integers(2)]
        heights, widths = map(partial(pieces, stream), image.shape[2:], layout)
        strips = (
            torch.cat([self.scaled(block, stream.random(4)) for block in strip.split(widths, 3)], 3)
            for strip in image.split(heights, 2)
        )
        return torch.cat(list(strips), 2)

    def scaled(self, block: Tensor, draws: np.ndarray) -> Tensor:
        """The draws, in [0, 1), decide whether it changes, its scale, and the top and left of the window."""
        if draws[0] >= self.probability:
            return block
        scale, sides = 1 / self.ratio + draws[1] * (self.ratio - 1 / self.ratio), np.array(block.shape[2:])
        window = np.maximum(sides * scale if scale < 1 else (sides / scale).round(), 1).astype(int)
        corner = (draws[2:] * (sides - window + 1)).astype(int)
        (top, left), (bottom, right) = corner.tolist(), (sides - window - corner).tolist()
        if scale < 1:
            return F.pad(resized(block, window.tolist()), (left, right, top, bottom))
        return resized(F.pad(block, (-left, -right, -top, -bottom)), sides.tolist())


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear, with antialiasing where it shrinks."""
    shrinks = any(new < old for new, old in zip(size, images.shape[2:], strict=True))
    resize = partial(F.interpolate, size=list(size), mode="bilinear", antialias=shrinks)
    return where_supported("_upsample_bilinear2d_aa_backward", resize, images) if shrinks else resize(images)


def pieces(stream: np.random.Generator, side: int, count: int) -> list[int]:
    """Lengths between uniform cuts, given that none is too short. Sharing out the slack needs no redraw."""
    least = max(round(_SHORTEST_PIECE * side), 1)
    slack = side - count * least
    cuts = np.sort(stream.random(count - 1) * slack).astype(int)
    return (least + np.diff([0, *cuts, slack])).tolist()


def restyled(image: Tensor, operation: int, amount: float) -> Tensor:
    """A flip, or a change of contrast, brightness, saturation or hue. `amount` lies in [0, 1)."""
    if operation == 0:
        return image.flip(2 if amount < 0.5 else 3)
    if operation <= len(_BLENDS):
        changed = _BLENDS[operation - 1](image, 2 * amount)
    else:
        # Other parts may leave [0, 1], where hue has no meaning.
        changed = colours.adjust_hue(straight_through(image.clamp(0, 1), image), amount - 0.5)
    return changed.add(image - image.detach(), alpha=_LEAK)
