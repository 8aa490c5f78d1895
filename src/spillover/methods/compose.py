"""From a spec to an Attack."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, permutations, product
from typing import Any, NamedTuple

from spillover import parts
from spillover.core.attack import Attack
from spillover.core.budget import L2, Budget, LInf
from spillover.core.errors import SpilloverError, require, some, unknown
from spillover.core.keywords import with_keywords
from spillover.core.options import AttackOptions
from spillover.core.rules import OnMembers
from spillover.core.spec import Value, parse_number, parse_spec
from spillover.core.spec_options import call_with_options
from spillover.methods.recipe import METHODS, Method, Recipe
from spillover.methods.registry import find_methods

_SLOTS = ("transforms", "refinements", "before_momentum", "after_sign")


class _Named(NamedTuple):
    """`members` is None where the spec does not say which surrogates the method is for."""

    name: str
    recipe: Recipe
    members: tuple[int, ...] | None

    def meets(self, other: "_Named") -> bool:
        return (
            self.members is None or other.members is None or not set(self.members).isdisjoint(other.members)
        )


@with_keywords
def attack(spec: str, *, options: AttackOptions) -> Attack:
    """Build an attack. The defaults are FPR's: L-infinity 16/255, 10 steps of eps / steps, and momentum 1.

    Args:
        spec: Methods joined by +, such as `fpr+di` or `amd(blocks=[0, 4], diversity=30)`.

    Example:
        >>> spillover.attack("mi+di", eps="8/255", steps=5).steps
        5
    """
    return as_attack(spec, options)


def as_attack(spec: str | Attack, options: AttackOptions) -> Attack:
    if isinstance(spec, Attack):
        given = [name for name, usual in vars(AttackOptions()).items() if getattr(options, name) != usual]
        require(not given, f"The attack is already built; give {some(given)} to spillover.attack.")
        return spec
    require(isinstance(spec, str), f"An attack is a spec or an Attack; got {type(spec).__name__}.")
    steps, step_size = options.steps, options.step_size
    methods = [
        _named(method, {} if place else given)
        for name, given in parse_spec(spec)
        for place, method in enumerate(find_methods(name))
    ]
    methods.sort(key=lambda method: list(METHODS).index(method.name))
    _refuse_clashes(methods)
    settings = _settings(methods)
    slots = {
        slot: tuple(part for method in methods for part in getattr(method.recipe, slot)) for slot in _SLOTS
    }
    momentum = (parts.Momentum(settings["momentum"]),) if settings["momentum"] else ()
    built = Attack(
        name=spec,
        estimator=settings["estimator"],
        updates=(
            *slots["before_momentum"],
            *((parts.Normalize(),) if settings["normalize"] else ()),
            *momentum,
            parts.Steepest(),
            *slots["after_sign"],
        ),
        loss=settings["loss"],
        ensemble=settings["ensemble"],
        transforms=slots["transforms"],
        refinements=tuple(
            refinement if members is None else OnMembers(refinement, members)
            for _, recipe, members in methods
            for refinement in recipe.refinements
        ),
        budget=budget_of(options.norm, options.eps),
        steps=settings["steps"] if steps is None else steps,
        step_size=_number(step_size, "The step size"),
        random_start=settings["random_start"],
        targeted=options.targeted,
    )
    least = settings["least_step"] * built.budget.eps
    return (
        replace(built, step_size=least) if step_size is None and built.resolved_step_size < least else built
    )


def _named(method: Method, options: dict[str, Value]) -> _Named:
    name, on = method.name, options.pop("on", None)
    recipe = call_with_options(name, method.build, options)
    if on is None:
        return _Named(name, recipe, None)
    require(recipe.refinements, f"{name} edits no model, so it cannot be put on one member of an ensemble.")
    return _Named(
        name, recipe, call_with_options(name, _members, {"on": [on] if isinstance(on, str) else on})
    )


def _members(on: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(on)))


def _refuse_clashes(methods: Sequence[_Named]) -> None:
    for first, second in permutations(methods, 2):
        require(not first.recipe.stands_alone, f"{first.name} uses no gradient, so it combines with nothing.")
        if first.meets(second):
            require(
                first.name != second.name,
                f"The spec names {first.name} twice. In an ensemble, place each with on=0, on=1.",
            )
            reason = first.recipe.refuses.get(second.name)
            require(not reason, f"{first.name} and {second.name} do not combine: {reason}.")
    for (first, second), slot in product(combinations(methods, 2), _SLOTS):
        if slot != "refinements" or first.meets(second):
            for one, other in product(getattr(first.recipe, slot), getattr(second.recipe, slot)):
                require(
                    type(one) is not type(other),
                    f"{first.name} and {second.name} both hold {type(one).__name__}, which would act twice.",
                )


def _settings(methods: Sequence[_Named]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "estimator": parts.PlainGradient(),
        "loss": parts.CrossEntropy(),
        "ensemble": parts.LogitMean(),
        "momentum": 1.0,
        "normalize": True,
        "steps": 10,
        "least_step": 0.0,
        "random_start": False,
    }
    for name, recipe, _ in reversed(methods):
        for key in {*recipe.fixes, *recipe.suggests} - settings.keys():
            raise unknown(f"setting of {name}", key, settings)
        settings |= recipe.suggests
    fixed_by: dict[str, str] = {}
    for name, recipe, _ in methods:
        for key, value in recipe.fixes.items():
            earlier = fixed_by.setdefault(key, name)
            require(
                earlier == name or settings[key] == value,
                f"{earlier} and {name} set different values for {key}; choose one.",
            )
            settings[key] = value
    return settings


def _number(value: float | str | None, what: str) -> float | None:
    return parse_number(value, what) if isinstance(value, str) else value


def budget_of(norm: str, eps: float | str | None) -> Budget:
    eps = _number(eps, "eps")
    if norm == "linf":
        return LInf() if eps is None else LInf(eps)
    if norm != "l2":
        raise unknown("norm", norm, ("linf", "l2"))
    if eps is None:
        raise SpilloverError(
            "An L2 budget depends on the image size, so it has no default: give eps, such as 10."
        )
    return L2(eps)
