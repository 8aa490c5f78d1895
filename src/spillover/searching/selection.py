"""Which paths are really different, and which one to return."""

from collections.abc import Sequence
from typing import NamedTuple

from spillover.searching.objective import Tally

_CHI_SQUARE_95 = 3.841


class Finalist(NamedTuple):
    """A path scored on the held-out images, after `evaluations` image evaluations and `seconds` of search."""

    weights: list[float]
    tally: Tally
    evaluations: int
    seconds: float


def differ(first: float, second: float, images: int) -> bool:
    """Whether two success rates, each over `images` images, differ at the 95% level (PAS, Appendix A)."""
    total = first + second
    return 0 < total < 2 and 2 * images * (first - second) ** 2 / (total * (2 - total)) >= _CHI_SQUARE_95


def choose(finalists: Sequence[Finalist]) -> Finalist:
    """The first finalist is the unchanged model: no path that fools fewer held-out images can win.

    Among those that the test cannot tell from the best, the validators' loss decides, being finer.
    """
    best = max(each.tally.success for each in finalists)
    no_worse = (each for each in finalists if each.tally.fooled >= finalists[0].tally.fooled)
    tied = (each for each in no_worse if not differ(each.tally.success, best, each.tally.images))
    return max(tied, key=lambda each: each.tally.loss)
