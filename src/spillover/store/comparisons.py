"""The record of a comparison, and the folders that tables are written in."""

from pathlib import Path
from typing import Literal

from spillover.core.errors import require
from spillover.core.files import require_writable
from spillover.store.formats import Format
from spillover.store.records import BudgetEntry, Open, Versioned

# Empty files that say which command owns a folder.
COMPARISON_MARKER, REPRODUCTION_MARKER = ".comparison", ".reproductions"


class Column(Open):
    victim: str
    defense: str | None


class OverSeeds(Open):
    """A rate's mean, and its sample deviation where there are several seeds."""

    mean: float
    deviation: float | None
    by_seed: list[float]


class ComparedCell(Open):
    """`images` is how many count. With none, there is no `success`."""

    success: OverSeeds | None
    images: int
    role: Literal["victim", "surrogate", "validator"]
    best: bool


class ComparedRow(Open):
    """`step` is the chosen one that it was scored at, or None for its last; `steps` is how many that is.

    Rows with one budget, step and surrogate are a block. `p` tests a row's `mean` against its block's best.
    """

    surrogate: str
    attack: str
    budget: BudgetEntry
    step: int | None
    steps: int
    cells: list[ComparedCell]
    mean: OverSeeds | None
    best: bool
    p: float | None
    gradients_per_image: float
    seconds_per_image: float
    precision: str
    weakened: bool
    runs: list[str]


class Comparison(Versioned):
    targeted: bool
    all_images: bool
    images: int
    seeds: list[int]
    columns: list[Column]
    rows: list[ComparedRow]
    notes: list[str]


COMPARISON = Format("comparison", Comparison)


def require_ours(folder: Path, marker: str, what: str) -> None:
    """The folder is new, empty, or marked: nothing of the user's can be overwritten."""
    require_writable(folder / marker)
    require(
        (folder / marker).exists() or not any(folder.glob("[!.]*")),
        f"{folder} is not empty and holds no {what}. Choose a new folder.",
    )
