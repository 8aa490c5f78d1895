"""Results that can be worked out again, kept between runs. A cache that fails is only an empty one."""

import hashlib
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from spillover.core.errors import SpilloverError
from spillover.core.files import cache_folder, write_text

MOST_BYTES, MOST_BYTES_OF_AN_ENTRY = 2**30, 2**24
# Another process may still be compiling into a folder that it opened this many seconds ago.
_IN_USE = 3600


def _root() -> Path:
    return cache_folder() / "prepared"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _file(key: object) -> Path:
    return _root() / f"{_digest(repr(key))}.entry"


def recall(key: object) -> Any:
    """What was kept under a key of plain values, or None. A file that was cut, edited or renamed is none."""
    file = _file(key)
    with suppress(OSError, ValueError, RecursionError):
        with file.open(encoding="ascii") as opened:
            seal, _, text = opened.read(MOST_BYTES_OF_AN_ENTRY + 100).partition("\n")
        if seal == _digest(file.name + text):
            with suppress(OSError):
                os.utime(file)
            return json.loads(text)
    return None


def keep(key: object, content: object) -> None:
    """`content` is plain JSON. The file appears whole or not at all, so processes need no lock."""
    file, text = _file(key), json.dumps(content, separators=(",", ":"))
    if len(text) <= MOST_BYTES_OF_AN_ENTRY:
        with suppress(OSError, SpilloverError):
            _make_room()
            write_text(file, f"{_digest(file.name + text)}\n{text}", durable=False)


def own_folder(name: str) -> Path | None:
    """A folder for another library's cache, which only this user can write to. None if there can be none."""
    folder = _root() / name
    with suppress(OSError):
        _make_room()
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.stat()
        if os.name != "posix" or (found.st_uid == os.getuid() and not found.st_mode & 0o022):
            os.utime(folder)
            return folder
    return None


def _make_room() -> None:
    """Remove what has gone unused the longest."""
    _root().mkdir(parents=True, exist_ok=True)
    entries = []
    for path in _root().iterdir():
        with suppress(OSError):
            files = path.rglob("*") if path.is_dir() else [path]
            entries.append((path.stat().st_mtime, sum(file.stat().st_size for file in files), path))
    excess = sum(size for _, size, _ in entries) - MOST_BYTES
    for used, size, path in sorted(entries):
        if excess <= 0:
            break
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif time.time() - used > _IN_USE:
            shutil.rmtree(path, ignore_errors=True)
        else:
            continue
        excess -= size
