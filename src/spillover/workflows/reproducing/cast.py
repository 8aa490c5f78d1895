"""The models and defences that a grid names: loaded, stood in for, or missing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from spillover.core.errors import SpilloverError, unknown
from spillover.models.classifier import Classifier
from spillover.models.loaders import ModelLike
from spillover.workflows.reproducing.grid import Grid


@dataclass
class Cast:
    """`use` replaces names outright. The grid's own stand-ins are tried only with `allow_stand_ins`."""

    grid: Grid
    use: Mapping[str, ModelLike]
    allow_stand_ins: bool
    load: Callable[[ModelLike], Classifier]
    stand_ins: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    _loaded: dict[str, Classifier | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        known = {*self.grid.models, *self.grid.defenses}
        for name in self.use.keys() - known:
            raise unknown("model or defence of this grid", name, known)

    def model(self, name: str) -> Classifier | None:
        if name not in self._loaded:
            self._loaded[name] = self._find(name)
        return self._loaded[name]

    def _find(self, name: str) -> Classifier | None:
        exact = self.grid.models.get(name, name)
        if name in self.use:
            model = self.load(self.use[name])
            if exact and self.use[name] != exact:
                self.stand_ins[name] = model.name
            return model
        stand_in = self.grid.stand_ins.get(name) if self.allow_stand_ins else None
        reason = "it has no public weights that can be loaded."
        for spec in filter(None, (exact, stand_in)):
            try:
                model = self.load(spec)
            except SpilloverError as error:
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
