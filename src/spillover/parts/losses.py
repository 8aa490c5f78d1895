"""Losses, one value per image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_SUREST = 20


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy, written as the softplus of the log-odds against the label.

    The usual form loses the label's term once its probability rounds to 1, and later underflows to zero.
    Here the direction stays exact, and the size stops shrinking at odds of exp(-20).
    """

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        others = logits.scatter(1, labels[:, None], -torch.inf)
        odds = others.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]
        return F.softplus(odds + (-_SUREST - odds).relu().detach(), threshold=40)
