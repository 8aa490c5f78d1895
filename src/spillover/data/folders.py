"""Folders of images, whose subfolders or file names may say their classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from spillover.core.errors import require, some
from spillover.data.dataset import Dataset, Item
from spillover.data.decoding import is_dicom
from spillover.data.images import SUFFIXES
from spillover.store.comparisons import COMPARISON_MARKER, REPRODUCTION_MARKER

_OURS = ("run.json", COMPARISON_MARKER, REPRODUCTION_MARKER)
CLASS_FOLDERS = "the folder names"
_SPLIT = re.compile(r"(train|test|val|eval|dev|holdout|pred)(?:ing|id|idation|uation)?(?:set|data|images)?")
# With more folders than this beside it, one named 'train' is a class.
_MOST_SPLITS = 4
_WORDNET_PREFIX = re.compile(r"(n\d{8})_")
# Files that go with images and cannot be any. Every other file that is not read is named.
_COMPANIONS = re.compile(
    r"\.(txt|md|rst|csv|tsv|xlsx?|ods|jsonl?|xml|xmp|aae|ya?ml|toml|ini|cfg|db|html?|log|lock|py|pyc|ipynb|sh"
    r"|pt|pth|pt2|onnx|ckpt|safetensors)$|(^|/)(readme|licen[cs]e|makefile|dicomdir)$",
    re.IGNORECASE,
)


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """In a fixed order, leaving out hidden files and any run or table that was written inside the data."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        place = here.relative_to(folder)
        if any(here.samefile(folder / above) for above in place.parents):
            folders.clear()  # A link back up the tree.
            continue
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "."
            and name != "__MACOSX"
            and not any((here / name / mark).exists() for mark in _OURS)
        )
        prefix = "".join(f"{part}/" for part in place.parts)
        yield from ((prefix + name, here / name) for name in sorted(files) if name[0] != ".")


def is_image(file: Path) -> bool:
    """Scanners write DICOM files without a suffix, so those are known by their content."""
    if file.name.lower().endswith(SUFFIXES):
        return True
    if (
        re.fullmatch(r"(\.(\d+|ima))?", file.suffix.lower())
        and not _COMPANIONS.search(file.name)
        and file.is_file()
    ):
        with suppress(OSError), file.open("rb") as content:
            return is_dicom(content.read(132))
    return False


def unread_files(names: Iterable[str]) -> str:
    """Those that might hold images, counted by their suffix and named; or nothing."""
    unread = [name for name in names if not _COMPANIONS.search(name)]
    counts = Counter(Path(name).suffix.lower() or "without a suffix" for name in unread)
    return f"{some(f'{count} {suffix}' for suffix, count in counts.most_common())} ({some(unread)})" * bool(
        unread
    )


def split_of(name: str) -> tuple[str, str] | None:
    """The split that a name such as `seg_train` or `TestSet2` speaks of, and the rest of its words."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    for word in words:
        if match := _SPLIT.fullmatch(word):
            return match[1], " ".join(each for each in words if each not in (word, "set", "data", "images"))
    return None


def require_one_split(folder: Path, places: Iterable[str]) -> None:
    """`places` lie within the folder. Splits differ in one word, unlike 'bullet train' and 'test tube'."""
    paths = [place.split("/") for place in sorted(set(places))]
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for parts in paths:
        for depth, part in enumerate(parts, 1):
            if split := split_of(part):
                alike[split[1]].setdefault(split[0], "/".join(parts[:depth]))
    splits = next((list(found.values()) for found in alike.values() if len(found) > 1), [])
    tops = Counter(top for top, *_ in {tuple(parts[:2]) for parts in paths})
    # One split that holds classes makes splits of its neighbours, whatever they are called.
    if not splits and len(tops) <= _MOST_SPLITS and any(tops[top] > 1 for top in alike[""].values()):
        splits = sorted(filter(None, tops))
    require(
        len(splits) < 2,
        f"{folder} holds the splits {some(splits)}. Give the folder or file of one of them, "
        f"such as {folder / min(splits, key=lambda name: 'test' not in name.lower(), default='')}.",
    )


def has_class_folders(sources: Iterable[str]) -> bool:
    names = set(_folder_names(sources))
    return len(names - {None}) > 1 and not all(split_of(name) for name in names if name)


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
    level, deepest = 0, max(map(len, parents), default=0)
    while level + 1 < deepest and len({parts[level] for parts in parents if len(parts) > level}) < 2:
        level += 1
    return [parts[level] if len(parts) > level else None for parts in parents]
