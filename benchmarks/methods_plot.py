"""Draw success against gradients per image, from the two tables of methods in docs/results.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(
    r"^\| `(.+?)` \| \d+ \| ([\d.]+) \| (\d+) to (\d+) \|.*?\| (\d+) \| [\d.]+ \|$", re.MULTILINE
)
# Of the many methods that spend ten gradients, the best few and the base.
SHOWN_AT_TEN = 4


def main() -> None:
    text, figure = (DOCS / "results.md").read_text(), Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2))
    for axes, surrogate in zip(panels, ("ResNet-50", "ViT-B"), strict=True):
        section = text.partition(f"## Methods on {surrogate}")[2].partition("\n## ")[0]
        rows = [(spec, *map(float, figures)) for spec, *figures in ROW.findall(section)]
        at_ten = [row for row in rows if row[4] == 10]
        shown = [row for row in rows if row[4] > 10 or row in at_ten[:SHOWN_AT_TEN] or row[0] == "mi"]
        for row in shown:
            spec, success, low, high, gradients = row
            # Methods of about equal cost stand side by side.
            alike = [other for other in shown if 0.8 < other[4] / gradients < 1.25]
            x = alike[0][4] * 1.11 ** (alike.index(row) - (len(alike) - 1) / 2)
            colour = "#c2401b" if spec.startswith("auto") else "#1f6fb2"
            axes.plot([x, x], [low, high], color=colour, alpha=0.35, linewidth=2)
            axes.plot(x, success, "o", color=colour)
            axes.annotate(
                re.sub(r"\(.*", "" if spec.startswith("auto") else "*", spec),
                (x, low),
                (0, -3),
                textcoords="offset points",
                rotation=90,
                ha="center",
                va="top",
                fontsize=9,
            )
        axes.set(title=f"From {surrogate}", xscale="log", xlabel="Gradients per image", ylim=(15, 101))
        axes.set_xticks(sorted({row[4] for row in shown} & {10, 50, 100, 200, 400}), minor=False)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("Success on four victims, %")
    figure.supxlabel(
        "Methods of about equal cost stand side by side. * With fewer samples than its default.", fontsize=9
    )
    figure.savefig(DOCS / "methods.png", dpi=100)


if __name__ == "__main__":
    main()
