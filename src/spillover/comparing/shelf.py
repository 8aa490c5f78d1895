"""A table's models. Each is loaded once while they fit in memory; the rest are loaded again on need."""

import gc
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from spillover.core.options import ModelLike
from spillover.models.classifier import Classifier
from spillover.models.loaders import load_model

# About twenty ResNet-50s, or six ViT-Bs. It is fixed, so that every process of a job keeps the same ones.
_KEPT_BYTES = 2 * 2**30


@dataclass
class Shelf:
    load: Callable[[ModelLike], Classifier] = load_model
    used: int = 0
    is_full: bool = False
    _models: dict[Hashable, "Shelved"] = field(default_factory=dict)

    def __getitem__(self, given: ModelLike) -> "Shelved":
        key = str(given) if isinstance(given, str | Path) else id(given)
        return self._models.setdefault(key, Shelved(self, given))


@dataclass(eq=False)
class Shelved:
    shelf: Shelf
    given: ModelLike
    kept: Classifier | None = None
    _name: str | None = None

    @property
    def name(self) -> str:
        return self._name or self.load().name

    def load(self) -> Classifier:
        if self.kept is not None:
            return self.kept
        if self.shelf.is_full:
            gc.collect()  # Graphs are cyclic, so this is what frees the model before.
        model = self.shelf.load(self.given)
        self._name, size = model.name, sum(each.nbytes for each in chain(model.parameters(), model.buffers()))
        if isinstance(self.given, str | Path) and os.path.isfile(self.given):  # noqa: PTH113
            size = max(size, Path(self.given).stat().st_size)
        if self.shelf.used + size <= _KEPT_BYTES:
            self.kept, self.shelf.used = model, self.shelf.used + size
        else:
            self.shelf.is_full = True
        return model
