"""A folder of images, with labels if it has a label file."""

import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spillover.core.errors import SpilloverError, nearest, require, some
from spillover.core.progress import Progress
from spillover.data.images import SUFFIXES, open_picture
from spillover.data.label_files import KNOWN_NAMES, Row, read_label_file
from spillover.data.pipeline import read_ahead


class Item(NamedTuple):
    """`source` is the image's name within the data. Classes count from 0."""

    source: str
    path: Path
    label: int | None = None
    target: int | None = None


@dataclass(frozen=True)
class Dataset:
    items: list[Item]
    label_file: str | None = None
    label_base: int = 0
    skipped: tuple[str, ...] = ()
    hash: str = ""

    def describe(self) -> dict[str, object]:
        described = {key: getattr(self, key) for key in ("label_file", "label_base", "skipped", "hash")}
        return {"images": len(self.items), **described}

    def verified(self, skip_bad: bool, progress: Progress) -> "Dataset":
        """Decode every file once, so that a bad one is named before any long work, and hash the data."""
        progress.start("Checking images", len(self.items))
        digest, good, faults = hashlib.sha256(), [], {}
        for item, result in zip(self.items, read_ahead(_digest, self.items, workers=4), strict=True):
            if isinstance(result, bytes):
                good.append(item)
                digest.update(result + repr((item.source, item.label, item.target)).encode())
            else:
                faults[item.source] = result
            progress.advance()
        advice = " Pass --skip-bad to go on without such files." if good else ""
        require(good and (skip_bad or not faults), some(faults.values(), separator=" ") + advice)
        return replace(self, items=good, skipped=tuple(faults), hash=digest.hexdigest())


def _digest(item: Item) -> bytes | str:
    try:
        content = item.path.read_bytes()
        open_picture(item.path, io.BytesIO(content))
    except OSError as error:
        return f"{item.path} cannot be read ({error.strerror})."
    except SpilloverError as error:
        return str(error)
    return hashlib.sha256(content).digest()


def open_dataset(data: str | Path, *, label_base: int | None = None, limit: int | None = None) -> Dataset:
    """`data` is a folder, a label file, or one image."""
    path = Path(data)
    require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
    require(label_base in (None, 0, 1), f"The label base must be 0 or 1; got {label_base}.")
    require_exists(path)
    label_file = _label_file(path) if path.is_dir() else None if path.suffix.lower() in SUFFIXES else path
    if label_file is None:
        require(label_base is None, f"{path} has no label file, so a label base means nothing.")
        files = dict(_images_in(path)) if path.is_dir() else {path.name: path}
        require(files, f"{path} holds no images ({' '.join(SUFFIXES)}).")
        return Dataset([Item(*pair) for pair in files.items()][:limit])
    table = read_label_file(label_file)
    base = table.base if label_base is None else label_base
    return Dataset(_match(label_file, table.rows, base)[:limit], label_file.name, base)


def require_exists(path: Path) -> None:
    if not path.exists():
        siblings = path.parent.iterdir() if path.parent.is_dir() else ()
        raise SpilloverError(f"{path} does not exist.{nearest(str(path), map(str, siblings))}")


def _label_file(folder: Path) -> Path | None:
    tables = sorted(
        file for file in folder.iterdir() if file.suffix.lower() == ".csv" and file.name[0] != "."
    )
    tables = [file for file in tables if file.name.lower() in KNOWN_NAMES] or tables
    require(
        len(tables) < 2,
        f"{folder} holds several label files. Give one as the data: {some(map(str, tables))}.",
    )
    return tables[0] if tables else None


def _images_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """In a fixed order, leaving out hidden files and any run folder that was written inside the data."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        if any(here.samefile(folder / above) for above in here.relative_to(folder).parents):
            folders.clear()  # A link back up the tree.
            continue
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name != "__MACOSX" and not (here / name / "run.json").exists()
        )
        for name in sorted(files):
            if name[0] != "." and name.lower().endswith(SUFFIXES):
                yield (here / name).relative_to(folder).as_posix(), here / name


def _match(label_file: Path, rows: list[Row], base: int) -> list[Item]:
    """A row names an image by its path from the label file or from `images/`, with or without a suffix."""
    files = dict(_images_in(label_file.parent))
    spellings: dict[str, list[str]] = {}
    for source in files:
        for name in {source, source.removeprefix("images/")}:
            for spelling in (name, name.rpartition(".")[0]):
                spellings.setdefault(spelling, []).append(source)
    items: dict[str, tuple[Row, Item]] = {}
    for row in rows:
        name = PurePosixPath(row.file).as_posix()
        sources = spellings.get(name, [name])
        require(
            len(sources) == 1, f"{label_file}, line {row.line}: '{row.file}' could be {' or '.join(sources)}."
        )
        path = files.get(sources[0], label_file.parent / name)
        item = Item(name, path, row.label - base, None if row.target is None else row.target - base)
        first, earlier = items.setdefault(sources[0], (row, item))
        require(
            (earlier.label, earlier.target) == (item.label, item.target),
            f"{label_file} gives {row.file} different labels on lines {first.line} and {row.line}.",
        )
    return [item for _, item in items.values()]
