"""Writing files so that a kill never leaves half of one."""

import csv
import glob
import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from spillover.core.errors import SpilloverError, nearest, require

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


def require_replaceable(path: Path, is_ours: Callable[[bytes], object]) -> None:
    """`is_ours` tells from a file's content whether the same command wrote it."""
    require_writable(path)
    require(
        not path.exists() or (path.stat().st_size <= MAX_BYTES and is_ours(path.read_bytes())),
        f"{path} exists, and is not an earlier result of this command. Choose another name, or delete it.",
    )


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.write(text.encode(errors="backslashreplace"))
        if durable:
            # A machine that goes down must not keep the new name without its contents.
            file.flush()
            os.fsync(file.fileno())


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        for row in (header, *rows)
    )
    return text.getvalue()


def short_hash(value: object) -> str:
    """Of plain values, whose repr is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("SPILLOVER_CACHE") or user_cache_path("spillover"))
