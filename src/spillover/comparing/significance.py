"""Whether two attacks really differ. The images are the units, since victims and seeds share them."""

import math
from collections.abc import Sequence

import numpy as np

_MOST_EXACT, _DRAWS = 100_000, 20_000


def paired_p(differences: np.ndarray) -> float:
    """Two-sided: how often the sum would be as far from zero if each difference's sign were a coin's toss.

    For one victim and seed, it is McNemar's exact test. With too many cases to list, a fixed sample is drawn.
    """
    sizes, counts = np.unique(np.abs(differences[np.abs(differences) > 1e-12]).round(12), return_counts=True)
    observed = abs(differences.sum()) - 1e-9 - 1e-12 * len(differences)
    if math.prod((counts + 1).tolist()) <= _MOST_EXACT:
        sums, chances = np.zeros(1), np.ones(1)
        for size, count in zip(sizes, counts.tolist(), strict=True):
            heads = np.arange(count + 1)
            ways = np.concatenate([[0], np.log((count - heads[:-1]) / heads[1:]).cumsum()])
            sums = np.add.outer(sums, size * (2 * heads - count)).ravel()
            chances = np.outer(chances, np.exp(ways - count * math.log(2))).ravel()
        return min(float(chances[np.abs(sums) >= observed].sum()), 1)
    stream, sums = np.random.default_rng(0), np.zeros(_DRAWS)
    for size, count in zip(sizes, counts.tolist(), strict=True):
        sums += size * (2 * stream.binomial(count, 0.5, _DRAWS) - count)
    return (1 + int((np.abs(sums) >= observed).sum())) / (1 + _DRAWS)


def holm(ps: Sequence[float]) -> list[float]:
    """Adjusted for the number of tests, since among many rows one would differ by chance."""
    adjusted, highest = list(ps), 0.0
    for rank, index in enumerate(np.argsort(ps).tolist()):
        adjusted[index] = highest = min(max(highest, (len(ps) - rank) * ps[index]), 1)
    return adjusted
