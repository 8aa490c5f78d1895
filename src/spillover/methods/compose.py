"""From a spec to an Attack."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError, validate_call

from spillover import parts
from spillover.core.attack import Attack
from spillover.core.budget import L2, Budget, LInf
from spillover.core.errors import SpilloverError, require, unknown
from spillover.methods.catalog import METHODS
from spillover.methods.recipe import Recipe
from spillover.methods.spec import Value, parse_number, parse_spec


def attack(
    spec: str,
    *,
    eps: float | str | None = None,
    steps: int | None = None,
    step_size: float | str | None = None,
    norm: str = "linf",
    targeted: bool = False,
) -> Attack:
    """Build an attack from a spec such as `fpr+di` or `amd(blocks=[0, 4], diversity=30)`.

    The defaults are FPR's protocol: L-infinity 16/255, 10 steps of eps / steps, and momentum 1.
    """
    parsed = parse_spec(spec)
    recipes = {name: _recipe(name, options) for name, options in parsed}
    require(len(recipes) == len(parsed), f"'{spec}' names a method twice.")
    settings = _settings(recipes)
    momentum = (parts.Momentum(settings["momentum"]),) if settings["momentum"] else ()
    built = Attack(
        name=spec,
        estimator=settings["estimator"],
        updates=(parts.Normalize(), *momentum, parts.Steepest()),
        loss=settings["loss"],
        ensemble=settings["ensemble"],
        transforms=_gather(recipes, "transforms"),
        refinements=_gather(recipes, "refinements"),
        budget=_budget(norm, _number(eps, "eps")),
        steps=settings["steps"] if steps is None else steps,
        step_size=_number(step_size, "The step size"),
        random_start=settings["random_start"],
        targeted=targeted,
    )
    if step_size is None and settings["reach"] != 1:
        return replace(built, step_size=settings["reach"] * built.resolved_step_size)
    return built


def _recipe(name: str, options: dict[str, Value]) -> Recipe:
    if name not in METHODS:
        raise unknown("attack", name, METHODS)
    known = METHODS[name].describe()["options"]
    for option in options.keys() - known.keys():
        raise unknown(f"option of {name}", option, known)
    try:
        return validate_call(METHODS[name].build)(**options)
    except ValidationError as error:
        fault = error.errors()[0]
        advice = "write a list, as in [0, 1]" if fault["type"] == "tuple_type" else fault["msg"].lower()
        raise SpilloverError(
            f"{name}'s option {fault['loc'][0]} cannot be '{fault['input']}': {advice}."
        ) from None


def _settings(recipes: dict[str, Recipe]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "estimator": parts.PlainGradient(),
        "loss": parts.CrossEntropy(),
        "ensemble": parts.LogitMean(),
        "momentum": 1.0,
        "steps": 10,
        "reach": 1.0,
        "random_start": False,
    }
    for recipe in recipes.values():
        settings |= recipe.suggests
    fixed_by: dict[str, str] = {}
    for name, recipe in recipes.items():
        require(
            len(recipes) == 1 or not recipe.stands_alone,
            f"{name} uses no gradient, so it combines with nothing.",
        )
        for key, value in recipe.fixes.items():
            earlier = fixed_by.setdefault(key, name)
            require(
                earlier == name or settings[key] == value,
                f"{earlier} and {name} set different values for {key}; choose one.",
            )
            settings[key] = value
    return settings


def _gather(recipes: dict[str, Recipe], slot: str) -> tuple[Any, ...]:
    owners: dict[type, str] = {}
    for name, recipe in recipes.items():
        for part in getattr(recipe, slot):
            owner = owners.setdefault(type(part), name)
            require(
                owner == name, f"{owner} and {name} both hold {type(part).__name__}, which would act twice."
            )
    return tuple(part for recipe in recipes.values() for part in getattr(recipe, slot))


def _number(value: float | str | None, what: str) -> float | None:
    return parse_number(value, what) if isinstance(value, str) else value


def _budget(norm: str, eps: float | None) -> Budget:
    if norm == "linf":
        return LInf() if eps is None else LInf(eps)
    if norm != "l2":
        raise unknown("norm", norm, ("linf", "l2"))
    if eps is None:
        raise SpilloverError(
            "An L2 budget depends on the image size, so it has no default: give eps, such as 10."
        )
    return L2(eps)
