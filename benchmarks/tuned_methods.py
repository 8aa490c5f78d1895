"""Success of published methods once each has been tuned as `auto` is: on the same images and validators.

A method races a longer step, `auto`'s brightness, its loss and its view, one at a time, and keeps what raises
the validators' squashed margin. Give a costly one as 'FULL = CHEAP', to race with fewer samples.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from common import load_images, row
from panel import Panel, loaded

import spillover
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.engine.crafter import Crafter
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device
from spillover.models.fitted import NearestMean, features_of, headless, suited_to, with_head
from spillover.models.loaders import load_backbone
from spillover.parts.losses import Margin
from spillover.searching.race import squashed

DEVICE, SHAPE = choose_device(), (3, 224, 224)
# As in `tune`, a budget at which good attacks can still be told apart.
RACED_EPS, EPS = 8 / 255, 16 / 255


class Tweaks(NamedTuple):
    """`step` is a share of the budget, or None for the method's own."""

    step: float | None = None
    additions: str = ""


MOVES = (
    lambda now: now._replace(step=0.5),
    lambda now: now._replace(additions=f"{now.additions}+brightness"),
    lambda now: now._replace(additions=f"{now.additions}+temper"),
    lambda now: now._replace(additions=f"{now.additions}+reframe"),
    lambda now: now._replace(step=1.0 if now.step else 0.25),
)


def crafted(spec: str, tweaks: Tweaks, surrogate: str, images, labels, eps: float, steps: int | None = None):
    attack = spillover.attack(
        spec + tweaks.additions, eps=eps, steps=steps, step_size=tweaks.step and tweaks.step * eps
    )
    crafter = Crafter(attack, [loaded(surrogate)], SHAPE, len(images), DEVICE, CraftOptions(compile=False))
    return crafter(images, Goal(labels), [""] * len(images))


def validators(options: argparse.Namespace) -> list[Predictor]:
    images, labels = load_images(options.search, None)
    trunk = headless(suited_to(load_backbone(options.backbone), images[:0].to(DEVICE)), DEVICE)
    features = torch.cat([features_of(trunk, each.flip(3)) for each in images.split(16)])
    models = *map(loaded, options.validator), with_head(trunk, NearestMean(features, labels, 1000))
    return [Predictor(model, SHAPE, 1, DEVICE) for model in models]


def tuned(spec: str, surrogate: str, judges: list[Predictor], images, labels) -> Tweaks:
    def score(tweaks: Tweaks) -> float:
        made = crafted(spec, tweaks, surrogate, images, labels, RACED_EPS).adversarial
        return float(squashed(torch.stack([Margin()(each.outputs(made), labels) for each in judges])).mean())

    leader, best = Tweaks(), score(Tweaks())
    for move in MOVES:
        # A method with a loss of its own refuses another.
        with suppress(spillover.SpilloverError):
            if (found := score(move(leader))) > best:
                leader, best = move(leader), found
    return leader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("search", type=Path)
    parser.add_argument("--surrogate", required=True)
    parser.add_argument("--attack", nargs="+", required=True, help="auto comes tuned, and is run as it is")
    parser.add_argument("--short", nargs="*", default=[], help="those to run for 2, 3 and 5 full steps too")
    parser.add_argument("--validator", nargs="+", default=["resnet18.a1_in1k", "convnext_tiny.fb_in1k"])
    parser.add_argument("--backbone", default="hf:facebook/dinov2-small")
    parser.add_argument("--images", type=int, default=8, help="to race on")
    parser.add_argument("--limit", type=int, default=32)
    options = parser.parse_args()

    racing = not all(spec.startswith("auto") for spec in options.attack)
    judges, raced = validators(options) if racing else [], load_images(options.search, options.images)
    panel = Panel(options.data, options.limit)
    row("Method", "Step", "Gradients", "Success", "Interval")
    for given in options.attack:
        spec, _, cheap = given.partition(" = ")
        is_ours = spec.startswith("auto")
        tweaks = Tweaks() if is_ours else tuned(cheap or spec, options.surrogate, judges, *raced)
        shorter = [(steps, tweaks._replace(step=1.0)) for steps in (2, 3, 5) if spec in options.short]
        for steps, own in [*shorter, (None, tweaks)]:
            made = crafted(spec, own, options.surrogate, panel.images, panel.labels, EPS, steps)
            name = f"`{spec}{own.additions}`"
            row(name, own.step or "", int(made.gradients[0]), *panel.scored(name, made.adversarial))


if __name__ == "__main__":
    main()
