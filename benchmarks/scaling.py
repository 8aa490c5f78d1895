"""How the command's time and memory grow with the number of images, and how fast it starts."""

import argparse
import json
import statistics
import tempfile
from itertools import cycle, islice
from pathlib import Path

from common import SPILLOVER, measure, row

from spillover.data.sources import open_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", default="resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--counts", type=int, nargs="+", default=[256, 2560])
    options = parser.parse_args()

    for argument in ("--help", "methods"):
        row(f"spillover {argument}", statistics.median(measure(*SPILLOVER, argument)[0] for _ in range(5)))
    row("Images", "Wall s", "Crafting s/image", "Peak GB")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder, lines = Path(scratch), ["filename,label"]
            for index, item in enumerate(islice(cycle(open_dataset(options.data).items), count)):
                (folder / f"{index}{item.path.suffix}").symlink_to(item.path.absolute())
                lines.append(f"{index},{item.label}")
            (folder / "labels.csv").write_text("\n".join(lines))
            attack = "--surrogate", options.surrogate, "--attack", "mi", "--steps", options.steps
            wall, memory = measure(*SPILLOVER, "craft", folder, *attack, "--out", folder / "run")
            row(
                count,
                wall,
                json.loads((folder / "run/summary.json").read_text())["seconds_per_image"],
                memory,
            )


if __name__ == "__main__":
    main()
