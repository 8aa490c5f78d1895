"""A table's time through `compare`, against the sum of its crafting and scoring.

    python benchmarks/compare.py DATA --limit 64 --seeds 3

The sum is the least that the table could cost: each model loaded once, each attack prepared once for each
surrogate, and the images kept in memory, with no checks, files, statistics or plot. Each side runs in a
process of its own, and its time includes its imports.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from common import SPILLOVER, VICTIMS, load_images, measure, row

import spillover
from spillover.cli.main import tune_the_collector
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.engine.crafter import Crafter
from spillover.engine.predictor import Predictor

CPU = torch.device("cpu")


def bare(options: argparse.Namespace) -> None:
    tune_the_collector()
    images, labels = load_images(options.data, options.limit)
    models = {name: spillover.load_model(name) for name in {*options.surrogate, *options.victim}}
    sets, shape = [images], images.shape[1:]
    for name in options.surrogate:
        for attack in map(spillover.attack, options.attack):
            for seed in range(options.seeds):
                crafter = Crafter(attack, [models[name]], shape, len(images), CPU, CraftOptions(seed=seed))
                sets.append(crafter(images, Goal(labels), ["image"] * len(images)).adversarial)
    for name in options.victim:
        predict = Predictor(models[name], shape, len(sets) * len(images), CPU)
        for each in sets:
            predict(each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", nargs="+", default=["resnet50.a1_in1k", VICTIMS[0]])
    parser.add_argument("--attack", nargs="+", default=["mi", "di", "ti", "sgm"])
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--bare", action="store_true", help="Do the crafting and scoring alone.")
    options = parser.parse_args()
    if options.bare:
        return bare(options)
    flags = [f"--{key}={each}" for key in ("surrogate", "attack", "victim") for each in getattr(options, key)]
    flags += [f"--seeds={options.seeds}", f"--limit={options.limit}", "--size=224", "--device=cpu"]
    least, memory = measure(sys.executable, *sys.argv, "--bare")
    row("Work", "Seconds", "Against the sum", "Peak GB")
    row("Crafting and scoring alone", least, "", memory)
    with tempfile.TemporaryDirectory() as out:
        for name in ("The table", "The same command again"):
            seconds, memory = measure(*SPILLOVER, "compare", options.data, *flags, "--out", out)
            row(name, seconds, f"{seconds / least - 1:+.1%}", memory)


if __name__ == "__main__":
    main()
