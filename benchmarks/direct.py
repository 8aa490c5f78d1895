"""The white-box and query attacks beside AutoAttack and its Square. It needs the pyautoattack package.

A job is MODEL DATA LEVELS: a model, labelled images, and an L-infinity budget in grey levels. Accuracy is
over all the images. Passes are counted in the model itself, and given for each image.
"""

import argparse
import time
from pathlib import Path

import torch
from common import row
from pyautoattack import AutoAttack
from square_peer import QUERIES, square_fools

import spillover
from spillover.core.options import DataOptions
from spillover.data.images import Framing, open_picture
from spillover.data.sources import open_dataset


class Counted(torch.nn.Module):
    """Its counts are the class's, so that copies of it add to them too."""

    forward_passes = backward_passes = 0

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        Counted.forward_passes += len(images)
        logits = self.model(images)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: Counted.count_backward(len(gradient)))
        return logits

    @classmethod
    def count_backward(cls, images: int) -> None:
        cls.backward_passes += images


def accuracy(model, images, adversarial, labels, eps) -> float:
    assert (adversarial - images).abs().max() <= eps + 1e-6
    with torch.no_grad():
        return 100 * float(
            ((model(images).argmax(1) == labels) & (model(adversarial).argmax(1) == labels)).float().mean()
        )


def with_weights(name, model, images, labels, eps) -> None:
    def ours(victim):
        return lambda: (
            spillover.attack_directly(victim, images, labels, eps=eps, access="weights").adversarial
        )

    def changed(before=lambda images: images, after=lambda logits: logits):
        wrapped = Counted(model)
        wrapped.register_forward_pre_hook(lambda _, inputs: before(*inputs))
        wrapped.register_forward_hook(lambda _, inputs, logits: after(logits))
        return wrapped

    attacks = {
        "AutoAttack": lambda: AutoAttack(Counted(model), eps=eps, seed=0).run_standard_evaluation(
            images, labels
        )[0],
        "weights": ours(Counted(model)),
        "weights, behind rounding": ours(changed(before=lambda images: (255 * images).round() / 255)),
        "weights, logits times 1,000": ours(changed(after=lambda logits: 1000 * logits)),
    }
    for title, attack in attacks.items():
        Counted.forward_passes = Counted.backward_passes = 0
        start, adversarial = time.perf_counter(), attack()
        seconds, passes = time.perf_counter() - start, (Counted.backward_passes, Counted.forward_passes)
        row(
            name,
            title,
            accuracy(model, images, adversarial, labels, eps),
            *(each // len(images) for each in passes),
            seconds,
        )


def with_queries(name, model, images, labels, eps, options) -> None:
    blocks = zip(images.split(options.block), labels.split(options.block), strict=True)
    wrong = torch.cat([square_fools(model, name, *block, eps, options.keep) for block in blocks])
    row(name, f"Square, {QUERIES} queries", 100 * float((~wrong).float().mean()))
    Counted.forward_passes, counted = 0, Counted(model)
    result = spillover.attack_directly(
        lambda batch: counted(batch), images, labels, eps=eps, access="queries", queries=options.queries
    )
    found = accuracy(model, images, result.adversarial, labels, eps)
    row(name, f"queries, {options.queries}", found, "", Counted.forward_passes // len(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs=3, action="append", required=True, metavar=("MODEL", "DATA", "LEVELS"))
    parser.add_argument("--access", nargs="+", default=["weights", "queries"])
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--block", type=int, default=250, help="Images that Square takes at once.")
    parser.add_argument("--keep", type=Path, help="A folder for Square's outcomes.")
    options = parser.parse_args()
    row("Model", "Attack", "Robust accuracy", "Backward passes", "Forward passes", "Seconds")
    for name, data, levels in options.job:
        model, items = (
            spillover.load_model(name).requires_grad_(False),
            open_dataset(data, DataOptions(limit=options.limit)).items,
        )
        first = open_picture(items[0].path)
        images = Framing(model.size or first.size[::-1], len(first.getbands())).read_all(
            [item.path for item in items]
        )
        job = name, model, images, torch.tensor([item.label for item in items]), float(levels) / 255
        if "weights" in options.access:
            with_weights(*job)
        if "queries" in options.access:
            with_queries(*job, options)


if __name__ == "__main__":
    main()
