"""The usual ways in which a network wants its pixels."""

from typing import NamedTuple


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
