"""The grid file: a protocol, named models, rows of attacks and columns of victims."""

import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from spillover.core.errors import SpilloverError, first_line, require, unknown
from spillover.core.files import MAX_BYTES
from spillover.store.formats import Format

GRIDS = Path(__file__).parent / "grids"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Search(_Strict):
    """For rows whose attack holds a bare `pas`."""

    validators: list[str] = []
    algorithm: str = "gradient"
    space: str = "full"
    evaluations: int | None = Field(default=None, gt=0)


class Column(_Strict):
    """The mean error of its victims; or, with `attention_blocks`, the size of the gradient there."""

    name: str
    victims: list[str] = []
    defense: str = ""
    white_box: bool = False
    attention_blocks: tuple[int, ...] = ()


class Row(_Strict):
    """The mean over its attacks. Rows with an `x` are also drawn, one curve for each surrogate and name."""

    name: str
    surrogates: list[str] = Field(min_length=1)
    attacks: list[str] = Field(min_length=1)
    published: list[float] = []
    x: float | None = None
    limit: int | None = Field(None, gt=0)
    eps: str | float | None = None
    steps: int | None = None
    step_size: str | float | None = None
    search: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return f"{'+'.join(self.surrogates)} {self.name}" + ("" if self.x is None else f" {self.x:g}")


class Grid(_Strict):
    """Rows and columns use the names in `models`, `groups` and `defenses`, or else specs themselves."""

    format_version: int
    base: str = ""
    title: str
    about: str = ""
    eps: str | float = "16/255"
    steps: int | None = None
    step_size: str | float | None = None
    size: int | None = None
    saved_as: str = ""
    search: Search = Search()
    models: dict[str, str] = {}
    stand_ins: dict[str, str] = {}
    defenses: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    columns: list[Column] = Field(min_length=1)
    rows: list[Row] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for column in self.columns:
            require(column.victims or column.attention_blocks, f"The column {column.name} has no victims.")
        for row in self.rows:
            require(
                len(row.published) in (0, len(self.columns)),
                f"The row {row.label} needs one published value for each column; write nan where "
                "there is none.",
            )
            self.search_of(row)
        return self

    def search_of(self, row: Row) -> Search:
        return Search(**self.search.model_dump() | row.search)

    def names_in(self, column: Column) -> list[str]:
        return [name for entry in column.victims for name in self.groups.get(entry, [entry])]

    def counts_surrogates(self, column: Column) -> bool:
        return column.white_box or len(self.names_in(column)) == 1

    def victims_of(self, row: Row, column: Column) -> list[str]:
        left_out = () if self.counts_surrogates(column) else row.surrogates
        return [name for name in self.names_in(column) if name not in left_out]


def grid_names() -> list[str]:
    return sorted(file.stem for file in GRIDS.glob("*.toml"))


def grid_file(name: str | Path) -> Path:
    """A built-in grid by its name, in which hyphens and case do not matter; or a user's file."""
    known = {each.replace("-", ""): each for each in grid_names()}
    plain = str(name).lower().replace("-", "").replace("_", "")
    path = GRIDS / f"{known[plain]}.toml" if plain in known else Path(name)
    if not path.is_file():
        raise unknown("table, figure or grid file", str(name), known.values())
    return path


def load_grid(name: str | Path) -> Grid:
    path = grid_file(name)
    content = _read(path)
    if base := content.get("base"):
        bases = {file.stem: file for file in (GRIDS / "bases").iterdir()}
        if str(base) not in bases:
            raise unknown("base", str(base), bases)
        for key, value in _read(bases[base]).items():
            own = content.setdefault(key, value)
            content[key] = value | own if isinstance(value, dict) and isinstance(own, dict) else own
    return Format("grid", Grid).parse(content, path)


def _read(path: Path) -> dict[str, Any]:
    require(
        path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES // 10**6} MB, so it is no grid."
    )
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SpilloverError(f"{path} is not a TOML file in UTF-8 ({first_line(error)}).") from None
