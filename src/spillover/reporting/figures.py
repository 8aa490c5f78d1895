"""The numbers behind a page's chart, heat map and table of classes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from spillover.reporting import findings
from spillover.reporting.comparison import run_names
from spillover.store.results import Results

_MOST_SERIES, _MOST_CLASSES = 12, 12


class Point(NamedTuple):
    """`x` runs from 0 to 1 across the chart."""

    x: float
    success: float
    low: float
    high: float


class Series(NamedTuple):
    label: str
    points: list[Point]
    is_control: bool


class Grid(NamedTuple):
    """Each cell is (fooled, out of), or None."""

    columns: list[str]
    rows: list[tuple[str, list[tuple[int, int] | None]]]
    left_out: int = 0


def chart(runs: Sequence[Results]) -> tuple[list[tuple[float, str]], list[Series], int]:
    """Success against budget: the ticks, the series, and how many more there were."""
    curves: dict[tuple[str, bool], dict[str, Any]] = defaultdict(dict)
    budgets = {}
    for name, results in zip(run_names(runs), runs, strict=True):
        prefix = f"{name}: " if len(runs) > 1 else ""
        for row in results.audit["budgets"] if results.audit else ():
            budget = results.budget(row["eps"])
            budgets[budget] = row["eps"]
            curves[f"{prefix}Worst case over all attacks", False][budget] = row
            curves[f"{prefix}Random noise", True][budget] = row["noise"]
        for victim in () if results.audit else results.summary["victims"]:
            label = findings.victim_name(victim)
            key = (
                f"{findings.attack_name(results)}, against {label}" if prefix else label,
                results.record["attack"]["name"] == "noise",
            )
            # Runs of one attack at several budgets make one curve.
            key = (prefix + key[0], key[1]) if results.budget() in curves[key] else key
            budgets[results.budget()] = results.eps
            curves[key][results.budget()] = victim
    places = {
        budget: (index + 0.5) / len(budgets)
        for index, budget in enumerate(sorted(budgets, key=budgets.__getitem__))
    }
    shown, series = list(curves.items())[:_MOST_SERIES], []
    for number, ((label, is_control), scores) in enumerate(shown):
        aside = (number - (len(shown) - 1) / 2) * (0.012 if len(budgets) > 1 else 0.8 / len(shown))
        points = [
            Point(places[budget] + aside, *(score[key] for key in ("success", "success_low", "success_high")))
            for budget, score in scores.items()
            if score["success"] is not None
        ]
        series.append(Series(label, sorted(points), is_control))
    return [(place, budget) for budget, place in places.items()], series, len(curves) - len(shown)


def heat_map(runs: Sequence[Results]) -> Grid:
    """Surrogates against victims. An audit has one victim, so its columns are that victim at each budget."""
    if len(runs) == 1 and (audit := runs[0].audit):
        correct = runs[0].summary["victims"][0]["clean_correct"]
        rows = [
            (
                trial["name"]
                + ("" if trial["accuracy"] is None else f" (itself {trial['accuracy']:.0%} accurate)"),
                [(fooled, correct) for fooled in trial["fooled"]],
            )
            for trial in audit["trials"]
        ]
        return Grid([runs[0].budget(row["eps"]) for row in audit["budgets"]], rows)  # type: ignore[arg-type]
    cells = [
        {
            findings.victim_name(each): (each["fooled"], each["clean_correct"])
            for each in results.summary["victims"]
        }
        for results in runs
    ]
    victims = dict.fromkeys(name for column in cells for name in column)
    columns = run_names(runs) if len(runs) > 1 else [findings.attack_name(runs[0])]
    return Grid(columns, [(name, [column.get(name) for column in cells]) for name in victims])


def by_class(runs: Sequence[Results]) -> Grid:
    """The classes fooled most often, with each run's black-box, undefended victims pooled."""
    fooled: Counter[tuple[str, int]] = Counter()
    correct: Counter[tuple[str, int]] = Counter()
    for number, results in enumerate(runs):
        victims = [each for each in results.summary["victims"] if not each["defense"]]
        for victim in (
            victims[:1] if results.audit else [each for each in victims if each["black_box"]] or victims
        ):
            for sample, outcome in results.outcomes(victim).items():
                key = results.class_name(sample.label), number
                correct[key] += 1
                fooled[key] += outcome
    names = sorted({name for name, _ in correct})

    def rate(name: str) -> float:
        hits, images = (
            sum(counts[name, number] for number in range(len(runs))) for counts in (fooled, correct)
        )
        # Half a count on each side keeps a class of one image from topping the list.
        return (hits + 0.5) / (images + 1)

    names.sort(key=rate, reverse=True)
    rows = [
        (
            name,
            [
                (fooled[name, number], correct[name, number]) if correct[name, number] else None
                for number in range(len(runs))
            ],
        )
        for name in names[:_MOST_CLASSES]
    ]
    return Grid(run_names(runs) if len(runs) > 1 else ["Fooled"], rows, len(names) - len(rows))
