"""A comparison's mean success against its cost."""

import warnings
from collections import defaultdict
from pathlib import Path

from spillover.core.files import replacing
from spillover.reporting.paper_table import budget_of, measure_of
from spillover.reporting.tables import one_line
from spillover.store.comparisons import ComparedRow, Comparison

_MOST_BLOCKS, _MOST_NAMED = 12, 40
_COSTS = {"gradients_per_image": "Gradients per image", "seconds_per_image": "Seconds per image"}
_SHAPES = "osD^vP"


def draw_costs(result: Comparison, file: Path) -> None:
    """Two panels for each surrogate and budget. An attack that was scored at several steps is a curve."""
    from matplotlib.figure import Figure

    blocks: dict[str, dict[str, list[ComparedRow]]] = defaultdict(lambda: defaultdict(list))
    for row in result["rows"]:
        blocks[f"{one_line(row['surrogate'])[:70]}, {budget_of(row)}"][row["attack"]].append(row)
    shown, attacks = (
        list(blocks.items())[:_MOST_BLOCKS],
        list(dict.fromkeys(row["attack"] for row in result["rows"])),
    )
    figure = Figure(
        figsize=(10, max(0.4 + 3 * len(shown), 0.25 * min(len(attacks), _MOST_NAMED))), layout="constrained"
    )
    handles = {}
    for panels, (title, curves) in zip(
        figure.subplots(len(shown), 2, sharey="row", squeeze=False), shown, strict=True
    ):
        panels[0].set_title(title, loc="left", fontsize="medium", parse_math=False)
        panels[0].set_ylabel(f"{measure_of(result)}, black-box mean", fontsize="small")
        for panel, (key, label) in zip(panels, _COSTS.items(), strict=True):
            costs: list[float] = []
            for attack, rows in curves.items():
                points = [
                    (row.get(key), 100 * mean["mean"], 100 * (mean["deviation"] or 0))
                    for row in rows
                    if (mean := row["mean"])
                ]
                if points:
                    x, y, spread = zip(*points, strict=True)
                    number = attacks.index(attack)
                    style = f"{_SHAPES[number % len(_SHAPES)]}-C{number % 10}"
                    handles[attack] = panel.errorbar(x, y, spread, fmt=style, capsize=3)
                    costs += x
            if costs and max(costs) > 20 * min(costs) > 0:
                panel.set_xscale("log")
            else:
                panel.set_xlim(0, 1.1 * max(costs, default=0) or 1)
            panel.set_xlabel(label if costs else "No victim is black-box")
            panel.grid(alpha=0.3)
    if len(blocks) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(blocks)} blocks")
    named = list(handles)[:_MOST_NAMED]
    labels = [one_line(name)[:50].lstrip("_") for name in named]
    if named:
        for text in figure.legend(
            [handles[name] for name in named], labels, loc="outside right upper"
        ).get_texts():
            text.set_parse_math(False)
    # A name may hold letters that the font lacks.
    with replacing(file) as scratch, warnings.catch_warnings(action="ignore"):
        figure.savefig(scratch, format="png", dpi=110)
