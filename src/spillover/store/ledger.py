"""Numbers for each row of some long work, saved in pieces, so that an interruption loses only the last."""

import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spillover.core.errors import SpilloverError
from spillover.core.files import short_hash
from spillover.store.formats import Format
from spillover.store.records import Versioned


class Piece(Versioned):
    rows: dict[int, list[int | float]]


_PIECE = Format("piece of unfinished work", Piece)


class Spent(NamedTuple):
    """On one image. `linf` and `l2` measure its change, and `picture` is a hash of its clean pixels."""

    gradients: float = 0
    queries: float = 0
    seconds: float = 0
    linf: float = 0
    l2: float = 0
    picture: float = 0


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self) -> dict[int, list[float]]:
        """The rows of a damaged piece are simply done again."""
        rows: dict[int, list[float]] = {}
        for file in sorted(self.folder.glob("*.json")):
            with suppress(SpilloverError):
                rows |= _PIECE.read(file)["rows"]
        return rows

    def write(self, rows: Sequence[int], values: Iterable[Sequence[float]]) -> None:
        piece: Piece = {"rows": dict(zip(rows, map(list, values), strict=True))}
        _PIECE.write(self.folder / f"{rows[0]}-{short_hash(list(rows))}.json", piece, durable=False)

    def forget(self, rows: Collection[int]) -> None:
        for file in self.folder.glob("*.json"):
            with suppress(SpilloverError):
                if (held := _PIECE.read(file)["rows"]).keys() & rows:
                    _PIECE.write(
                        file, {"rows": {row: held[row] for row in held.keys() - rows}}, durable=False
                    )

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
