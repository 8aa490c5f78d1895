"""The ways in which other tools bring a clean image to a model's size, and finding the one that was used."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from spillover.data.images import Framing

Pair = tuple[Image.Image, Image.Image]
# The plain ones do not smooth first, as in OpenCV and torch's `interpolate`.
_FILTERS = ("bilinear", "bicubic", "lanczos", "nearest", "box", "plain bilinear", "plain bicubic")
# The share of the shorter side that is kept, as torchvision and timm crop.
_SHARES = (0.875, 0.9, 0.95, 1.0)


class Resizing(NamedTuple):
    """`share` is None where the whole picture is squashed."""

    filter: str
    share: float | None = None

    def __str__(self) -> str:
        if self == _OWN_CROP:
            return "spillover's own crop"
        if self == _CUT:
            return "a central crop"
        return f"a {self.filter} resize" + (f" and a central crop of {self.share:.1%}" if self.share else "")

    def __call__(self, picture: Image.Image, size: tuple[int, int]) -> Image.Image:
        """`size` is the width and the height."""
        if picture.size == size and self.share is None:
            return picture
        if self == _OWN_CROP:
            return Framing(size[::-1], len(picture.getbands()), "crop").framed(picture)
        if self.share is None:
            return self._resized(picture, size)
        if self != _CUT:
            shorter, own = int(min(size) / self.share), min(picture.size)
            picture = self._resized(
                picture, (shorter * picture.width // own, shorter * picture.height // own)
            )
        left, top = round((picture.width - size[0]) / 2), round((picture.height - size[1]) / 2)
        return picture.crop((left, top, left + size[0], top + size[1]))

    def _resized(self, picture: Image.Image, size: tuple[int, int]) -> Image.Image:
        if not self.filter.startswith("plain"):
            return picture.resize(size, Image.Resampling[self.filter.upper()])
        values = torch.from_numpy(np.atleast_3d(np.array(picture, np.float32))).permute(2, 0, 1)
        values = F.interpolate(values[None], size[::-1], mode=self.filter.split()[1])[0]
        return Image.fromarray(values.round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy())


_OWN_CROP, _CUT = Resizing("own", _SHARES[0]), Resizing("none", 1.0)
USUAL = Resizing(_FILTERS[0])
_KNOWN = [*(Resizing(name, share) for share, name in product((None, *_SHARES), _FILTERS)), _OWN_CROP, _CUT]


def likeliest(pairs: Sequence[Pair], distance: Callable[[Image.Image, Image.Image], float]) -> Resizing:
    """The one way that brings these clean pictures nearest to their adversarial ones."""
    return min(
        _KNOWN, key=lambda resize: sum(distance(resize(clean, made.size), made) for clean, made in pairs)
    )
