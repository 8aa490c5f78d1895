"""Folders of images, whose subfolders or file names may say their classes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from spillover.core.errors import require, some
from spillover.data.dataset import Dataset, Item

CLASS_FOLDERS = "the folder names"
_SPLITS = {"train", "test", "val", "valid", "validation"}
_WORDNET_PREFIX = re.compile(r"(n\d{8})_")


def files_in(folder: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """In a fixed order, leaving out hidden files and any run folder that was written inside the data."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        place = here.relative_to(folder)
        if any(here.samefile(folder / above) for above in place.parents):
            folders.clear()  # A link back up the tree.
            continue
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name != "__MACOSX" and not (here / name / "run.json").exists()
        )
        prefix = "".join(f"{part}/" for part in place.parts)
        for name in sorted(files):
            if name[0] != "." and name.lower().endswith(suffixes):
                yield prefix + name, here / name


def require_one_split(folder: Path, names: Iterable[str]) -> None:
    splits = sorted(_SPLITS.intersection(part for name in names for part in name.lower().split("/")[:-1]))
    require(
        len(splits) < 2, f"{folder} holds the splits {some(splits)}. Give the folder or file of one of them."
    )


def open_folder(images: Mapping[str, Path]) -> Dataset:
    keys = [_WORDNET_PREFIX.match(path.name) for path in images.values()]
    labels: list[str | None] = [key and key[1] for key in keys]
    labels_from = "the file names"
    if not all(keys):
        labels, labels_from = _folder_names(images), CLASS_FOLDERS
    if not any(labels):
        return Dataset([Item(*pair) for pair in images.items()])
    # The classes take turns, so that the first images are a fair sample.
    seen: Counter[str | None] = Counter()
    turns = []
    for (source, path), label in zip(images.items(), labels, strict=True):
        seen[label] += 1
        turns.append((seen[label], Item(source, path, int(label) if label and label.isdecimal() else label)))
    items = [item for _, item in sorted(turns, key=lambda turn: turn[0])]
    return Dataset(items, labels_from, class_order=tuple(sorted(filter(None, seen))))


def _folder_names(sources: Iterable[str]) -> list[str | None]:
    """At the first level where the folders differ, or else at the last level."""
    parents = [source.split("/")[:-1] for source in sources]
    level, deepest = 0, max(map(len, parents))
    while level + 1 < deepest and len({parts[level] for parts in parents if len(parts) > level}) < 2:
        level += 1
    return [parts[level] if len(parts) > level else None for parts in parents]
