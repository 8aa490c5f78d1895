"""Reading an image as a viewer shows it, and saving one without loss."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, Protocol

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from spillover.core.errors import SpilloverError, first_line, require, unknown
from spillover.core.files import replacing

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


class Stored(Protocol):
    """An image file, or something that opens like one."""

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...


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

    @classmethod
    def of_shape(cls, shape: Sequence[int]) -> "Framing":
        channels, height, width = shape
        return cls((height, width), channels)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def read(self, path: Stored) -> Tensor:
        picture = open_picture(path).convert("L" if self.channels == 1 else "RGB")
        height, width = self.size
        if picture.size != (width, height):
            box = (0.0, 0.0, float(picture.width), float(picture.height))
            if self.resize == "crop":
                scale = _CROP_FRACTION * min(picture.width / width, picture.height / height)
                left, top = (picture.width - scale * width) / 2, (picture.height - scale * height) / 2
                box = (left, top, picture.width - left, picture.height - top)
            picture = picture.resize((width, height), Image.Resampling.BILINEAR, box)
        return to_tensor(picture)

    def read_all(self, paths: Sequence[Stored]) -> Tensor:
        return torch.stack([self.read(path) for path in paths])


@contextmanager
def _opened(path: Stored) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    try:
        with path.open("rb") as content, Image.open(content) as picture:
            require(picture.width * picture.height <= MAX_PIXELS, f"more than {MAX_PIXELS:,} pixels")
            require(picture.mode != "F", "floating-point pixels have no fixed range")
            yield picture, content
    except UnidentifiedImageError:
        raise SpilloverError(f"{path} is not an image.") from None
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, SpilloverError) else getattr(error, "strerror", None)
        raise SpilloverError(f"{path} cannot be read as an image ({reason or first_line(error)}).") from error


def verify(path: Stored) -> bytes:
    """Raise unless the whole file decodes, and return its hash."""
    with _opened(path) as (picture, content):
        picture.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
        picture.load()
        content.seek(0)
        return hashlib.sha256(content.read()).digest()


def open_picture(path: Stored) -> Image.Image:
    with _opened(path) as (picture, _):
        return as_viewed(picture)


def as_viewed(picture: Image.Image) -> Image.Image:
    """Upright, opaque and in 8 bits."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        return Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        return Image.alpha_composite(
            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
        ).convert("RGB")
    return picture


def to_tensor(picture: Image.Image) -> Tensor:
    # NumPy converts without torch's thread pool, which a reader thread would fight the model for.
    return torch.from_numpy(
        np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C") / 255
    )


def to_picture(levels: Tensor) -> Image.Image:
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())


def save_image(levels: Tensor, path: Path) -> None:
    with replacing(path) as scratch:
        # Adversarial noise barely compresses, so more effort would buy nothing.
        to_picture(levels).save(scratch, "PNG", compress_level=1)


def bundled_photos(framing: Framing, count: int = 4) -> Tensor:
    return framing.read_all([PHOTOS / f"{name}.png" for name in ("cat", "coffee", "rocket", "clock")[:count]])
