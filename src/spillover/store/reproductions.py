"""The records of a grid's results."""

from spillover.store.formats import Format
from spillover.store.records import Open, Versioned


class Measured(Versioned, total=False):
    """An error with its interval, or the size of a gradient."""

    error: float
    low: float
    high: float
    gradient: float


class Cell(Open, total=False):
    """`victims` is how many it counts, and how many it should."""

    published: float | None
    measured: Measured | None
    as_saved: Measured | None
    images: int
    victims: list[int]
    white_box: bool
    holds_validator: bool
    stand_in: bool
    weakened: bool


class RowResult(Open, total=False):
    """A dry run has `images`, `gradients` and `seconds` in place of `cells` and `runs`."""

    label: str
    x: float | None
    cells: list[Cell]
    runs: list[str]
    definition: str
    images: int
    gradients: int
    seconds: float | None


class Reproduction(Versioned):
    title: str
    dry_run: bool
    saved_as: str
    columns: list[str]
    rows: list[RowResult]
    missing: dict[str, str]
    stand_ins: dict[str, str]
    notes: list[str]


REPRODUCTION = Format("reproduction", Reproduction)
GAUGE = Format("measured gradient", Measured)
