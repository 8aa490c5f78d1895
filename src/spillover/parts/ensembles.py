"""How several surrogates make one gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Batch, Gradient
from spillover.core.errors import require, require_in
from spillover.core.tensors import normalised, unit_length
from spillover.parts.lengths import published_length

_PUBLISHED_EPS = 16 / 255


@dataclass(frozen=True)
class LogitMean:
    """Average the members' logits, with equal weights."""

    def __call__(self, members: Sequence[Callable[[Tensor], Tensor]], images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in members]).mean(0)


@dataclass(frozen=True)
class TakeTurns:
    """An estimator: each step asks one member, and the momentum joins them."""

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: int | None, batch: Batch
    ) -> tuple[Tensor, int]:
        turn = state or 0
        return gradient_at(images, member=turn % gradient_at.members), turn + 1


@dataclass(frozen=True)
class ReducedVariance:
    """SVRE, an estimator: an inner attack on one member at a time, corrected by the ensemble's gradient.

    The order of members follows from the seed alone, so every image meets the same one in any batch.
    `rounds` defaults to four per member.
    """

    rounds: int | None = None

    def __post_init__(self) -> None:
        require_in("SVRE's rounds", self.rounds, f"[2, {MAX_COPIES}]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, order: np.random.Generator | None, batch: Batch
    ) -> tuple[Tensor, np.random.Generator]:
        require(gradient_at.members > 1, "SVRE draws from an ensemble, so it needs at least two surrogates.")
        order = order or np.random.default_rng(list(str(batch.streams.seed).encode()))
        whole = gradient_at(images)
        at_start = [gradient_at(images, member=member) for member in range(gradient_at.members)]
        # The first round stands at the start, where any member's correction is zero.
        inner, velocity = images, normalised(whole)
        for _ in range((self.rounds or 4 * gradient_at.members) - 1):
            inner = batch.budget.project(
                inner + batch.step_size * batch.budget.steepest(velocity), batch.clean
            )
            member = int(order.integers(gradient_at.members))
            velocity = velocity + normalised(gradient_at(inner, member=member) - at_start[member] + whole)
        return velocity, order


@dataclass(frozen=True, kw_only=True)
class CommonWeakness:
    """CWA, an estimator: step back by the share `retreat` of the budget, then forward on each member in turn.

    `length` is the L2 length of those inner steps at 224 by 224 and 16/255. Their momentum is never reset.
    """

    retreat: float = 1 / 15
    length: float = 250.0

    def __post_init__(self) -> None:
        require_in("CWA's retreat", self.retreat, "(0, 1]")
        require_in("CWA's length", self.length, "(0, 10000]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, velocity: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        budget, members = batch.budget, gradient_at.members
        require(members > 1, "CWA seeks what an ensemble has in common, so it needs at least two surrogates.")
        uphill = budget.steepest(gradient_at(images, through=lambda mean: mean * members))
        inner = budget.project(images.sub(uphill, alpha=self.retreat * budget.eps), batch.clean)
        length = published_length(self.length, images) * budget.per_pixel(images) / _PUBLISHED_EPS
        velocity = torch.zeros_like(images) if velocity is None else velocity
        for member in range(members):
            velocity = velocity + unit_length(gradient_at(inner, member=member))
            inner = budget.project(inner.add(velocity, alpha=length), batch.clean)
        return inner - images, velocity
