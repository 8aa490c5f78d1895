"""The records of searches: a path file, a recipe file, and the state of one that is unfinished."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from spillover.store.formats import Format
from spillover.store.records import ModelEntry, Open, Versioned


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    name: str
    weights: str | None
    weights_hash: str
    identity: str | None = field(default=None, repr=False)


class SearchedImages(Open, total=False):
    images: int
    data_hash: str


class SearchSettings(SearchedImages, total=False):
    algorithm: str
    revision: int
    space: str
    skip_kernel: str
    evaluations: int | None
    seconds: float | None
    eps: float
    targeted: bool
    resolution: float
    seed: int
    batch_size: int
    precision: str
    data: SearchedImages


class Review(Open):
    evaluations: int
    success: float
    loss: float


class SearchResult(Open, total=False):
    found: bool
    significant: bool
    images: int
    held_out_images: int
    success: float
    unchanged_success: float
    general_success: float
    evaluations: int
    seconds: float
    precision: str
    history: list[Review]


class SearchRequest(Open):
    """What decides a search's result."""

    surrogate: ModelEntry
    validators: list[ModelEntry]
    search: SearchSettings


class Unfinished(Versioned):
    """`state` is the algorithm's own."""

    settings: SearchRequest
    state: Any


@dataclass(frozen=True, kw_only=True)
class SearchFile:
    """What a path file and a recipe file share. Each adds, as fields, what its search found."""

    what: ClassVar[str]
    maker: ClassVar[str]
    version: ClassVar[int] = 1

    surrogate: ModelRecord | None = None
    fingerprint: str = ""
    validators: tuple[ModelRecord, ...] = ()
    search: SearchSettings = field(default_factory=SearchSettings)
    result: SearchResult = field(default_factory=SearchResult, compare=False)

    @classmethod
    def load(cls, file: str | Path) -> Self:
        return cls._format().read(Path(file))

    def save(self, file: str | Path) -> None:
        self._format().write(Path(file), self)

    @classmethod
    def _format(cls) -> Format[Self]:
        """Later versions only add keys that have defaults."""
        return Format(cls.what, cls, cls.version, dict.fromkeys(range(1, cls.version), dict), cls.maker)


@dataclass(frozen=True, kw_only=True)
class PathFile(SearchFile):
    """`weights` maps a site's name to its rules' weights; any that is left out is 0, the true gradient."""

    what, maker = "path file", "spillover search"

    surrogate: ModelRecord = field()
    fingerprint: str = field()
    skip_kernel: str
    weights: dict[str, dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class ViewRecord:
    shrink: float = 0.2
    zoom: float = 0.0
    angle: float = 0.0
    copies: int = 1


@dataclass(frozen=True, kw_only=True)
class EditsRecord:
    """AMD on `blocks`, MTE unless `scale` is 1 and `decay` 0, and a path. Its site "*" is all others.

    With `foreign`, MTE's history starts from another photograph.
    """

    blocks: tuple[int, ...] = ()
    diversity: float = 25.0
    scale: float = 1.0
    decay: float = 0.0
    foreign: bool = False
    weights: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RecipeFile(SearchFile):
    """`step` is a share of the budget, for ten steps. `resolution` is a share of the surrogate's side."""

    what, maker, version = "recipe file", "spillover tune", 2

    step: float
    resolution: float = 1.0
    view: ViewRecord
    edits: EditsRecord
    command: str = ""


UNFINISHED = Format("unfinished search", Unfinished, assumed=1)
