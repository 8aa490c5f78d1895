"""Tell which layout some data has, and open it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from spillover.core.errors import SpilloverError, require, some
from spillover.core.files import require_exists
from spillover.core.options import Data, DataOptions
from spillover.data.arrays import ARRAY_SUFFIXES, labels_beside, open_array_file
from spillover.data.columnar import COLUMNAR_SUFFIXES, open_columnar
from spillover.data.dataset import Dataset, Item
from spillover.data.folders import (
    files_in,
    has_class_folders,
    is_image,
    open_folder,
    require_one_split,
    unread_files,
)
from spillover.data.in_memory import open_in_memory
from spillover.data.label_files import KNOWN_NAMES, SPREADSHEETS, Finder, LabelFile, NoLabelsError

_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_MOST_ARRAY_FILES = 8
_TEXT_TABLES = (".csv", ".tsv", ".txt", ".jsonl")
_CONVERT = (
    "Convert the images to PNG files, or save arrays with np.savez('data.npz', images=..., labels=...)."
)
ALL = DataOptions()


def open_dataset(data: Data | Dataset, options: DataOptions = ALL) -> Dataset:
    """From a folder, a file or an image; or a Dataset, a DataLoader, or a pair of tensors or arrays."""
    limit, label_base, ignore_labels = options.limit, options.label_base, options.ignore_labels
    require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
    require(label_base in (None, 0, 1), f"The label base must be 0 or 1; got {label_base}.")
    if isinstance(data, Dataset):
        return replace(data, items=data.items[:limit])
    dataset = (
        _open(Path(data), ignore_labels) if isinstance(data, str | Path) else open_in_memory(data, limit)
    )
    names = sorted({item.label for item in dataset.items if isinstance(item.label, str)})
    dataset = replace(dataset, items=dataset.items[:limit], class_order=dataset.class_order or tuple(names))
    dataset = dataset.unlabelled() if ignore_labels else dataset
    require(
        dataset.labels_from or label_base is None, "The data has no labels, so a label base means nothing."
    )
    base = dataset.label_base if label_base is None else label_base

    def from_zero(item: Item) -> Item:
        return Item(*item[:2], *(value - base if isinstance(value, int) else value for value in item[2:]))

    return replace(
        dataset, items=list(map(from_zero, dataset.items)) if base else dataset.items, label_base=base
    )


def shown_as(data: Data) -> str:
    return str(data) if isinstance(data, str | Path) else "DATA"


def _open(path: Path, ignore_labels: bool) -> Dataset:
    # An address may hold a password or a token, so it is not repeated.
    require(
        not re.search(r"\w\w:/|:.*@|\?.*=", path.as_posix()) or path.exists(),
        "The data must be a local file or folder, not an address. Download it first.",
    )
    require_exists(path)
    if not path.is_dir():
        return _open_file(path)
    files = dict(files_in(path))
    images = {name: file for name, file in files.items() if is_image(file)}
    if not images and (packed := _open_packed(path, files)):
        return packed
    images = images or {name: file for name, file in files.items() if name.lower().endswith(".npy")}
    label_file, notes = (None, []) if ignore_labels else _label_file(path, images)
    if label_file:
        return label_file.read()
    unread = unread_files(name for name in files if name not in images)
    if not images:
        advice = (
            "Unpack the archives first."
            if any(name.lower().endswith(_ARCHIVES) for name in files)
            else _CONVERT
        )
        raise SpilloverError(
            f"{path} holds no images" + (f" that can be read, only {unread}. {advice}" if unread else ".")
        )
    if not ignore_labels:
        require_one_split(path, (name.rpartition("/")[0] for name in images))
    notes += [f"Files in formats that are not read were left out: {unread}."] * bool(unread)
    return open_folder(images).noting(*notes)


def _open_file(path: Path) -> Dataset:
    suffix = path.suffix.lower()
    if is_image(path):
        return Dataset([Item(path.name, path)])
    if suffix in COLUMNAR_SUFFIXES:
        return open_columnar([path])
    if suffix in ARRAY_SUFFIXES:
        return open_array_file(path)
    require(suffix not in _ARCHIVES, f"{path} is an archive. Unpack it, and give the folder.")
    if suffix not in (*_TEXT_TABLES, *SPREADSHEETS):
        with path.open("rb") as content:
            require(b"\0" not in content.read(1000), f"{path} is in a format that is not read. {_CONVERT}")
    images = {name: file for name, file in files_in(path.parent) if is_image(file) or file.suffix == ".npy"}
    return LabelFile.of(path, Finder(path.parent, images)).read()


def _open_packed(folder: Path, files: Mapping[str, Path]) -> Dataset | None:
    """A folder whose images are inside tables or arrays."""
    # The datasets library keeps what it has computed beside the data, in files named cache-*.
    shards = {
        name: file
        for name, file in files.items()
        if name.lower().endswith(COLUMNAR_SUFFIXES) and not file.name.startswith("cache-")
    }
    if shards:
        require_one_split(folder, shards)
        return open_columnar(list(shards.values()))
    arrays = [file for name, file in files.items() if name.lower().endswith(ARRAY_SUFFIXES)]
    # Many files, or files in subfolders, are an image each.
    if not arrays or len(arrays) > _MOST_ARRAY_FILES or any(file.parent != folder for file in arrays):
        return None
    labels = set(map(labels_beside, arrays))
    stacks = [file for file in arrays if file not in labels]
    if len(stacks) > 1 and labels == {None} and all(file.suffix == ".npy" for file in stacks):
        return None
    require(
        len(stacks) == 1,
        f"{folder} holds several arrays of images. Give one of them: {some(map(str, stacks))}.",
    )
    return open_array_file(stacks[0])


def _label_file(folder: Path, images: Mapping[str, Path]) -> tuple[LabelFile | None, list[str]]:
    """The one table that labels the images. Beside class folders, other tables only earn a note."""
    files = sorted(
        file for file in folder.iterdir() if not file.name.startswith((".", "~$")) and file.is_file()
    )
    known = [file for file in files if file.name.lower() in KNOWN_NAMES]
    others = [
        file for file in files if file.suffix.lower() in (".csv", ".tsv", *SPREADSHEETS) and file not in known
    ]
    if not known + others:
        return None, []
    finder, has_classes, faults = Finder(folder, images), has_class_folders(images), []
    # A sample submission has the right columns, and made-up labels.
    for tables in (known, [file for file in others if "submission" not in file.name.lower()]):
        found = []
        for table in tables:
            try:
                found.append(LabelFile.of(table, finder))
            except SpilloverError as error:
                if not isinstance(error, NoLabelsError) and (table in known or "label" in table.name.lower()):
                    raise
                faults.append(error)
        found = [each for each in found if not (has_classes and each.layout.is_guess)]
        paths = some(str(each.path) for each in found)
        require(
            len(found) < 2,
            f"{folder} holds several label files. Give one as the data: {paths}.",
        )
        if found:
            return found[0], []
    if faults and not has_classes:
        require_one_split(folder, (name.rpartition("/")[0] for name in images))
        raise faults[0]
    names = some(file.name for file in known + others)
    return None, [f"No labels were taken from {names}. To use a table's labels, give it as the data."]
