"""A recipe is what one named method adds to an attack. Nothing here imports torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spillover.core.attack import Transform
    from spillover.core.rules import Refinement


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Parts add up across a spec. A setting in `fixes` defines the method, so two values are a conflict;
    one in `suggests` gives way to any other. `reach` is the length of all steps together, in budgets."""

    transforms: tuple[Transform, ...] = ()
    refinements: tuple[Refinement, ...] = ()
    fixes: Mapping[str, Any] = field(default_factory=dict)
    suggests: Mapping[str, Any] = field(default_factory=dict)
    stands_alone: bool = False


@dataclass(frozen=True)
class Method:
    name: str
    build: Callable[..., Recipe]
    paper: str
    needs: str

    def describe(self) -> dict[str, Any]:
        options = inspect.signature(self.build).parameters.values()
        return {
            "name": self.name,
            "summary": (inspect.getdoc(self.build) or "").partition("\n")[0],
            "paper": self.paper,
            "needs": self.needs,
            "options": {option.name: option.default for option in options},
        }


METHODS: dict[str, Method] = {}


def method(
    *, paper: str, needs: str = "any model"
) -> Callable[[Callable[..., Recipe]], Callable[..., Recipe]]:
    """Register a function as a method. Its keyword arguments are the method's options."""

    def register(build: Callable[..., Recipe]) -> Callable[..., Recipe]:
        name = build.__name__.replace("_", "-")
        METHODS[name] = Method(name, build, paper, needs)
        return build

    return register
