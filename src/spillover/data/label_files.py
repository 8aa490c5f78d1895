"""Label files: which images their rows name, and with what classes."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spillover.core.class_names import composed
from spillover.core.errors import Problems, SpilloverError, require
from spillover.core.keywords import spelled
from spillover.data.dataset import Dataset, Item
from spillover.data.folders import split_of
from spillover.data.tables import BOXES, Cells, Layout, Rows, read_table

MAX_BYTES = 200_000_000
SPREADSHEETS = (".xlsx", ".xls", ".ods")
_BASE_BY_NAME = {"val_rs.csv": 1}
KNOWN_NAMES = (
    *("images.csv", "dev_dataset.csv", "labels.csv", "loc_val_solution.csv", "val.txt"),
    *("metadata.csv", "metadata.jsonl", *_BASE_BY_NAME),
)


class NoLabelsError(SpilloverError):
    """A table that was read, and gives no image a label."""


class LabelFile(NamedTuple):
    path: Path
    layout: Layout
    rows: Rows
    finder: "Finder"

    @classmethod
    def of(cls, path: Path, finder: "Finder") -> "LabelFile":
        require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 10**6} MB.")
        require(path.suffix.lower() not in SPREADSHEETS, f"Save {path} as 'CSV UTF-8', and give that.")
        with _naming_faults(path):
            text = path.read_text(encoding="utf-8-sig")
            table = read_table(str(path), text, lambda cell: bool(finder.candidates(cell)))
        if table:
            return cls(path, *table, finder)
        require(
            not re.search(r"pixel_?\d+\W+pixel_?\d", text[:1000], re.IGNORECASE),
            f"{path} holds pixels, not the names of images. Reshape them to (images, height, width), and "
            "give the file from np.savez('data.npz', images=..., labels=...).",
        )
        raise NoLabelsError(
            f"{path} needs the columns 'filename' and 'label', and its images in or below its own folder. "
            f"If it holds no labels, pass {spelled('ignore_labels', True)}."
        )

    def read(self) -> Dataset:
        """Labels are as written: the base has not been subtracted."""
        path, problems, items = self.path, Problems(), dict[str, tuple[int, Item]]()
        with _naming_faults(path):
            for line, cells in self.rows:
                with problems:
                    item = self._item(cells, f"{path}, line {line}")
                    first, earlier = items.setdefault(str(item.path), (line, item))
                    require(
                        earlier[2:] == item[2:],
                        f"{path} gives {item.source} different labels on lines {first} and {line}.",
                    )
        problems.raise_any()
        require(items, f"{path} lists no images.")
        base = _BASE_BY_NAME.get(path.name.lower(), self.layout.base)
        dataset = Dataset([item for _, item in items.values()], path.name, base)
        is_guess = self.layout.is_guess and not self.layout.one_hot
        return dataset.noting(
            *[f"The labels are the column '{self.layout.label}' of {path.name}."] * is_guess
        )

    def _item(self, cells: Cells, place: str) -> Item:
        layout = self.layout
        require(not cells.get(None), f"{place} has more values than the header has columns.")
        require(cells.get(layout.file), f"{place} names no image.")
        label, target = cells.get(layout.label, ""), cells.get(layout.target)
        label = label.partition(" ")[0] if layout is BOXES else label
        if layout.one_hot:
            marks = {name: _class(cells.get(key) or "0", place) for key, name in layout.one_hot.items()}
            marked = [name for name, mark in marks.items() if mark]
            require(
                len(marked) == 1 and marks[marked[0]] == 1,
                f"{place} must have one 1 and otherwise 0s. No multi-label data is scored.",
            )
            label = marked[0]
        name = _as_path(cells[layout.file])
        file = self.finder.find(name, place, self.path.stem)
        return Item(name, file, _class(label, place), _class(target, place) if target else None)


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise SpilloverError(f"{path} is not a readable label file ({error}).") from None


def _class(text: str, place: str) -> int | str:
    # Spreadsheets write 12 as 12.0 or 12,00. Three zeros might be thousands, so they are not accepted.
    if match := re.fullmatch(r"\+?(\d{1,9})(?:[.,]0{1,2})?", text):
        return int(match[1])
    # NumPy writes it as 1.2e+01.
    if re.fullmatch(r"\d(\.\d+)?e\+?0\d", text, re.I) and float(text).is_integer():
        return int(float(text))
    require(text, f"{place} has no label.")
    require(
        not re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", text, re.I), f"{place}: '{text}' is not a class number."
    )
    return text


def _as_path(cell: str) -> str:
    return PurePosixPath(composed(cell).replace("\\", "/")).as_posix()


class Finder:
    """A row names an image by its path from the label file or from `images/`, or else by its file's name.
    The suffix may be left out."""

    def __init__(self, folder: Path, images: Mapping[str, Path]) -> None:
        self.folder, self.files = folder, {composed(name): file for name, file in images.items()}
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        for source in self.files:
            self.by_stem[_without_suffix(source.rpartition("/")[2])].append(source)

    def candidates(self, cell: str) -> list[str]:
        if (name := _as_path(cell)) in self.files:
            return [name]
        last = name.rpartition("/")[2]
        sources = {source for stem in (last, _without_suffix(last)) for source in self.by_stem.get(stem, ())}
        spellings = [
            (source, f"/{each}") for source in sorted(sources) for each in {source, _without_suffix(source)}
        ]
        exact = [source for source, spelling in spellings if spelling in (f"/{name}", f"/images/{name}")]
        return exact or [source for source, spelling in spellings if spelling.endswith(f"/{name}")]

    def find(self, name: str, place: str, table: str) -> Path:
        if name in self.files:
            return self.files[name]
        found = self.candidates(name)
        if len(found) > 1 and (split := split_of(table)):
            # train.csv speaks of train/0.png, not of test/0.png.
            found = [each for each in found if split[0] in each.rpartition("/")[0].lower()] or found
        require(len(found) < 2, f"{place}: '{name}' could be {' or '.join(found[:5])}.")
        return self.files[found[0]] if found else self.folder / name


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] or name
