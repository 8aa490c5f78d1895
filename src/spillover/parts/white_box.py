"""The parts of an attack on a model's own gradients. None depends on the scale of its logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.core.attack import Batch
from spillover.core.streams import Streams
from spillover.core.tensors import divide, straight_through
from spillover.parts.losses import of_label, without_label

ANY = -1


@dataclass(frozen=True)
class RivalsLead:
    """Labels are pairs: a class, and its rival. For the rival `ANY`, it is a soft maximum of all the others.

    `sharpness` is the inverse temperature, in units of the logits' spread.
    """

    sharpness: float = 1000.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        own, rival = labels.unbind(1)
        logits = self.sharpness * divide(logits, logits.detach().std(1, keepdim=True))
        best = without_label(logits, own).logsumexp(1)
        return torch.where(rival == ANY, best, of_label(logits, rival.clamp(min=0))) - of_label(logits, own)


@dataclass(frozen=True)
class AlongOutputs:
    """ODI (Tashiro et al., NeurIPS 2020): labels are a direction in the space of the logits."""

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits * labels).sum(1)


@dataclass(frozen=True)
class CosineDecay:
    """Shorten the steps from their full size to `last` times it."""

    last: float = 0.02

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        return direction * (self.last + (1 - self.last) * (1 + math.cos(math.pi * batch.progress)) / 2), None


@dataclass(frozen=True)
class Inertia:
    """APGD's momentum (Croce and Hein, ICML 2020): blend the projected step with the last move."""

    weight: float = 0.25

    def __call__(self, direction: Tensor, before: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        if before is None:
            return direction, batch.current
        step = batch.budget.project(batch.current + batch.step_size * direction, batch.clean) - batch.current
        return step.lerp(batch.current - before, self.weight) / batch.step_size, batch.current


@dataclass(frozen=True)
class OnGrid:
    """Take the gradient at the 8-bit image that would be saved."""

    copies: int = 1

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return straight_through(batch.budget.to_grid(images.detach(), batch.clean), images)


@dataclass(frozen=True)
class Through:
    """Take the gradient through a defence, averaged over `copies` of its draws."""

    defend: Callable[[Tensor, Streams], Tensor]
    copies: int = 1

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return self.defend(images, batch.streams)
