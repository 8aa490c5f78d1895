"""Find a model's classes by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from spillover.core.errors import SpilloverError, nearest, require
from spillover.core.imagenet import IMAGENET_CLASSES, imagenet_names


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", composed(name)).strip().casefold()


class Classes:
    """A model's classes. One with 1000 of them also answers to ImageNet's names and WordNet ids."""

    def __init__(self, model: str, count: int, names: Sequence[str] | None) -> None:
        self.model, self.count, self.names = model, count, names and names[-count:]

    def _spellings(self) -> Iterator[Sequence[str]]:
        if self.names:
            yield self.names
        if self.count == IMAGENET_CLASSES:
            yield from (list(imagenet_names()), list(imagenet_names().values()))

    @cached_property
    def _tables(self) -> list[dict[str, set[int]]]:
        """By rank: whole names, then the first of their comma-separated synonyms, then the others."""
        tables: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(3)]
        for names in self._spellings():
            for index, name in enumerate(names):
                first, *others = name.split(",")
                for table, spellings in zip(tables, ([name], [first], others), strict=True):
                    for spelling in spellings:
                        table[_plain(spelling)].add(index)
        return tables

    def shown(self, class_order: Sequence[str]) -> list[str] | None:
        """The names that a report uses. Without the model's or the data's, it shows numbers or ImageNet's."""
        order = list({composed(name): name for name in class_order}.values())
        if self.names:
            return list(self.names)
        return list(order) if len(order) == self.count and not any(map(self.matches, order)) else None

    def matches(self, name: str) -> list[int]:
        found = next((table[_plain(name)] for table in self._tables if _plain(name) in table), ())
        return sorted(found) or ([int(name)] if name.isdecimal() else [])

    def index(self, name: str) -> int:
        found = self.matches(name)
        require(len(found) < 2, f"'{name}' could be class {' or '.join(map(str, found))} of {self.model}.")
        if not found:
            raise SpilloverError(
                f"{self.model} has no class '{name}'.{nearest(_plain(name), self._tables[1])}"
            )
        return found[0]
