"""How the command's time and memory grow with the number of images."""

import argparse
import json
import tempfile
from pathlib import Path

from common import SPILLOVER, linked_copies, measure, row, state_machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", default="resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--counts", type=int, nargs="+", default=[256, 2560])
    options = parser.parse_args()

    state_machine()
    row("Images", "Wall s", "Crafting s/image", "Peak GB")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            folder, out = linked_copies(options.data, count, Path(scratch, "data")), Path(scratch, "run")
            attack = "--surrogate", options.surrogate, "--attack", "mi", "--steps", options.steps
            wall, memory = measure(*SPILLOVER, "craft", folder, *attack, "--out", out)
            row(
                count,
                wall,
                json.loads((out / "summary.json").read_text())["seconds_per_image"],
                memory,
            )


if __name__ == "__main__":
    main()
