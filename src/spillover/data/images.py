"""Reading an image as a viewer shows it, and saving one without loss."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, unknown
from spillover.core.files import replacing
from spillover.core.options import MAX_SIDE
from spillover.data.decoding import as_viewed, decode, from_array
from spillover.data.depth import Deep, Extent, Window
from spillover.data.integrity import is_whole_png, jpeg_tables

PHOTOS = Path(__file__).parent / "photos"
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif", ".dcm", ".dicom"),
)
MAX_FILE_BYTES = 1_000_000_000
_CROP_FRACTION = 0.875


class Stored(Protocol):
    """An image file, or something that opens like one."""

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...


@dataclass(frozen=True, eq=False)
class ArrayImage:
    """One image of an array. It opens as a .npy file."""

    values: np.ndarray
    name: str

    def __str__(self) -> str:
        return self.name

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        content = io.BytesIO()
        np.save(content, self.values, allow_pickle=False)
        content.seek(0)
        return content


@dataclass(frozen=True)
class Windowed:
    """A deep image, with the values that are black and white throughout its data."""

    stored: Stored
    window: Window

    def __str__(self) -> str:
        return str(self.stored)

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.stored.open(mode)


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
        return to_tensor(self.framed(open_picture(path)))

    def framed(self, picture: Image.Image) -> Image.Image:
        picture = picture.convert("L" if self.channels == 1 else "RGB")
        height, width = self.size
        if picture.size != (width, height):
            box = (0.0, 0.0, float(picture.width), float(picture.height))
            if self.resize == "crop":
                scale = _CROP_FRACTION * min(picture.width / width, picture.height / height)
                left, top = (picture.width - scale * width) / 2, (picture.height - scale * height) / 2
                box = (left, top, picture.width - left, picture.height - top)
            picture = picture.resize((width, height), Image.Resampling.BILINEAR, box)
        return picture

    def read_all(self, paths: Sequence[Stored]) -> Tensor:
        return torch.stack([self.read(path) for path in paths])


@contextmanager
def naming_faults(path: object) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise SpilloverError(f"{path} is not an image, or is of a kind that cannot be read.") from None
    except Exception as error:
        raise_resource_error(error)
        reason = str(error) if isinstance(error, SpilloverError) else getattr(error, "strerror", None)
        raise SpilloverError(f"{path} cannot be read as an image ({reason or first_line(error)}).") from error


def _content(path: Stored) -> bytes:
    with path.open("rb") as file:
        require(file.seek(0, io.SEEK_END) <= MAX_FILE_BYTES, "larger than 1 GB")
        file.seek(0)
        return file.read()


class Verified(NamedTuple):
    """`extent` is None for an 8-bit image."""

    digest: bytes
    extent: Extent | None = None


def verify(path: Stored, sound_tables: set[bytes]) -> Verified:
    """Raise unless the whole image can be read. `sound_tables` gathers those of JPEGs that have decoded."""
    path = path.stored if isinstance(path, Windowed) else path
    with naming_faults(path):
        if isinstance(path, ArrayImage):
            decoded = from_array(path.values)
            content = f"{path.values.dtype.str}{path.values.shape}".encode() + path.values.tobytes()
        else:
            content = _content(path)
            if is_whole_png(content) or (tables := jpeg_tables(content)) in sound_tables:
                return Verified(hashlib.sha256(content).digest())
            decoded = decode(content, roughly=True)
            if tables:
                sound_tables.add(tables)
        extent = decoded.extent() if isinstance(decoded, Deep) else None
        return Verified(hashlib.sha256(content).digest(), extent)


def open_picture(path: Stored) -> Image.Image:
    """Upright, opaque and in 8 bits."""
    path, window = (path.stored, path.window) if isinstance(path, Windowed) else (path, None)
    with naming_faults(path):
        return as_viewed(
            from_array(path.values) if isinstance(path, ArrayImage) else decode(_content(path)), window
        )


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
