"""Transfer success over a panel of victims, for several attacks or precisions on the same images.

Intervals are at 95%, with images as the units. The difference is paired, from the first row.
"""

import argparse
import time
from itertools import product
from pathlib import Path

import torch
from common import VICTIMS, load_images, row

import spillover
from spillover.engine.craft import Crafter
from spillover.engine.predictor import Predictor
from spillover.evaluation.statistics import wilson
from spillover.graph.hardware import choose_device


def interval(shares: torch.Tensor) -> str:
    """Wilson's, for as many independent trials as would give the spread of the images' shares."""
    rate, spread = min(shares.mean().item(), 1), shares.var().item()
    trials = len(shares) * min(max(rate * (1 - rate) / spread, 1), len(VICTIMS)) if spread else len(shares)
    return "{:.0f} to {:.0f}".format(*(100 * bound for bound in wilson(rate * trials, trials)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", nargs="+", required=True)
    parser.add_argument("--attack", nargs="+", required=True)
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()

    (images, labels), device = load_images(options.data, options.limit), choose_device()
    surrogates = [spillover.load_model(name) for name in options.surrogate]
    names = [name for name in options.victim if name not in options.surrogate]
    victims = [Predictor(spillover.load_model(name), images.shape[1:], 10_000, device) for name in names]
    correct = torch.stack([predict(images) == labels for predict in victims])
    short = (name.partition("_")[0] for name in names)
    row("Attack", "Precision", *short, "Mean", "Interval", "Difference", "Gradients", "s/image")
    first = None
    for spec, precision in product(options.attack, options.precision):
        choices = {"seed": 0, "device": device, "precision": precision, "compile": None, "batch_size": None}
        crafter = Crafter(spillover.attack(spec), surrogates, images.shape[1:], len(images), **choices)
        start = time.perf_counter()
        adversarial = crafter(images, labels, list(map(str, range(len(images)))))
        seconds = (time.perf_counter() - start) / len(images)
        fooled = correct & torch.stack([predict(adversarial) != labels for predict in victims])
        # Each image's share of the mean.
        shares = fooled / correct.float().mean(1, keepdim=True)
        first = shares.mean(0) if first is None else first
        change = 100 * (shares.mean(0) - first)
        difference = f"{change.mean():+.1f} ± {1.96 * change.std() / len(images) ** 0.5:.1f}"
        rates = (f"{100 * rate:.1f}" for rate in (*shares.mean(1), shares.mean()))
        row(
            spec,
            precision,
            *rates,
            interval(shares.mean(0)),
            difference,
            crafter.gradients_per_image,
            seconds,
        )


if __name__ == "__main__":
    main()
