"""Label files: which columns mean what, and where their classes start."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from spillover.core.errors import SpilloverError, require

MAX_BYTES = 200_000_000
_MOST_TITLE_ROWS = 20


class Layout(NamedTuple):
    file: str
    label: str
    target: str
    base: int


# The base cannot be told from a file's values or header, so it comes from the layout.
_LAYOUTS = (Layout("imageid", "truelabel", "targetclass", 1), Layout("filename", "label", "targetedlabel", 0))
_BASE_BY_NAME = {"val_rs.csv": 1}
KNOWN_NAMES = ("images.csv", "dev_dataset.csv", "labels.csv", *_BASE_BY_NAME)


class Row(NamedTuple):
    line: int
    file: str
    label: int
    target: int | None


@dataclass(frozen=True)
class LabelFile:
    """Labels are as written: `base` has not been subtracted."""

    rows: list[Row]
    base: int


def read_label_file(path: Path) -> LabelFile:
    require(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 10**6} MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter, skipped, header, layout = _find_header(path, text)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader][skipped + 1 :]
    except UnicodeDecodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise SpilloverError(f"{path} is not a readable CSV file ({error}).") from None
    rows = []
    for line, cells in lines:
        if not any(cells) or _names(cells) == header:
            continue
        place = f"{path}, line {line}"
        require(not any(cells[len(header) :]), f"{place} has more values than the header has columns.")
        values = dict(zip(header, cells, strict=False))
        require(values.get(layout.file), f"{place} names no image.")
        label = _class_index(values.get(layout.label, ""), place)
        target = _class_index(values[layout.target], place) if values.get(layout.target) else None
        rows.append(Row(line, values[layout.file].replace("\\", "/"), label, target))
    require(rows, f"{path} lists no images.")
    return LabelFile(rows, _BASE_BY_NAME.get(path.name.lower(), layout.base))


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]


def _find_header(path: Path, text: str) -> tuple[str, int, list[str], Layout]:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        for index, cells in zip(range(_MOST_TITLE_ROWS), reader, strict=False):
            header = _names(cells)
            for layout in _LAYOUTS:
                if layout.file in header and layout.label in header:
                    twice = [
                        name for name in (layout.file, layout.label, layout.target) if header.count(name) > 1
                    ]
                    require(not twice, f"{path} has more than one column named {' and '.join(twice)}.")
                    return delimiter, index, header, layout
    raise SpilloverError(f"{path} needs the columns 'filename' and 'label', or 'ImageId' and 'TrueLabel'.")


def _class_index(text: str, place: str) -> int:
    # Spreadsheets write 12 as 12.0 or 12,00. Three zeros might be thousands, so they are not accepted.
    if match := re.fullmatch(r"\+?(\d{1,9})(?:[.,]0{1,2})?", text):
        return int(match[1])
    raise SpilloverError(f"{place}: the label '{text}' is not a class number.")
