"""The usual ways in which a network wants its pixels."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from spillover.core.errors import require
from spillover.core.options import MAX_SIDE


class Preprocessing(NamedTuple):
    """[0, 1] images have their channels reversed if `bgr`, then lose `mean` and are divided by `std`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False


PRESETS = {
    "0-1": Preprocessing(),
    "0-255": Preprocessing(std=(1 / 255,)),
    "signed": Preprocessing((0.5,), (0.5,)),
    "imagenet": Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "bgr": Preprocessing(std=(1 / 255,), bgr=True),
    "caffe": Preprocessing((103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,), bgr=True),
}


def checked_size(size: Any, owner: str) -> tuple[int, int] | None:
    """The height and width, from one side or both."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, Iterable) else [size]
    require(
        len(sides) in (1, 2)
        and all(isinstance(side, Integral) and 1 <= int(side) <= MAX_SIDE for side in sides),
        f"The size of {owner} must be one or two whole numbers between 1 and {MAX_SIDE}; got {size!s:.40}.",
    )
    return int(sides[0]), int(sides[-1])
