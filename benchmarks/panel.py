"""Craft on a set of labelled images, and print paired rows of success over a panel of victims."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from common import VICTIMS, load_images, paired_difference, row, shares_of

import spillover
from spillover.core.statistics import pooled_interval
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device

loaded = cache(spillover.load_model)


class Panel:
    """Success is among the images that each victim gets right. Intervals are at 95%, over images."""

    def __init__(self, data: Path, limit: int | None, victims: Sequence[str] = VICTIMS) -> None:
        self.images, self.labels = load_images(data, limit)
        shape, device = self.images.shape[1:], choose_device()
        self.victims = [Predictor(loaded(name), shape, len(self.images), device) for name in victims]
        self.correct = self._answers(self.images) == self.labels
        self.shares: dict[str, torch.Tensor] = {}

    def craft(self, attack: spillover.Attack | str, surrogate: str, **options: object) -> torch.Tensor:
        attack = spillover.attack(attack) if isinstance(attack, str) else attack
        return spillover.craft(attack, loaded(surrogate), self.images, self.labels, **options)

    def scored(self, name: str, adversarial: torch.Tensor) -> tuple[str, str]:
        """Its success and interval."""
        own = self.shares[name] = shares_of(self._answers(adversarial) != self.labels, self.correct).mean(0)
        low, high = pooled_interval(own.numpy(), len(self.victims))
        return f"{100 * own.mean():.1f}", f"{100 * low:.0f} to {100 * high:.0f}"

    def show(self, name: str, adversarial: torch.Tensor, against: str | None = None) -> None:
        if not self.shares:
            row("Row", "Success", "Interval", "Difference", "From")
        cells = self.scored(name, adversarial)
        difference = paired_difference(self.shares[name], self.shares[against]) if against else ""
        row(name, *cells, difference, against or "")

    def _answers(self, images: torch.Tensor) -> torch.Tensor:
        return torch.stack([victim(images) for victim in self.victims])
