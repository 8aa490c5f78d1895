"""Losses, one value per image."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import Loss
from spillover.core.errors import require_in
from spillover.core.goal import Goal

_SUREST = 20
_LEAST_LEAD = 1e-4
# How far inside the Poincaré ball the label lies.
_INSET = 1e-5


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
class CalibratedCrossEntropy:
    """Of the logits over the top logit's lead, which counts as a constant. So it never saturates."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        first, second = logits.detach().topk(2).values.split(1, 1)
        return CrossEntropy()(logits / (first - second).clamp(min=_LEAST_LEAD), labels)


@dataclass(frozen=True)
class PoincareTriplet:
    """Po+Trip: the hyperbolic distance to the label, and a hinge that leaves the clean image's class."""

    weight: float = 0.01
    margin: float = 0.007

    def __post_init__(self) -> None:
        require_in("The triplet's weight", self.weight, "[0, 100]")
        require_in("The triplet's margin", self.margin, "[0, 1]")

    def anchored(self, clean_logits: Tensor) -> Loss:
        return partial(self, origins=clean_logits.argmax(1))

    def __call__(self, logits: Tensor, labels: Tensor, origins: Tensor | None = None) -> Tensor:
        point = F.normalize(logits, p=1)
        corner = torch.zeros_like(point).scatter(1, labels[:, None], 1 - _INSET)
        room = (1 - point.square().sum(1)) * _INSET * (2 - _INSET)
        distance = torch.acosh(1 + 2 * (point - corner).square().sum(1) / room)
        sizes = F.normalize(logits).abs()
        lead = of_label(sizes, labels if origins is None else origins) - of_label(sizes, labels)
        return distance + self.weight * (lead + self.margin).relu()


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
