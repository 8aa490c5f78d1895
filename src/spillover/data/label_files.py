"""Label files: which columns mean what, where their classes start, and which images they name."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spillover.core.errors import Problems, SpilloverError, require
from spillover.core.keywords import spelled
from spillover.data.dataset import Dataset, Item
from spillover.data.folders import files_in
from spillover.data.images import SUFFIXES

MAX_BYTES = 200_000_000
_MOST_TITLE_ROWS = 20


class Layout(NamedTuple):
    file: str
    label: str
    target: str = "targetedlabel"
    base: int = 0


# The base cannot be told from a file's values or header, so it comes from the layout.
_PLAIN, _BOXES = Layout("filename", "label"), Layout("imageid", "predictionstring")
_LAYOUTS = (Layout("imageid", "truelabel", "targetclass", 1), _PLAIN, _BOXES)
_BASE_BY_NAME = {"val_rs.csv": 1}
KNOWN_NAMES = (
    *("images.csv", "dev_dataset.csv", "labels.csv", "loc_val_solution.csv", "val.txt"),
    *("metadata.csv", "metadata.jsonl", *_BASE_BY_NAME),
)
# Each row's line number, and its cells by column. Cells beyond the header are under None.
_Rows = Iterator[tuple[int, dict[str | None, str]]]


def open_label_file(path: Path) -> Dataset:
    """Labels are as written: the base has not been subtracted."""
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 10**6} MB.")
    require(
        path.suffix.lower() not in (".xlsx", ".xls", ".ods"), f"Save {path} as 'CSV UTF-8', and give that."
    )
    problems, items = Problems(), dict[str, tuple[int, Item]]()
    try:
        layout, rows = _rows(path, path.read_text(encoding="utf-8-sig"))
        finder = _Finder(path.parent)
        for line, cells in rows:
            with problems:
                item = _item(cells, layout, finder, f"{path}, line {line}")
                first, earlier = items.setdefault(str(item.path), (line, item))
                require(
                    earlier[2:] == item[2:],
                    f"{path} gives {item.source} different labels on lines {first} and {line}.",
                )
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise SpilloverError(f"{path} is not a readable label file ({error}).") from None
    problems.raise_any()
    require(items, f"{path} lists no images.")
    base = _BASE_BY_NAME.get(path.name.lower(), layout.base)
    return Dataset([item for _, item in items.values()], path.name, base)


def _rows(path: Path, text: str) -> tuple[Layout, _Rows]:
    lines = ((number, line.strip()) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    if path.suffix.lower() == ".jsonl":
        return _PLAIN, ((number, _json_cells(line)) for number, line in lines)
    for delimiter in ",;\t| ":
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for skipped, cells in enumerate(islice(reader, _MOST_TITLE_ROWS), 1):
            header = _names(cells)
            for layout in _LAYOUTS:
                if layout.file in header and layout.label in header:
                    twice = [name for name in layout[:3] if header.count(name) > 1]  # type: ignore[arg-type]
                    require(
                        not twice, f"{path} has more than one column named {' and '.join(map(str, twice))}."
                    )
                    return layout, _table(text, delimiter, skipped, header)
    require(
        path.suffix.lower() == ".txt",
        f"{path} needs the columns 'filename' and 'label', or 'ImageId' and 'TrueLabel'. "
        f"If it holds no labels, pass {spelled('ignore_labels', True)}.",
    )
    # Caffe's lists have no header, and a name may hold spaces.
    return _PLAIN, (
        (number, dict(zip(_PLAIN[:2], line.rsplit(None, 1), strict=False))) for number, line in lines
    )  # type: ignore[arg-type]


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]


def _table(text: str, delimiter: str, skipped: int, header: list[str]) -> _Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in islice(reader, skipped, None):
        cells = [cell.strip() for cell in row]
        if any(cells) and _names(cells) != header:
            yield (
                reader.line_num,
                {**dict(zip(header, cells, strict=False)), None: "".join(cells[len(header) :])},
            )


def _json_cells(line: str) -> dict[str | None, str]:
    value = json.loads(line)
    cells = (
        {key: str(cell) for key, cell in value.items() if cell is not None} if isinstance(value, dict) else {}
    )
    return dict(zip(_names(list(cells)), cells.values(), strict=True))


def _item(cells: dict[str | None, str], layout: Layout, finder: "_Finder", place: str) -> Item:
    require(not cells.get(None), f"{place} has more values than the header has columns.")
    require(cells.get(layout.file), f"{place} names no image.")
    label, target = cells.get(layout.label, ""), cells.get(layout.target)
    label = label.partition(" ")[0] if layout is _BOXES else label
    name = PurePosixPath(_composed(cells[layout.file]).replace("\\", "/")).as_posix()
    return Item(
        name, finder.find(name, place), _class(label, place), _class(target, place) if target else None
    )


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


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


class _Finder:
    """A row names an image by its path from the label file or from `images/`, or else by its file's name.
    The suffix may be left out."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, {_composed(name): file for name, file in files_in(folder, SUFFIXES)}
        self.by_ending: dict[str, list[str]] = defaultdict(list)
        for source in self.files:
            self.by_ending[source.rpartition("/")[2].rpartition(".")[0]].append(source)

    def find(self, name: str, place: str) -> Path:
        if name in self.files:
            return self.files[name]
        last = name.rpartition("/")[2]
        sources = {
            source for stem in (last, last.rpartition(".")[0]) for source in self.by_ending.get(stem, ())
        }
        spellings = [
            (source, f"/{each}") for source in sorted(sources) for each in (source, source.rpartition(".")[0])
        ]
        exact = [source for source, spelling in spellings if spelling in (f"/{name}", f"/images/{name}")]
        found = exact or [source for source, spelling in spellings if spelling.endswith(f"/{name}")]
        require(len(found) < 2, f"{place}: '{name}' could be {' or '.join(found[:5])}.")
        return self.files[found[0]] if found else self.folder / name
