"""A comparison's attacks: each spec, at each value of the parameters that are swept."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from spillover.core.attack import Attack
from spillover.core.errors import Problems, SpilloverError, require, some
from spillover.core.keywords import spelled
from spillover.core.options import AttackOptions, CompareOptions
from spillover.core.spec import Value, parse_options, parse_spec
from spillover.methods.compose import as_attack
from spillover.methods.description import describe
from spillover.models.loaders import as_list

MAX_RUNS = 5_000
# The attack's own settings. Every other parameter is a method's option.
_SETTINGS = ("steps", "step_size")
Sweeps = dict[str, list[str]]


def attacks_of(given: Sequence[str | Attack], options: CompareOptions, runs_each: int) -> list[Attack]:
    """Budget by budget. An attack's name is its row's label."""
    sweeps, budgets, problems = _sweeps(options.sweep), as_list(options.eps) or [None], Problems()
    swept = [_swept_in(spec, sweeps) for spec in given]
    for name in sweeps:
        require(
            any(name in each for each in swept),
            f"No attack's spec names {name.partition('.')[0]}, so {name} cannot be swept.",
        )
        require(name not in _SETTINGS or getattr(options, name) is None, f"Sweep {name} or set it, not both.")
    runs = runs_each * len(budgets) * sum(prod(map(len, each.values())) for each in swept)
    require(runs <= MAX_RUNS, f"This table takes {runs:,} runs; the limit is {MAX_RUNS:,}.")
    attacks: dict[object, Attack] = {}
    for eps, (spec, own) in product(budgets, zip(given, swept, strict=True)):
        with problems:
            for attack in _variants(spec, own, options.into(AttackOptions, eps=eps)):
                first = attacks.setdefault((attack.name, attack.budget), attack)
                require(
                    describe(first) == describe(attack),
                    f"Two attacks are named {attack.name}. Rename one with dataclasses.replace(name=...).",
                )
    problems.raise_any()
    require(
        len({attack.targeted for attack in attacks.values()}) == 1,
        "A table's attacks must be all targeted, or all untargeted.",
    )
    return list(attacks.values())


def _sweeps(given: str | Sequence[str] | Mapping[str, Sequence[object]]) -> Sweeps:
    if isinstance(given, Mapping):
        given = [f"{name}={','.join(map(_written, as_list(values)))}" for name, values in given.items()]
    sweeps: Sweeps = {}
    for text in as_list(given):
        name, _, listed = (each.strip() for each in text.partition("="))
        name = "step_size" if name == "step-size" else name
        values = parse_options(f"values=[{listed}]", text)["values"]
        require(
            values and (name in _SETTINGS or re.fullmatch(r"[\w-]+\.\w+", name)),
            f"Write {spelled('sweep')} as METHOD.OPTION=VALUES, steps=VALUES or step_size=VALUES, as in "
            f"mi.momentum=0,0.5,1; got '{text}'.",
        )
        require(name not in sweeps, f"{name} is swept twice. Give all its values at once, between commas.")
        sweeps[name] = list(values)
    return sweeps


def _swept_in(spec: str | Attack, sweeps: Sweeps) -> Sweeps:
    if not isinstance(spec, str):
        return {}
    known = {*_SETTINGS, *(name for name, _ in parse_spec(spec))}
    return {name: values for name, values in sweeps.items() if name.partition(".")[0].lower() in known}


def _variants(spec: str | Attack, sweeps: Sweeps, options: AttackOptions) -> Iterator[Attack]:
    for values in product(*sweeps.values()):
        chosen = dict(zip(sweeps, values, strict=True))
        settings = {name: chosen.pop(name) for name in _SETTINGS if name in chosen}
        attack = as_attack(
            _with_options(str(spec), chosen) if chosen else spec,
            replace(
                options,
                steps=_whole(settings["steps"]) if "steps" in settings else options.steps,
                step_size=settings.get("step_size", options.step_size),
            ),
        )
        yield replace(attack, name=some([attack.name, *map("=".join, settings.items())]))


def _whole(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise SpilloverError(f"steps must be a whole number; got '{text}'.")
    return int(text)


def _with_options(spec: str, chosen: Mapping[str, str]) -> str:
    parts = []
    for method, options in parse_spec(spec):
        for name, value in chosen.items():
            if name.lower().startswith(f"{method}."):
                key = name.partition(".")[2]
                require(
                    key not in options, f"{spec} sets {key}, which is also swept. Leave it out of the spec."
                )
                options[key] = parse_options(f"{key}={value}", name)[key] if value[:1] == "[" else value
        listed = ", ".join(f"{key}={_written(value)}" for key, value in options.items())
        parts.append(f"{method}({listed})" if listed else method)
    return "+".join(parts)


def _written(value: Value | object) -> str:
    """As a spec holds it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    text = str(value)
    return text if re.fullmatch(r"[\w./-]+", text) else f"'{text}'" if '"' in text else f'"{text}"'
