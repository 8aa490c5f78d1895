"""Tell which layout some data has, and open it."""

from dataclasses import replace
from pathlib import Path

from spillover.core.errors import require, some
from spillover.core.files import require_exists
from spillover.core.options import Data, DataOptions
from spillover.data.columnar import COLUMNAR_SUFFIXES, open_columnar
from spillover.data.dataset import Dataset, Item
from spillover.data.folders import files_in, open_folder, require_one_split
from spillover.data.images import SUFFIXES
from spillover.data.in_memory import spool
from spillover.data.label_files import KNOWN_NAMES, open_label_file

ALL = DataOptions()


def open_dataset(data: Data | Dataset, options: DataOptions = ALL) -> Dataset:
    """From a folder, label file, Parquet file or image; or a Dataset, DataLoader or pair of tensors."""
    limit, label_base, ignore_labels = options.limit, options.label_base, options.ignore_labels
    require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
    require(label_base in (None, 0, 1), f"The label base must be 0 or 1; got {label_base}.")
    if isinstance(data, Dataset):
        return replace(data, items=data.items[:limit])
    dataset = _open(Path(data), ignore_labels) if isinstance(data, str | Path) else spool(data, limit)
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
    require_exists(path)
    if not path.is_dir():
        if path.suffix.lower() in SUFFIXES:
            return Dataset([Item(path.name, path)])
        return open_columnar([path]) if path.suffix.lower() in COLUMNAR_SUFFIXES else open_label_file(path)
    if not ignore_labels and (label_file := _label_file(path)):
        return open_label_file(label_file)
    if images := dict(files_in(path, SUFFIXES)):
        if not ignore_labels:
            require_one_split(path, images)
        return open_folder(images)
    # The datasets library keeps what it has computed beside the data, in files named cache-*.
    shards = {
        name: file for name, file in files_in(path, COLUMNAR_SUFFIXES) if not file.name.startswith("cache-")
    }
    require(shards, f"{path} holds no images ({' '.join(SUFFIXES)}) and no Parquet files.")
    require_one_split(path, (name.replace("-", "/") for name in shards))
    return open_columnar(list(shards.values()))


def _label_file(folder: Path) -> Path | None:
    files = sorted(
        file for file in folder.iterdir() if file.name[0] != "." and not file.name.startswith("~$")
    )
    tables = [file for file in files if file.name.lower() in KNOWN_NAMES]
    tables = tables or [
        file for file in files if file.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods")
    ]
    require(
        len(tables) < 2,
        f"{folder} holds several label files. Give one as the data: {some(map(str, tables))}.",
    )
    return tables[0] if tables else None
