"""Parquet files, and Arrow files such as those of a saved Hugging Face dataset."""

import importlib.util
import io
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require
from spillover.data.dataset import Dataset, Item

COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather", ".ipc")
IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "fine_label", "class")


class _Shard:
    """A file's row groups, read one at a time. An Arrow file is mapped, and is one group."""

    def __init__(self, file: Path) -> None:
        import pyarrow.ipc
        import pyarrow.parquet

        self.file, self._table = file, None
        if file.suffix.lower() != ".parquet":
            mapped = pyarrow.memory_map(str(file))
            is_stream = mapped.read_at(6, 0) != b"ARROW1"
            mapped.seek(0)
            self._table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(mapped).read_all()
            self.schema, self.sizes = self._table.schema, [len(self._table)]
        else:
            with pyarrow.parquet.ParquetFile(file) as stored:
                self.schema = stored.schema_arrow
                self.sizes = [
                    stored.metadata.row_group(group).num_rows for group in range(stored.num_row_groups)
                ]
        self.image, self.label = (
            next((name for name in self.schema.names if name.lower() in keys), None)
            for keys in (IMAGE_KEYS, LABEL_KEYS)
        )
        binary = [field.name for field in self.schema if "binary" in str(field.type)]
        self.image = self.image or (binary[0] if len(binary) == 1 else None)
        require(self.image, f"{file} needs a column named 'image'; it has {', '.join(self.schema.names)}.")

    @lru_cache(4)  # noqa: B019
    def column(self, name: str, group: int) -> Any:
        import pyarrow.parquet

        if self._table is not None:
            return self._table[name]
        with pyarrow.parquet.ParquetFile(self.file) as stored:
            return stored.read_row_group(group, [name])[name]

    def class_names(self) -> tuple[str, ...]:
        described = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        return tuple(described.get("info", {}).get("features", {}).get(self.label, {}).get("names", ()))


class _Cell(NamedTuple):
    shard: _Shard
    group: int
    row: int
    number: int

    def __str__(self) -> str:
        return f"Row {self.number} of {self.shard.file}"

    def open(self, mode: str) -> IO[bytes]:
        value = self.shard.column(self.shard.image, self.group)[self.row].as_py()
        value = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
        if not isinstance(value, bytes | str):
            raise SpilloverError("the cell holds neither a file's bytes nor its path")
        return io.BytesIO(value) if isinstance(value, bytes) else (self.shard.file.parent / value).open("rb")


def open_columnar(files: Sequence[Path]) -> Dataset:
    require(
        importlib.util.find_spec("pyarrow"),
        f"Reading {files[0]} needs the pyarrow package: install it first.",
    )
    items, names = [], tuple[str, ...]()
    for file in files:
        try:
            shard = _Shard(file)
            places = [(group, row) for group, size in enumerate(shard.sizes) for row in range(size)]
            groups = range(len(shard.sizes)) if shard.label else ()
            labels = [label for group in groups for label in shard.column(shard.label, group).to_pylist()]
            names = shard.class_names()
        except SpilloverError:
            raise
        except Exception as error:
            raise_resource_error(error)
            raise SpilloverError(f"{file} cannot be read as a table ({first_line(error)}).") from error
        for number, (place, label) in enumerate(zip(places, labels or [None] * len(places), strict=True)):
            cell = _Cell(shard, *place, number)
            items.append(Item(f"{file.stem}/{number}", cell, as_class(label, cell)))
    require(items, f"{files[0]} holds no rows.")
    return with_classes(items, "the label column", names)


def as_class(label: object, place: object) -> int | str | None:
    """The datasets library marks a missing label as -1."""
    if isinstance(label, int | float) and float(label).is_integer():
        return None if label == -1 else int(label)
    if not (label is None or isinstance(label, str)):
        raise SpilloverError(f"{place} has the label {label!s:.40}, which is not one class.")
    return int(label) if isinstance(label, str) and label.isdecimal() else label


def with_classes(items: list[Item], labels_from: str, names: Sequence[str]) -> Dataset:
    is_labelled = any(item.label is not None for item in items)
    return Dataset(items, labels_from, class_order=tuple(names)) if is_labelled else Dataset(items)
