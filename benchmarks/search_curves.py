"""Plot each search's best held-out success against the image evaluations that it had spent."""

import argparse
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure

from spillover import BackwardPath


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for path in map(BackwardPath.load, options.paths):
        history = path.result["history"]
        spent = [*(point["evaluations"] for point in history), path.result["evaluations"]]
        best = list(accumulate((100 * point["success"] for point in history), max))
        axes.plot(spent, [*best, best[-1]], ".-", label=f"{path.search['algorithm']}, {path.search['space']}")
    axes.set(xlabel="Image evaluations", ylabel="One-step success on held-out images (%)", ylim=(0, 100))
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
