"""A Dataset, a DataLoader or any other iterable. It is read once, into temporary files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from spillover.core.errors import require
from spillover.core.tensors import to_levels
from spillover.data.arrays import is_stack, one_class_each, open_arrays
from spillover.data.columnar import IMAGE_KEYS, LABEL_KEYS, as_class, with_classes
from spillover.data.dataset import Dataset, Item
from spillover.data.decoding import Decoded, as_viewed, from_array, from_picture, require_few_pixels
from spillover.data.depth import Deep
from spillover.data.images import naming_faults
from spillover.data.tensors import checked_images


def open_in_memory(data: Any, limit: int | None) -> Dataset:
    if isinstance(data, np.ndarray) and data.ndim in (2, 3) and not is_stack(data):
        data = data[None]
    images, labels = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
    if isinstance(images, np.ndarray | Tensor) and is_stack(images) and _are_labels(labels, len(images)):
        if isinstance(images, np.ndarray) and _is_deep(images):
            return open_arrays(images, labels, "the data")
        if labels is not None:
            data = zip(images, one_class_each(labels, len(images), "the data"), strict=True)
    return _spool(data, limit)


def _are_labels(labels: Any, count: int) -> bool:
    """As opposed to a second image, or to the label of one image with its channels first."""
    return labels is None or (
        isinstance(labels, Sized) and getattr(labels, "ndim", 1) in (1, 2) and len(labels) == count
    )


def _is_deep(images: np.ndarray) -> bool:
    is_unit = images.dtype.kind == "f" and images.size and images.min() >= -1e-4 and images.max() <= 1 + 1e-4
    return not (is_unit or images.dtype == np.uint8)


def _spool(data: Any, limit: int | None) -> Dataset:
    require(
        isinstance(data, Iterable) or hasattr(data, "__getitem__"),
        f"The data must be a path, a Dataset, a DataLoader or a pair of arrays; got {type(data).__name__}.",
    )
    scratch, items = TemporaryDirectory(prefix="spillover-"), []
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng(devices=[]):
        for index, (image, label) in enumerate(islice(_examples(data), limit)):
            source = f"image {index}"
            path = _saved(_decoded(image, source), Path(scratch.name, str(index)))
            items.append(
                Item(source, path, as_class(label.tolist() if hasattr(label, "tolist") else label, source))
            )
    require(items, "The data holds no images.")
    return replace(with_classes(items, "the dataset", _class_names(data)), scratch=scratch)


def _examples(data: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(data, Tensor) or (isinstance(data, tuple | list) and len(data) == 2 and _is_batch(data[0])):
        data = [data]
    for entry in data if isinstance(data, Iterable) else (data[index] for index in range(len(data))):
        if isinstance(entry, Mapping):
            entry = [
                next((entry[key] for key in keys if key in entry), None) for keys in (IMAGE_KEYS, LABEL_KEYS)
            ]
        fields: Any = (*entry, None) if isinstance(entry, tuple | list) else (entry, None)
        image, label = fields[:2]
        if _is_batch(image):
            require(label is None or len(label) == len(image), "A batch must have one label for each image.")
            yield from zip(image, [None] * len(image) if label is None else label, strict=True)
        else:
            yield image, label


def _is_batch(image: object) -> bool:
    return getattr(image, "ndim", 0) == 4


def _decoded(image: object, source: str) -> Decoded:
    if isinstance(image, Image.Image):
        with naming_faults(source.capitalize()):
            require_few_pixels(*image.size)
            decoded = from_picture(image)
        return decoded if isinstance(decoded, Deep) else as_viewed(decoded).convert("RGB")
    require(
        isinstance(image, Tensor | np.ndarray),
        f"Each example must hold a picture, a tensor or an array; got {type(image).__name__}.",
    )
    assert isinstance(image, Tensor | np.ndarray)
    with naming_faults(source.capitalize()):
        require_few_pixels(*sorted((1, 1, *image.shape))[-2:])
    if image.is_floating_point() if isinstance(image, Tensor) else image.dtype.kind == "f":
        values = image if isinstance(image, Tensor) else torch.tensor(np.ascontiguousarray(image))
        values = values[None] if values.ndim == 2 else values
        values = values.movedim(2, 0) if values.ndim == 3 and len(values) not in (1, 3) else values
        image = to_levels(checked_images(values[None])[0])
    with naming_faults(source.capitalize()):
        return from_array(image.cpu().numpy() if isinstance(image, Tensor) else np.asarray(image))


def _saved(decoded: Decoded, stem: Path) -> Path:
    """A deep image keeps its values, since its window depends on the others."""
    if isinstance(decoded, Deep):
        np.save(path := stem.with_suffix(".npy"), decoded.values)
    else:
        decoded.save(path := stem.with_suffix(".png"), compress_level=1)
    return path


def _class_names(data: Any) -> Sequence[str]:
    """What the data's own class numbers stand for. An ImageFolder numbers only the folders that it has."""
    while hasattr(data, "dataset"):
        data = data.dataset
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        return next((getattr(features[key], "names", ()) for key in LABEL_KEYS if key in features), ())
    names = getattr(data, "wnids", None) or getattr(data, "classes", ())
    is_plain = isinstance(names, Sequence) and getattr(data, "target_transform", None) is None
    return [str(name) for name in names] if is_plain else ()
