"""Whole short commands: a second `run` against a bare script with the peer, and help against the imports."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import SPILLOVER, alternating, measure, state_machine

from spillover.core.options import DataOptions
from spillover.data.sources import open_dataset


def wall(*command: object) -> float:
    return measure(*command)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", default="resnet50.a1_in1k")
    parser.add_argument("--victim", default="densenet121.ra_in1k")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--peer-forms", nargs="+", default=["bf16+channels-last", "fp32"])
    parser.add_argument("--peer-batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    state_machine()
    items = open_dataset(options.data, DataOptions(limit=options.images)).items
    script = sys.executable, Path(__file__).with_name("peer.py"), options.surrogate, options.victim
    models = "--surrogate", options.surrogate, "--victim", options.victim
    with tempfile.TemporaryDirectory() as scratch:

        def run(out: Path | None = None) -> float:
            out = out or Path(tempfile.mkdtemp(dir=scratch), "run")
            return wall(*SPILLOVER, "run", options.data, *models, "--limit", options.images, "--out", out)

        first = Path(scratch, "first")
        print(f"The first run took {run(first):.1f} s, with whatever the cache held.")
        rest = options.peer_batch_size, scratch, *(f"{item.label}:{item.path}" for item in items)
        peers = {f"peer, {form}": partial(wall, *script, form, *rest) for form in options.peer_forms}
        alternating(peers | {"run": run}, options.rounds)
        light = {
            "import torch, timm": partial(wall, sys.executable, "-c", "import torch, timm"),
            "--help": partial(wall, *SPILLOVER, "--help"),
            "methods": partial(wall, *SPILLOVER, "methods"),
            "report": partial(wall, *SPILLOVER, "report", first, "--out", Path(scratch, "report.html")),
        }
        alternating(light, options.rounds)


if __name__ == "__main__":
    main()
