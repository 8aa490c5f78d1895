"""Success rates with their numerators, denominators and intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spillover.core.goal import Goal

_Z_95 = NormalDist().inv_cdf(0.975)


def wilson(hits: float, total: float) -> tuple[float, float]:
    """The 95% Wilson score interval."""
    centre = hits + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(hits * (total - hits) / total + _Z_95**2 / 4)
    low, high = ((centre + sign * spread) / (total + _Z_95**2) for sign in (-1, 1))
    return (low if hits else 0.0), (high if hits < total else 1.0)


def pooled_interval(shares: np.ndarray, victims: int) -> tuple[float, float]:
    """For a mean over victims, given each image's share of it. Victims tend to fall for the same images, so
    this is Wilson's interval for as many independent draws as would give the shares' spread."""
    rate, spread = min(float(shares.mean()), 1), float(shares.var(ddof=1)) if len(shares) > 1 else 0
    total = len(shares) * (min(max(rate * (1 - rate) / spread, 1), victims) if spread else 1)
    return wilson(rate * total, total)


@dataclass(frozen=True)
class Score:
    """`success` is `fooled / clean_correct`, and None if no clean image was right. `error` is the papers'
    measure: wrong predictions over all images. Under a targeted attack, only the target counts as fooled."""

    images: int
    clean_correct: int
    fooled: int
    success: float | None
    success_low: float | None
    success_high: float | None
    error: float

    @classmethod
    def of(cls, clean: ArrayLike, adversarial: ArrayLike, labels: ArrayLike, targets: Any = None) -> "Score":
        """From predicted classes."""
        clean, adversarial, labels = map(np.asarray, (clean, adversarial, labels))
        correct, wrong = clean == labels, adversarial != labels
        hit = Goal.of(labels, None if targets is None else np.asarray(targets)).is_met_by(adversarial)
        total, fooled = int(correct.sum()), int((correct & hit).sum())
        success, low, high = (fooled / total, *wilson(fooled, total)) if total else (None, None, None)
        return cls(len(labels), total, fooled, success, low, high, int(wrong.sum()) / len(labels))


def binomial_tail(hits: int, total: int, chance: float = 0.5) -> float:
    """The probability of at least this many hits by guessing."""
    if not 0 < chance < 1:
        return float(chance > 0 or hits <= 0)
    terms = (
        math.lgamma(total + 1)
        + (count * math.log(chance) - math.lgamma(count + 1))
        + ((total - count) * math.log1p(-chance) - math.lgamma(total - count + 1))
        for count in range(hits, total + 1)
    )
    return min(sum(map(math.exp, terms)), 1)


def skill(predicted: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """Accuracy as a share of the way from chance to perfect (Cohen's kappa), and that chance.

    Chance is what the same answers would score if shuffled, so always naming the commonest class scores 0.
    """
    answers, truth = np.asarray(predicted), np.asarray(labels)
    chance = float(sum((truth == each).mean() * (answers == each).mean() for each in set(truth)))
    return (float((answers == truth).mean()) - chance) / max(1 - chance, 1e-9), chance


@dataclass(frozen=True)
class Paired:
    """Two yes-or-no outcomes on the same images: `gained` have only the second, and `lost` only the first."""

    images: int
    gained: int
    lost: int

    @classmethod
    def of(cls, first: ArrayLike, second: ArrayLike) -> "Paired":
        before, after = (np.asarray(each, bool) for each in (first, second))
        return cls(len(before), int((after & ~before).sum()), int((before & ~after).sum()))

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / self.images

    @property
    def interval(self) -> tuple[float, float]:
        """Agresti and Min's 95% interval for the difference, which stays honest when few images differ."""
        count, net = self.images + 2, self.gained - self.lost
        spread = _Z_95 * math.sqrt(self.gained + self.lost + 1 - net**2 / count)
        return max((net - spread) / count, -1), min((net + spread) / count, 1)

    @property
    def p_rise(self) -> float:
        """McNemar's exact test, one-sided: how often chance alone would show such a rise."""
        return binomial_tail(self.gained, self.gained + self.lost)
