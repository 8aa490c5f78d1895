"""Draw success against gradients per image, from the tables of tuned methods in docs/results.md."""

import re
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `([\w-]+).*?` \|[ \d.]+\| (\d+) \| ([\d.]+) \| (\d+) to (\d+) \|$", re.MULTILINE)
# Methods of 200 gradients or more were too costly to tune. Their rows are from the same 32 images.
COSTLY = re.compile(r"^\| `(\w+)` \| 32 \| ([\d.]+) \| (\d+) to (\d+) \|[^|]+\| ([2-9]\d\d) \|", re.MULTILINE)
OURS, TUNED, PLAIN = "#c2401b", "#1f6fb2", "#777777"


class Row(NamedTuple):
    name: str
    gradients: float
    success: float
    low: float
    high: float


def draw_baselines(axes: Axes, rows: list[Row], colour: str) -> None:
    """Those of about one cost stand side by side."""
    rows = sorted(rows, key=lambda row: row.gradients)
    for _, group in groupby(
        rows, lambda row: row.gradients if row.gradients < 10 else row.gradients // 10 * 10
    ):
        alike = sorted(group, key=lambda row: (row.gradients, -row.success))
        for place, row in enumerate(alike):
            x = alike[0].gradients * 1.09 ** (place - (len(alike) - 1) / 2)
            axes.plot([x, x], [row.low, row.high], color=colour, alpha=0.35, linewidth=2)
            axes.plot(x, row.success, "o", color=colour, markersize=5)
            how = {"textcoords": "offset points", "rotation": 90, "ha": "center", "va": "top", "fontsize": 8}
            axes.annotate(row.name, (x, row.low), (0, -3), **how)


def main() -> None:
    text, figure = (DOCS / "results.md").read_text(), Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    for axes, surrogate in zip(panels, ("ResNet-50", "ViT-B"), strict=True):
        table = text.partition(f"| Tuned, from {surrogate} |")[2].partition("\n\n")[0]
        rows = [Row(name, *map(float, figures)) for name, *figures in ROW.findall(table)]
        _, gradients, success, low, high = zip(
            *sorted(row for row in rows if row.name == "auto"), strict=True
        )
        axes.plot(gradients, success, "o-", color=OURS, label="auto", zorder=3)
        axes.fill_between(gradients, low, high, color=OURS, alpha=0.12, linewidth=0)
        draw_baselines(axes, [row for row in rows if row.name != "auto"], TUNED)
        axes.set(title=f"From {surrogate}", xscale="log", xlabel="Gradients per image", ylim=(20, 101))
        axes.set_xticks([2, 3, 5, 10, 20, 50, 100, 200, 400] if axes is panels[0] else [2, 3, 5, 10])
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    costly = [Row(name, float(cost), *map(float, rest)) for name, *rest, cost in COSTLY.findall(text)]
    draw_baselines(panels[0], costly, PLAIN)
    panels[0].plot([], "o", color=TUNED, label="published, and tuned on the same validators")
    panels[0].plot([], "o", color=PLAIN, label="as published")
    panels[0].legend(loc="lower right", frameon=False, fontsize=9)
    panels[0].set_ylabel("Success on four victims, %")
    figure.savefig(DOCS / "methods.png", dpi=100)


if __name__ == "__main__":
    main()
