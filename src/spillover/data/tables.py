"""The text of a label file: its rows, and which of its columns mean what."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from spillover.core.errors import require, some

_MOST_TITLE_ROWS, _ROWS_SAMPLED, _HEAD = 20, 20, 100_000
_LABEL_COLUMNS = ("label", "labels", "class", "classname", "classid", "labelname", "labelid", "classlabel")
_LIKELY_COLUMNS = ("category", "categoryid", "target", "breed", "species", "diagnosis", "dx", "level", "y")
_FILE_COLUMN = re.compile(r"file|image|img|path|photo|picture|^id|id$|^name$")
_MARK = re.compile(r"([01]([.,]0+)?(e\+?0+)?)?", re.IGNORECASE)
# A row's cells by column. Cells beyond the header are under None.
Cells = dict[str | None, str]
Rows = Iterator[tuple[int, Cells]]


class Layout(NamedTuple):
    """`one_hot` maps columns to classes, where each has its own. `is_guess`: no header says 'label'."""

    file: str
    label: str
    target: str = "targetedlabel"
    base: int = 0
    one_hot: dict[str, str] | None = None
    is_guess: bool = False


# The base cannot be told from a file's values or header, so it comes from the layout.
PLAIN, BOXES = Layout("filename", "label"), Layout("imageid", "predictionstring")
_PUBLISHED = (Layout("imageid", "truelabel", "targetclass", 1), PLAIN, BOXES)


def read_table(name: str, text: str, is_image: Callable[[str], bool]) -> tuple[Layout, Rows] | None:
    """Its layout and its numbered rows, or None if it does not give labels to images."""
    lines = ((number, line.strip()) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    if name.lower().endswith(".jsonl"):
        first = _json_cells(text.lstrip().partition("\n")[0])
        layout = _published(name, [*map(str, first)]) or _inferred(
            name, [*map(str, first)], [first], is_image
        )
        return layout and (layout, ((number, _json_cells(line)) for number, line in lines))
    headers = [
        (delimiter, skipped, cells)
        for delimiter in ",;\t| "
        for skipped, cells in enumerate(islice(_reader(text[:_HEAD], delimiter), _MOST_TITLE_ROWS), 1)
    ]
    for delimiter, skipped, cells in headers:
        if layout := _published(name, _keys(cells)):
            return layout, _rows(text, delimiter, skipped, _keys(cells))
    for delimiter, skipped, cells in headers:
        if len(cells) > 1 and not any(is_image(cell.strip()) for cell in cells):
            rows = _rows(text[:_HEAD], delimiter, skipped, _keys(cells))
            if layout := _inferred(name, cells, [row for _, row in islice(rows, _ROWS_SAMPLED)], is_image):
                return layout, _rows(text, delimiter, skipped, _keys(cells))
    if not name.lower().endswith(".txt"):
        return None
    # Caffe's lists have no header, and a name may hold spaces.
    columns: list[str | None] = [PLAIN.file, PLAIN.label]
    return PLAIN, ((number, dict(zip(columns, line.rsplit(None, 1), strict=False))) for number, line in lines)


def _published(name: str, header: list[str]) -> Layout | None:
    for layout in _PUBLISHED:
        if layout.file in header and layout.label in header:
            return _unambiguous(name, layout, header)
    return None


def _unambiguous(name: str, layout: Layout, header: list[str]) -> Layout:
    twice = [column for column in (layout.file, layout.label, layout.target) if header.count(column) > 1]
    require(not twice, f"{name} has more than one column named {' and '.join(twice)}.")
    return layout


def _inferred(
    name: str, titles: list[str], rows: list[Cells], is_image: Callable[[str], bool]
) -> Layout | None:
    """The images' column is known by its cells, since every competition gives it another title."""
    header = _keys(titles)
    columns = {
        key: title.strip() for key, title in zip(header, titles, strict=True) if key and "unnamed:" not in key
    }
    found = {
        key: sum(is_image(row.get(key, "")) for row in rows) for key in columns if _FILE_COLUMN.search(key)
    }
    files = [key for key, count in found.items() if 2 * count > len(rows)]
    if not files:
        return None
    # Row numbers in a column 'id' can pass for the names of numbered files.
    file = min(files, key=lambda key: (key == "id", -found[key]))
    others = [key for key in columns if key not in files]
    named = ["label"] if "label" in others else [key for key in others if key in _LABEL_COLUMNS]
    likely = named or [key for key in others if key in _LIKELY_COLUMNS]
    require(
        len(likely) < 2,
        f"{name} could have its labels in {some((columns[key] for key in likely), 5, ' or ')}. "
        "Rename the right column to 'label'.",
    )
    if likely or len(others) == 1:
        return _unambiguous(name, Layout(file, (likely or others)[0], is_guess=not named), header)
    marks = [
        key for key in others if 2 * sum(bool(_MARK.fullmatch(row.get(key, ""))) for row in rows) > len(rows)
    ]
    if len(marks) > 1 and any(row.get(key) for row in rows for key in marks):
        return Layout(file, "", one_hot={key: columns[key] for key in marks}, is_guess=True)
    return None


def _keys(titles: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", title.lower()) for title in titles]


def _reader(text: str, delimiter: str) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _rows(text: str, delimiter: str, skipped: int, header: list[str]) -> Rows:
    reader = _reader(text, delimiter)
    for row in islice(reader, skipped, None):
        cells = [cell.strip() for cell in row]
        if any(cells) and _keys(cells) != header:
            yield (
                reader.line_num,
                {**dict(zip(header, cells, strict=False)), None: "".join(cells[len(header) :])},
            )


def _json_cells(line: str) -> Cells:
    value = json.loads(line)
    cells = (
        {key: str(cell) for key, cell in value.items() if cell is not None} if isinstance(value, dict) else {}
    )
    return dict(zip(_keys(list(cells)), cells.values(), strict=True))
