"""A recipe is what one named method adds to an attack. Nothing here imports torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from spillover.core.errors import require

if TYPE_CHECKING:
    from spillover.core.attack import Transform, Update
    from spillover.core.rules import Refinement


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Parts add up across a spec. A setting in `fixes` defines the method, so two values are a conflict;
    one in `suggests` gives way. The settings are `estimator`, `loss`, `ensemble`, `momentum`, `steps`,
    `random_start`, `least_step`, a share of the budget, and `normalize`, which is false where the raw
    gradient joins the momentum. `refuses` maps other methods to a reason."""

    transforms: tuple[Transform, ...] = ()
    refinements: tuple[Refinement, ...] = ()
    before_momentum: tuple[Update, ...] = ()
    after_sign: tuple[Update, ...] = ()
    fixes: Mapping[str, Any] = field(default_factory=dict)
    suggests: Mapping[str, Any] = field(default_factory=dict)
    refuses: Mapping[str, str] = field(default_factory=dict)
    stands_alone: bool = False


class MethodEntry(TypedDict):
    name: str
    summary: str
    paper: str
    needs: str
    gradients: int
    options: dict[str, object]


@dataclass(frozen=True)
class Method:
    name: str
    build: Callable[..., Recipe]
    paper: str
    needs: str
    gradients: int

    def describe(self) -> MethodEntry:
        options = inspect.signature(self.build).parameters.values()
        return {
            "name": self.name,
            "summary": (inspect.getdoc(self.build) or "").partition("\n")[0],
            "paper": self.paper,
            "needs": self.needs,
            "gradients": self.gradients,
            "options": {
                option.name: None if option.default is option.empty else option.default for option in options
            },
        }


METHODS: dict[str, Method] = {}


def method(
    *, paper: str = "", gradients: int = 10, needs: str = "any model"
) -> Callable[[Callable[..., Recipe]], Callable[..., Recipe]]:
    """Register a function as a method. Its keyword arguments are the method's options.

    Args:
        paper: Where it was published.
        gradients: Its cost per image at the defaults. It is only shown in lists: a run counts its own.
        needs: What it asks of a model, in words.

    Example:
        >>> def longer(*, steps: int = 20):
        ...     return spillover.Recipe(suggests={"steps": steps})
        >>> _ = spillover.method(gradients=20)(longer)
        >>> spillover.attack("longer+di").steps
        20
    """

    def register(build: Callable[..., Recipe]) -> Callable[..., Recipe]:
        name = build.__name__.lower().replace("_", "-")
        owner = METHODS[name].build.__module__ if name in METHODS else build.__module__
        require(owner == build.__module__, f"{owner} already has a method named '{name}'.")
        METHODS[name] = Method(name, build, paper, needs, gradients)
        return build

    return register
