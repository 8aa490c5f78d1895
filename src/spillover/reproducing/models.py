"""The models and defences that a grid names: loaded, stood in for, or missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from spillover.comparing.shelf import Shelf, Shelved
from spillover.core.errors import SpilloverError, raise_resource_error, unknown
from spillover.core.options import ModelLike
from spillover.reproducing.grid import Column, Grid, Row


@dataclass
class GridModels:
    """`use` replaces names outright. The grid's own stand-ins are tried only with `allow_stand_ins`."""

    grid: Grid
    use: Mapping[str, ModelLike]
    allow_stand_ins: bool
    shelf: Shelf
    stand_ins: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    _loaded: dict[str, Shelved | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        known = {*self.grid.models, *self.grid.defenses}
        for name in self.use.keys() - known:
            raise unknown("model or defence of this grid", name, known)

    def model(self, name: str) -> Shelved | None:
        if name not in self._loaded:
            self._loaded[name] = self._find(name)
        return self._loaded[name]

    def _load(self, given: ModelLike) -> Shelved:
        """Only loading a model shows that it is there."""
        self.shelf[given].load()
        return self.shelf[given]

    def _find(self, name: str) -> Shelved | None:
        exact = self.grid.models.get(name, name)
        if name in self.use:
            model = self._load(self.use[name])
            if exact and self.use[name] != exact:
                self.stand_ins[name] = model.name
            return model
        stand_in = self.grid.stand_ins.get(name) if self.allow_stand_ins else None
        reason = "it has no public weights that can be loaded."
        for spec in filter(None, (exact, stand_in)):
            try:
                model = self._load(spec)
            except SpilloverError as error:
                raise_resource_error(error)
                reason = str(error) if spec == exact else reason
                continue
            if spec != exact:
                self.stand_ins[name] = model.name
            return model
        self.missing[name] = reason
        return None

    def defense(self, name: str) -> str | None:
        """Its spec, which is empty for no defence, and None for one that is missing."""
        spec = str(self.use.get(name, self.grid.defenses.get(name, name)))
        if name and not spec:
            self.missing[name] = "it needs a checkpoint."
            return None
        return spec

    def defenses_of(self, column: Column) -> list[str]:
        """Lossless, and then as the paper's code saved its images, if it lost anything. Empty if missing."""
        spec = self.defense(column.defense)
        saved = ["+".join(filter(None, (self.grid.saved_as, spec)))] if self.grid.saved_as else []
        return [] if spec is None else [spec, *saved]

    def victims_of(self, row: Row, column: Column) -> dict[str, Shelved]:
        """The cell's victims that are there."""
        names = self.grid.victims_of(row, column) if self.defenses_of(column) else ()
        return {name: model for name in names if (model := self.model(name))}

    def scorings(self, row: Row) -> dict[Shelved, tuple[str, ...]]:
        """Each victim that the row needs, with the defences that it is wanted behind."""
        wanted: dict[Shelved, tuple[str, ...]] = {}
        for column in self.grid.columns:
            for model in self.victims_of(row, column).values():
                specs = filter(None, (*wanted.get(model, ()), *self.defenses_of(column)))
                wanted[model] = tuple(dict.fromkeys(specs))
        return wanted
