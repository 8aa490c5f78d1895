"""From a file's bytes or an array to a picture, as a viewer shows it."""

import importlib.util
import io
import re
import sys
import warnings
from functools import cache

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

from spillover.core.errors import require
from spillover.data.depth import Deep, Window

MAX_PIXELS = 80_000_000
Decoded = Image.Image | Deep
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def require_few_pixels(width: int, height: int) -> None:
    require(width * height <= MAX_PIXELS, f"more than {MAX_PIXELS:,} pixels")


def decode(content: bytes, roughly: bool = False) -> Decoded:
    """`roughly` lets a JPEG decode at an eighth of its size."""
    if is_dicom(content):
        return _from_dicom(content)
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        return from_array(np.load(io.BytesIO(content), allow_pickle=False))
    if content[4:8] == b"ftyp" and b"avi" not in content[:32]:
        _teach_pillow_heif()
    picture = Image.open(io.BytesIO(content))
    require_few_pixels(*picture.size)
    if roughly:
        picture.draft(None, (1, 1))
    return _from_deep_colour(content) if _is_deep_colour(picture) else from_picture(picture)


def as_viewed(decoded: Decoded, window: Window | None = None) -> Image.Image:
    """Opaque and in 8 bits. Without a window, a deep image gets one of its own."""
    picture = decoded.in_8_bits(window) if isinstance(decoded, Deep) else decoded
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    return picture


def from_picture(picture: Image.Image) -> Decoded:
    tags = getattr(picture, "tag_v2", None)
    is_signed = tags is not None and tags.get(SAMPLEFORMAT) == (2,)
    upright = ImageOps.exif_transpose(picture)
    if picture.mode[0] not in "IF" and not (is_signed and picture.mode == "L"):
        return upright
    values = np.asarray(upright)
    # Pillow keeps the bits of a TIFF's samples, but not always their sign.
    if tags is not None and picture.mode in ("L", "I"):
        values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
    return Deep(values)


def from_array(values: np.ndarray) -> Decoded:
    """One image, with its channels first, last or absent."""
    require(values.dtype.kind in "biuf", f"an array of {values.dtype} holds no pixels")
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.transpose(1, 2, 0)
    values = values[..., 0] if values.shape[2:] == (1,) else values
    channels = ((), (3,), (4,)) if values.dtype == np.uint8 else ((), (3,))
    require(
        values.ndim > 1 and values.shape[2:] in channels and values.size,
        f"an array shaped {values.shape} is not one grey or colour image",
    )
    require_few_pixels(*values.shape[:2])
    values = values * np.uint8(255) if values.dtype == bool else values
    return Image.fromarray(values) if values.dtype == np.uint8 else Deep(values)


@cache
def _teach_pillow_heif() -> None:
    require(importlib.util.find_spec("pillow_heif"), "HEIC needs pillow-heif: install spillover's heic extra")
    import pillow_heif

    pillow_heif.register_heif_opener()


def _is_deep_colour(picture: Image.Image) -> bool:
    if picture.mode not in ("RGB", "RGBA") or picture.format not in ("PNG", "TIFF"):
        return False
    tags = getattr(picture, "tag_v2", {})
    require(
        tags.get(PLANAR_CONFIGURATION) != 2 or max(tags[BITSPERSAMPLE]) <= 8,
        "its 16-bit colours are stored in separate planes: save it as PNG",
    )
    return bool(re.search(r"(RGB[AX]?|LA);16[BLN]", str(getattr(picture, "tile", "")[:1])))


def _from_deep_colour(content: bytes) -> Deep:
    """Pillow keeps the high byte of each sample. Told that the byte order is the other, it gives the low."""
    high, low = Image.open(io.BytesIO(content)), Image.open(io.BytesIO(content))
    is_grey = "LA;16B" in str(low.tile[0].args)

    def swapped(mode: str) -> str:
        return "RGBA" if is_grey else mode[:-1] + _OTHER_BYTE[mode[-1]]

    low.tile = [
        tile._replace(args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:]))
        for tile in low.tile
        if (args := tile.args)
    ]
    upright = ImageOps.exif_transpose(high)
    low_bytes = np.asarray(ImageOps.exif_transpose(low))[..., [1, 1, 1] if is_grey else [0, 1, 2]]
    return Deep(np.asarray(upright)[..., :3].astype(np.uint16) << 8 | low_bytes, high_bytes=upright)


def _from_dicom(content: bytes) -> Decoded:
    require(importlib.util.find_spec("pydicom"), "DICOM needs pydicom: install spillover's dicom extra")
    from pydicom import dcmread, pixels

    with warnings.catch_warnings(action="ignore"):
        scan = dcmread(io.BytesIO(content))
    require("Rows" in scan, "this DICOM file holds no pixels")
    require(int(scan.get("NumberOfFrames") or 1) == 1, "it holds several frames: save each as an image")
    require_few_pixels(scan.Columns, scan.Rows)
    values, colours = scan.pixel_array, scan.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        return from_array(pixels.apply_color_lut(values, scan))
    if values.ndim == 3:
        return from_array(values)
    values, is_inverted = pixels.apply_modality_lut(values, scan), colours == "MONOCHROME1"
    if scan.get("WindowWidth") and scan.get("WindowCenter") is not None:
        # The ends of the window are wherever the library sends the most extreme values.
        with np.errstate(over="ignore"):
            black, white = pixels.apply_windowing(np.array([-1e30, 1e30]), scan)
        return Deep(pixels.apply_windowing(values, scan), is_inverted).in_8_bits((black, white))
    if scan.get("VOILUTSequence"):
        white = 2 ** scan.VOILUTSequence[0].LUTDescriptor[2] - 1
        return Deep(pixels.apply_voi(values.astype(int), scan), is_inverted).in_8_bits((0, white))
    return Deep(values, is_inverted)
