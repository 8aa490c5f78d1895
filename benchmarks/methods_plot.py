"""Draw success against gradients per image, from the tables of methods in docs/results.md."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(
    r"^\| `(.+?)` \| \d+ \| ([\d.]+) \| (\d+) to (\d+) \|.*?\| (\d+) \| [\d.]+ \|$", re.MULTILINE
)
# Of the methods of about one cost, the best few and the base.
SHOWN = 5
OURS, TUNED, PLAIN = "#c2401b", "#1f6fb2", "#777777"


class Row(NamedTuple):
    spec: str
    success: float
    low: float
    high: float
    gradients: float

    @property
    def name(self) -> str:
        return re.match(r"[\w-]+", self.spec)[0]


def draw_baselines(axes: Axes, rows: list[Row]) -> None:
    left = sorted(rows, key=lambda row: -row.success)
    while left:
        cost = min(row.gradients for row in left)
        alike, left = (
            [row for row in left if (row.gradients < 1.3 * cost) == near] for near in (True, False)
        )
        best = list({row.name: row for row in reversed(alike)}.values())
        best.sort(key=lambda row: -row.success)
        shown = [row for place, row in enumerate(best) if place < SHOWN or row.name == "mi"]
        for place, row in enumerate(shown):
            x, colour = (
                cost * 1.09 ** (place - (len(shown) - 1) / 2),
                TUNED if "brightness" in row.spec else PLAIN,
            )
            axes.plot([x, x], [row.low, row.high], color=colour, alpha=0.35, linewidth=2)
            axes.plot(x, row.success, "o", color=colour, markersize=5)
            how = {"textcoords": "offset points", "rotation": 90, "ha": "center", "va": "top", "fontsize": 8}
            axes.annotate(row.name, (x, row.low), (0, -3), **how)


def main() -> None:
    text, figure = (DOCS / "results.md").read_text(), Figure(figsize=(10, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    for axes, surrogate in zip(panels, ("ResNet-50", "ViT-B"), strict=True):
        section = text.partition(f"## Methods on {surrogate}")[2].partition("\n## ")[0]
        rows = [Row(spec, *map(float, figures)) for spec, *figures in ROW.findall(section)]
        ours = sorted((row for row in rows if row.name == "auto"), key=lambda row: row.gradients)
        _, success, low, high, gradients = zip(*ours, strict=True)
        axes.plot(gradients, success, "o-", color=OURS, label="auto", zorder=3)
        axes.fill_between(gradients, low, high, color=OURS, alpha=0.12, linewidth=0)
        draw_baselines(axes, [row for row in rows if row.name != "auto" and row.gradients > 1])
        axes.set(title=f"From {surrogate}", xscale="log", xlabel="Gradients per image", ylim=(22, 101))
        axes.set_xticks(sorted({row.gradients for row in rows} & {2, 3, 5, 10, 20, 50, 100, 200, 400}))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    panels[0].plot([], "o", color=TUNED, label="given auto's loss, brightness and step")
    panels[0].plot([], "o", color=PLAIN, label="as published")
    panels[0].legend(loc="lower right", frameon=False, fontsize=9)
    panels[0].set_ylabel("Success on four victims, %")
    figure.supxlabel(
        "The best five of each cost stand side by side. Most at 100 take fewer samples than by default.",
        fontsize=9,
    )
    figure.savefig(DOCS / "methods.png", dpi=100)


if __name__ == "__main__":
    main()
