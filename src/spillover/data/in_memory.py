"""A Dataset, a DataLoader or any other iterable. It is read once, into temporary files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from spillover.data.columnar import IMAGE_KEYS, LABEL_KEYS, as_class, with_classes
from spillover.data.dataset import Dataset, Item
from spillover.data.images import as_viewed, to_picture
from spillover.data.tensors import checked_images


def spool(data: Any, limit: int | None) -> Dataset:
    require(
        isinstance(data, Iterable) or hasattr(data, "__getitem__"),
        f"The data must be a path, a Dataset, a DataLoader or a pair of tensors; got {type(data).__name__}.",
    )
    scratch, items = TemporaryDirectory(prefix="spillover-"), []
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng(devices=[]):
        for index, (image, label) in enumerate(islice(_examples(data), limit)):
            source, path = f"image {index}", Path(scratch.name, f"{index}.png")
            _picture(image).save(path, compress_level=1)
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


def _picture(image: object) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_viewed(image).convert("RGB")
    require(
        isinstance(image, Tensor | np.ndarray),
        f"Each example must hold a picture, a tensor or an array; got {type(image).__name__}.",
    )
    values = (
        torch.atleast_3d(torch.tensor(image)).movedim(2, 0)
        if _has_channels_last(image)
        else torch.as_tensor(image)
    )
    values = values[None] if values.ndim == 2 else values
    return to_picture(
        to_levels(checked_images((values / 255 if values.dtype == torch.uint8 else values)[None])[0]).cpu()
    )


def _has_channels_last(image: object) -> bool:
    return isinstance(image, np.ndarray) and (image.ndim == 2 or image.shape[0] not in (1, 3))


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
