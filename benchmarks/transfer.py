"""Transfer success over a panel of victims, for several attacks or precisions on the same images.

The last column is the paired difference from the first row, with its 95% interval.
"""

import argparse
from itertools import product
from pathlib import Path

import torch
from common import VICTIMS, load_images, row

import spillover
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", required=True)
    parser.add_argument("--attack", nargs="+", required=True)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()

    images, labels = load_images(options.data, options.limit)
    surrogate = spillover.load_model(options.surrogate)
    names = [name for name in VICTIMS if name != surrogate.weights]
    victims = [
        Predictor(spillover.load_model(name), images.shape[1:], 10_000, choose_device()) for name in names
    ]
    correct = torch.stack([predict(images) == labels for predict in victims])
    row("Attack", "Precision", *(name.partition("_")[0] for name in names), "Mean", "Difference")
    first = None
    for spec, precision in product(options.attack, options.precision):
        adversarial = spillover.craft(spillover.attack(spec), surrogate, images, labels, precision=precision)
        fooled = correct & torch.stack([predict(adversarial) != labels for predict in victims])
        # Each image's share of the mean, in points, so that images are the units of the interval.
        shares = 100 * fooled / correct.float().mean(1, keepdim=True)
        first = shares.mean(0) if first is None else first
        change = shares.mean(0) - first
        difference = f"{change.mean():+.1f} ± {1.96 * change.std() / len(images) ** 0.5:.1f}"
        row(spec, precision, *shares.mean(1).tolist(), shares.mean().item(), difference)


if __name__ == "__main__":
    main()
