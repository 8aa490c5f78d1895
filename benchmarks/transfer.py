"""Transfer success over a panel of victims, for several attacks or precisions on the same images.

Intervals are at 95%, with images as the units. The difference is paired, from the first row. On one CPU
thread the time is that thread's own, so that one run per core can share a machine.
"""

import argparse
import hashlib
import time
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import torch
from common import VICTIMS, load_images, load_targets, paired_difference, row, shares_of
from safetensors.torch import load_file, save_file

import spillover
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.core.statistics import pooled_interval
from spillover.engine.crafter import Crafter
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device


def crafted(options, spec, precision, images, labels, targets) -> dict[str, torch.Tensor]:
    """The adversarial images and their cost, from --keep if a run there has already made enough of them."""
    settings = (options.data.name, options.surrogate, spec, precision, options.eps, options.targeted)
    settings += options.step, options.steps, options.norm
    file = options.keep / f"{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}.safetensors"
    if file.exists() and len((kept := load_file(file))["images"]) >= len(images):
        return kept | {"images": kept["images"][: len(images)]}
    device, eps = choose_device(), options.eps / 255
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    how = {name: getattr(options, name) for name in ("norm", "steps", "targeted")}
    attack = spillover.attack(spec, eps=eps, step_size=options.step and options.step * eps, **how)
    surrogates = [spillover.load_model(name) for name in options.surrogate]
    crafter = Crafter(
        attack, surrogates, images.shape[1:], len(images), device, CraftOptions(precision=precision)
    )
    start = clock()
    goal = Goal.of(labels, targets if options.targeted else None)
    adversarial, gradients, _ = crafter(images, goal, list(map(str, range(len(images)))))
    made = {
        "images": (255 * adversarial).round().byte().contiguous(),
        "seconds": torch.tensor((clock() - start) / len(images)),
        "gradients": gradients[0].clone(),
    }
    save_file(made, file)
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", nargs="+", required=True)
    parser.add_argument("--attack", nargs="+", required=True)
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--defense", nargs="+", default=["none"])
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--eps", type=int, default=16, help="In 255ths.")
    parser.add_argument("--step", type=float, help="A share of the budget.")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--targeted", action="store_true")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--keep", type=Path, help="A folder that keeps adversarial images for later runs.")
    options = parser.parse_args()
    options.keep = options.keep or Path(mkdtemp())

    images, labels = load_images(options.data, options.limit)
    targets = load_targets(options.data, options.limit) if options.targeted else None
    names = [name for name in options.victim if name not in options.surrogate]
    victims = [
        Predictor(spillover.load_model(name), images.shape[1:], len(images), choose_device())
        for name in names
    ]

    def predict(shown: torch.Tensor, defense: str) -> torch.Tensor:
        shown = shown if defense == "none" else spillover.defense(defense)(shown)
        return torch.stack([victim(shown) for victim in victims])

    correct = {defense: predict(images, defense) == labels for defense in options.defense}
    short = (name.partition("_")[0] for name in names)
    row("Attack", "Precision", "Defence", *short, "Mean", "Interval", "Difference", "Gradients", "s/image")
    first = {}
    for spec, precision in product(options.attack, options.precision):
        made = crafted(options, spec, precision, images, labels, targets)
        for defense in options.defense:
            answers = predict(made["images"] / 255, defense)
            shares = shares_of(
                answers == targets if options.targeted else answers != labels, correct[defense]
            )
            difference = paired_difference(shares.mean(0), first.setdefault(defense, shares.mean(0)))
            rates = (f"{100 * rate:.1f}" for rate in (*shares.mean(1), shares.mean()))
            cost = f"{made['gradients']:g}", made["seconds"].item()
            low, high = pooled_interval(shares.mean(0).numpy(), len(names))
            row(spec, precision, defense, *rates, f"{100 * low:.0f} to {100 * high:.0f}", difference, *cost)


if __name__ == "__main__":
    main()
