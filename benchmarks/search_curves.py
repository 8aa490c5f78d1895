"""Plot each search's held-out success against the image evaluations that it had spent."""

import argparse
from itertools import cycle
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
    for path, style in zip(map(BackwardPath.load, options.paths), cycle(("o-", "s-", "x--"))):
        history = path.result["history"]
        spent, success = ([point[key] for point in history] for key in ("evaluations", "success"))
        axes.plot(spent, [100 * rate for rate in success], style, label=path.search["algorithm"])
    axes.set(xlabel="Image evaluations", ylabel="One-step success on held-out images (%)", ylim=(0, 100))
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
