"""Success rates with their numerators, denominators and intervals."""

import math
from dataclasses import dataclass

from torch import Tensor

_Z_95 = 1.959963984540054


def wilson(hits: float, trials: float) -> tuple[float, float]:
    """The 95% Wilson score interval."""
    centre = hits + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(hits * (trials - hits) / trials + _Z_95**2 / 4)
    low, high = ((centre + sign * spread) / (trials + _Z_95**2) for sign in (-1, 1))
    return (low if hits else 0.0), (high if hits < trials else 1.0)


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
    def of(cls, clean: Tensor, adversarial: Tensor, labels: Tensor, targets: Tensor | None = None) -> "Score":
        """From predicted classes."""
        correct, wrong = clean == labels, adversarial != labels
        hit = wrong if targets is None else wrong & (adversarial == targets)
        trials, fooled = int(correct.sum()), int((correct & hit).sum())
        success, low, high = (fooled / trials, *wilson(fooled, trials)) if trials else (None, None, None)
        return cls(len(labels), trials, fooled, success, low, high, int(wrong.sum()) / len(labels))
