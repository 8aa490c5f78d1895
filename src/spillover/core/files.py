"""Writing files so that a kill never leaves half of one."""

import csv
import glob
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from spillover.core.errors import SpilloverError, first_line, nearest, require

Kind = TypeVar("Kind")
MAX_BYTES = 10_000_000
# A spreadsheet would run a cell that starts with one of these, so it gets a leading apostrophe.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is written whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise SpilloverError(f"{path} could not be written ({error.strerror or error}).") from error
    finally:
        scratch.unlink(missing_ok=True)


def remove_leftovers(folder: Path, name: str = "") -> None:
    """Scratch files of killed commands, for the files whose names start with `name`."""
    for scratch in folder.glob(f".{glob.escape(name)}*.partial"):
        scratch.unlink(missing_ok=True)


@contextmanager
def exclusively(lock: Path, guarded: Path) -> Iterator[None]:
    """The system drops the lock with its process, so a kill leaves none behind."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise SpilloverError(f"Another spillover command is working on {guarded}.") from None
    with held:
        yield


def require_exists(path: Path) -> None:
    if not path.exists():
        siblings = path.parent.iterdir() if path.parent.is_dir() else ()
        raise SpilloverError(f"{path} does not exist.{nearest(str(path), map(str, siblings))}")


def require_writable(path: Path) -> None:
    """Find out before the work, not after it, that a file could not be written here."""
    require(not path.is_dir(), f"{path} is a folder; give a file's name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    require(
        folder.is_dir() and os.access(folder, os.W_OK),
        f"Cannot write {path}: {folder} is not a writable folder.",
    )


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(text.encode(errors="backslashreplace"))
        # A machine that goes down must not keep the new name without its contents.
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        for row in (header, *rows)
    )
    return text.getvalue()


def check_format_version(content: object, newest: int, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    require(
        isinstance(version, int) and version >= 1,
        f"{path} has no format version, so spillover did not write it.",
    )
    require(
        isinstance(version, int) and version <= newest,
        f"{path} is in format {version}, but this spillover reads up to format {newest}. Upgrade spillover.",
    )


def read_versioned(path: Path, kind: type[Kind], newest: int, what: str, maker: str) -> Kind:
    """A small JSON file of ours, as the dataclass that it was written from."""
    from pydantic import TypeAdapter, ValidationError

    require(path.is_file(), f"The {what} {path} does not exist. Make one with {maker}.")
    require(
        path.stat().st_size <= MAX_BYTES,
        f"{path} is larger than {MAX_BYTES // 10**6} MB, so it is no {what}.",
    )
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SpilloverError(f"{path} is not a JSON file ({first_line(error)}).") from None
    check_format_version(content, newest, path)
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise SpilloverError(f"{path} is not a valid {what}: {first_fault(error)}") from None


def first_fault(error: Any) -> str:
    """Of a pydantic validation error."""
    fault = error.errors()[0]
    return " ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])


def differences(before: object, now: object, name: str = "") -> Iterator[str]:
    """Name each setting that changed between two JSON values."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            yield from differences(before.get(key), now.get(key), f"{name}.{key}" if name else key)
    elif isinstance(before, list | tuple) and isinstance(now, list | tuple) and len(before) == len(now):
        for pair in zip(before, now, strict=True):
            yield from differences(*pair, name)
    elif before != now:
        yield f"{name} was {shorten(str(before), 80)} and is now {shorten(str(now), 80)}"


def short_hash(value: object) -> str:
    """Of plain values, whose repr is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("SPILLOVER_CACHE") or user_cache_path("spillover"))
