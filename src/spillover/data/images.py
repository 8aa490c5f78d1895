"""Reading an image as a viewer shows it, and saving one without loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from spillover.core.errors import SpilloverError, first_line, require, unknown
from spillover.core.files import replacing
from spillover.core.tensors import to_levels

PHOTOS = Path(__file__).parent / "photos"
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
MAX_PIXELS = 80_000_000
MAX_SIDE = 4096
_CROP_FRACTION = 0.875


@dataclass(frozen=True)
class Framing:
    """How a picture becomes a model's input. `crop` keeps the central 87.5% of the shorter side."""

    size: tuple[int, int]
    channels: int = 3
    resize: str = "squash"

    def __post_init__(self) -> None:
        require(
            all(1 <= side <= MAX_SIDE for side in self.size), f"The size must lie between 1 and {MAX_SIDE}."
        )
        if self.resize not in ("squash", "crop"):
            raise unknown("way to resize", self.resize, ("squash", "crop"))

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def read(self, path: Path) -> Tensor:
        picture = open_picture(path).convert("L" if self.channels == 1 else "RGB")
        height, width = self.size
        if picture.size != (width, height):
            box = (0.0, 0.0, float(picture.width), float(picture.height))
            if self.resize == "crop":
                scale = _CROP_FRACTION * min(picture.width / width, picture.height / height)
                left, top = (picture.width - scale * width) / 2, (picture.height - scale * height) / 2
                box = (left, top, picture.width - left, picture.height - top)
            picture = picture.resize((width, height), Image.Resampling.BILINEAR, box)
        return _to_tensor(picture)

    def read_all(self, paths: Sequence[Path]) -> Tensor:
        return torch.stack([self.read(path) for path in paths])


def open_picture(path: Path, content: IO[bytes] | None = None) -> Image.Image:
    """An upright, opaque, 8-bit picture."""
    try:
        with Image.open(content or path) as stored:
            require(stored.width * stored.height <= MAX_PIXELS, f"more than {MAX_PIXELS:,} pixels")
            picture = ImageOps.exif_transpose(stored)
        require(picture.mode != "F", "floating-point pixels have no fixed range")
    except Exception as error:
        reason = str(error) if isinstance(error, SpilloverError) else first_line(error)
        raise SpilloverError(f"{path} cannot be read as an image ({reason}).") from error
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        ).convert("RGB")
    return picture


def _to_tensor(picture: Image.Image) -> Tensor:
    # NumPy converts without torch's thread pool, which a reader thread would fight the model for.
    return torch.from_numpy(
        np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C") / 255
    )


def save_image(image: Tensor, path: Path) -> None:
    """Write 8-bit levels, or round [0, 1] values to them."""
    pixels = (image if image.dtype == torch.uint8 else to_levels(image)).permute(1, 2, 0).squeeze(2).numpy()
    with replacing(path) as scratch:
        # Adversarial noise barely compresses, so more effort would buy nothing.
        Image.fromarray(pixels).save(scratch, "PNG", compress_level=1)


def bundled_photos(framing: Framing) -> Tensor:
    return framing.read_all([PHOTOS / "cat.png", PHOTOS / "coffee.png"])
