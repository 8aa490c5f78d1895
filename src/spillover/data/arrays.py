"""NumPy arrays of images and labels: in .npy and .npz files, or in memory. Nothing is ever unpickled."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, some
from spillover.data.columnar import as_class, with_classes
from spillover.data.dataset import Dataset, Item
from spillover.data.folders import split_of
from spillover.data.images import ArrayImage

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_UNPACKED_BYTES = 8_000_000_000
_LABEL_NAME = re.compile(r"(?<![a-z])(y|labels?|targets?|classes)(?![a-z])", re.I)
_IMAGE_NAME = re.compile(r"(?<![a-z])(x|images?|imgs?|data)(?![a-z])", re.I)
_HOW_TO_SAVE = "np.savez('data.npz', images=..., labels=...)"
# Standardised pixels stay within a few deviations of zero.
_MOST_NORMALISED = 16


def is_stack(values: Any) -> bool:
    """Of several images. Three axes are grey images, unless the last could be one image's channels."""
    return values.ndim == 4 or (values.ndim == 3 and values.shape[2] > 4)


def labels_beside(file: Path) -> Path | None:
    """`y_test.npy` goes with `x_test.npy`, and `labels.npy` with `images.npy`."""
    if file.suffix.lower() != ".npy":
        return None
    rest = _IMAGE_NAME.sub("", file.name)
    others = (other for other in sorted(file.parent.glob("*.npy")) if other != file)
    return next((other for other in others if rest == _LABEL_NAME.sub("", other.name) != other.name), None)


def open_array_file(file: Path) -> Dataset:
    arrays = _read(file)
    if beside := labels_beside(file):
        arrays["labels"] = _read(beside)["images"]
    stacks = [name for name, values in arrays.items() if is_stack(values)]
    if not stacks and len(arrays) == 1 and (only := next(iter(arrays.values()))).ndim in (2, 3):
        require(
            only.ndim == 3 or max(only.shape) < 8 * min(only.shape),
            f"{file} holds an array shaped {only.shape}. Reshape it to (images, height, width[, channels]).",
        )
        return open_arrays(only[None], None, file.name)
    held = some((f"{name} {values.shape}" for name, values in arrays.items()), 8)
    what = (
        "one split" if any(map(split_of, stacks)) else "the images, as (images, height, width[, channels]),"
    )
    require(len(stacks) == 1, f"{file} holds the arrays {held}. Save {what} with {_HOW_TO_SAVE}.")
    images = arrays.pop(stacks[0])
    fitting = [name for name, values in arrays.items() if values.shape[:1] == images.shape[:1]]
    named = [name for name in arrays if _LABEL_NAME.search(name) or name == "arr_1"]
    labels = ["labels"] if "labels" in arrays else [name for name in named if name in fitting] or named
    require(
        len(labels) == 1 or not (labels or fitting),
        f"{file} holds the arrays {held}. Say which are the labels: save it with {_HOW_TO_SAVE}.",
    )
    return open_arrays(images, arrays[labels[0]] if labels else None, file.name)


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        if not zipfile.is_zipfile(file) or file.suffix.lower() == ".npy":
            return {"images": np.asarray(np.lib.format.open_memmap(file, "r"))}
        with np.load(file, allow_pickle=False) as archive:
            require(
                sum(member.file_size for member in archive.zip.infolist()) <= MAX_UNPACKED_BYTES,
                f"{file} unpacks to more than {MAX_UNPACKED_BYTES // 10**9} GB. Save its arrays as "
                "images.npy and labels.npy, which are not read into memory.",
            )
            return {name: np.asarray(archive[name]) for name in archive.files}
    except SpilloverError:
        raise
    except Exception as error:
        raise_resource_error(error)
        raise SpilloverError(
            f"{file} cannot be read as NumPy arrays ({first_line(error)}). Pickled objects are never loaded: "
            f"save plain arrays with {_HOW_TO_SAVE}."
        ) from error


def open_arrays(images: np.ndarray, labels: Any, owner: str) -> Dataset:
    require(len(images), f"{owner} holds no images.")
    if images.dtype.kind == "f" and images.size:
        low, high = images.min(), images.max()
        require(
            not (-_MOST_NORMALISED < low < -1e-4 and high < _MOST_NORMALISED),
            f"The images of {owner} span {low:.3g} to {high:.3g}, so they seem to be normalised. Give them "
            "unnormalised, and give mean= and std= to the model.",
        )
    classes = [None] * len(images) if labels is None else one_class_each(labels, len(images), owner)
    items = []
    for index, (values, label) in enumerate(zip(images, classes, strict=True)):
        image = ArrayImage(values, f"Image {index} of {owner}")
        items.append(Item(f"image {index}", image, as_class(label, image)))
    return with_classes(items, "the array of labels", ())


def one_class_each(given: Any, count: int, owner: str) -> list[Any]:
    """From a row, a column or one-hot rows."""
    labels = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    require(labels.shape[:1] == (count,), f"{owner} has {count} images, but labels shaped {labels.shape}.")
    rows = (labels.astype(str) if labels.dtype.kind == "S" else labels).reshape(count, -1)
    if rows.shape[1] == 1:
        return rows[:, 0].tolist()
    require(
        np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all(),
        f"{owner} has labels shaped {labels.shape} that are not one-hot. Give one class for each image.",
    )
    return rows.argmax(1).tolist()
