"""What an attacker is after. This is the only definition of "fooled"."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Goal:
    """To be given `classes` if it is `targeted`, and otherwise anything else.

    `classes` is one image's class, or an array or tensor of them.
    """

    classes: Any
    targeted: bool = False

    @classmethod
    def of(cls, labels: Any, targets: Any = None) -> "Goal":
        return cls(labels) if targets is None else cls(targets, True)

    def is_met_by(self, answers: Any) -> Any:
        return (answers == self.classes) == self.targeted

    def __getitem__(self, rows: Any) -> "Goal":
        return Goal(self.classes[rows], self.targeted)
