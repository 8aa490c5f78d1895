"""Losses, one value per image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.errors import require_in
from spillover.core.goal import Goal

_SUREST = 20


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy, written as the softplus of the log-odds against the label.

    The usual form loses the label's term once its probability rounds to 1, and later underflows to zero.
    Here the direction stays exact, and the size stops shrinking at odds of exp(-20).
    """

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.softplus(odds_against(logits, labels), threshold=40)


@dataclass(frozen=True)
class TemperedCrossEntropy:
    """Of the logits over `temperature`. It pulls towards many classes, not just the surrogate's runner-up."""

    temperature: float = 3.0

    def __post_init__(self) -> None:
        require_in("The loss's temperature", self.temperature, "(0, 1000]")

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return CrossEntropy()(logits / self.temperature, labels)


@dataclass(frozen=True)
class Logit:
    """Minus the label's logit, which never saturates."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A one-logit model's first class has a constant logit, so two classes use their difference.
        return Margin()(logits, labels) if logits.shape[1] == 2 else -of_label(logits, labels)


@dataclass(frozen=True)
class Margin:
    """The best other class's lead over the label."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return without_label(logits, labels).amax(1) - of_label(logits, labels)


def lead_of(logits: Tensor, goal: Goal) -> Tensor:
    """How far past the boundary each image is. It is negative until the goal is met."""
    return Margin()(logits, goal.classes) * (-1 if goal.targeted else 1)


def of_label(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels[:, None])[:, 0]


def without_label(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf)


def odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Log-odds, with their value, but not their gradient, held back from saturating."""
    odds = without_label(logits, labels).logsumexp(1) - of_label(logits, labels)
    return odds + (-_SUREST - odds).relu().detach()
