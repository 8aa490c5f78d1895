"""Where gradients are sampled."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from spillover.core.attack import Batch

Gradient = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class PlainGradient:
    """The gradient at the current images."""

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        return gradient_at(images), None


@dataclass(frozen=True)
class RandomDirection:
    """The control: random signs, drawn once, that never look at a model."""

    def __call__(
        self, gradient_at: Gradient, images: Tensor, signs: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        signs = batch.streams.uniform(images).sign() if signs is None else signs
        return signs, signs
