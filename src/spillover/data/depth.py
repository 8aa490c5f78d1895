"""Images of more than 8 bits, signed or floating: which of their values become black and white."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from spillover.core.errors import require, some

# Black, and white.
Window = tuple[float, float]
FULL_16_BITS: Window = (0, 65535)
_USUAL_BITS = (8, 10, 12, 14, 16)
# Less of a window than this leaves an image under 16 grey levels.
_FAINT = 1 / 16
_ROUNDING = 1e-4


class Extent(NamedTuple):
    """The values in some images. `is_widened` marks 8-bit levels that were spread over 16 bits."""

    kind: str
    low: float
    high: float
    is_widened: bool = False

    def window(self) -> Window:
        low, high = self.low, self.high
        if self.is_widened:
            return FULL_16_BITS
        if self.kind.startswith("float"):
            if low >= -_ROUNDING and high <= 1 + _ROUNDING:
                return 0, 1
            if low >= 0 and high < 255 / 4:
                return 0, high
        if low < 0:
            return low, high if high > low else 0
        needed = int(np.ceil(high)).bit_length()
        white = 2 ** next((bits for bits in _USUAL_BITS if bits >= needed), needed) - 1
        is_narrow_band = white > 255 and 0 < high - low < _FAINT * white
        return (low, high) if is_narrow_band else (0, white)


class Deep(NamedTuple):
    """`values` are upright, and shaped (height, width) or (height, width, 3).

    `high_bytes` is the picture as Pillow reads it, for 16-bit colour, and also holds any transparency.
    """

    values: np.ndarray
    is_inverted: bool = False
    high_bytes: Image.Image | None = None

    def extent(self) -> Extent:
        values = self.values
        low, high = values.min().item(), values.max().item()
        require(np.isfinite([float(low), float(high)]).all(), "some pixels are NaN or infinite")
        is_16_bits = values.dtype.kind in "iu" and low >= 0 and 255 < high <= 65535
        return Extent(values.dtype.name, low, high, is_16_bits and not (values % 257).any())

    def in_8_bits(self, window: Window | None) -> Image.Image:
        black, white = window or self.extent().window()
        if self.high_bytes and (black, white) == FULL_16_BITS:
            return self.high_bytes
        levels = ((self.values.astype(float) - black) * (255 / (white - black))).round().clip(0, 255)
        picture = Image.fromarray((255 - levels if self.is_inverted else levels).astype(np.uint8))
        if self.high_bytes and self.high_bytes.mode == "RGBA":
            picture.putalpha(self.high_bytes.getchannel("A"))
        return picture


def shared_windows(extents: Mapping[str, Extent]) -> tuple[dict[str, Window], list[str]]:
    """One window for each type of pixel, so that a dark image stays dark; and notes on them."""
    kinds: dict[str, dict[str, Extent]] = defaultdict(dict)
    for source, extent in extents.items():
        kinds[extent.kind][source] = extent
    windows, notes = {}, []
    for kind, members in kinds.items():
        _, lows, highs, widened = zip(*members.values(), strict=True)
        is_widened = any(widened) and all(each.is_widened or not each.high for each in members.values())
        windows[kind] = black, white = Extent(kind, min(lows), max(highs), is_widened).window()
        if (black, white) in ((0, 1), (0, 255)):
            continue
        if (black, white) != FULL_16_BITS:
            notes.append(f"The {kind} images were brought to 8 bits from the range {black:g} to {white:g}.")
        span = _FAINT * (white - black)
        faint = [
            name for name, each in members.items() if each.high - each.low > 0 and each.high - black < span
        ]
        widest = max(members, key=lambda name: members[name].high - members[name].low)
        fault = (
            f"In the range {black:g} to {white:g}, which {widest} needs, {some(faint)} would be almost black."
        )
        require(
            2 * len(faint) <= len(members),
            f"{fault} Give images of one bit depth at a time, or convert them all to 8 bits.",
        )
        notes += [fault.replace("would be", "came out")] * bool(faint)
    return windows, notes
