"""Where gradients are sampled."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Attack, Batch, Gradient
from spillover.core.errors import require, require_in
from spillover.core.tensors import divide, image_axes, image_norm, normalised
from spillover.parts.updates import Momentum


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


@dataclass(frozen=True)
class LookAhead:
    """NI: the gradient where the momentum is heading. That point is not clipped."""

    def check(self, attack: Attack) -> None:
        has_momentum = any(isinstance(update, Momentum) for update in attack.updates)
        require(has_momentum, "NI looks ahead along the momentum, so it needs some.")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        for update, velocity in batch.update_states:
            if isinstance(update, Momentum) and velocity is not None:
                images = images.add(velocity, alpha=batch.pixel_step * update.decay)
        return gradient_at(images), None


@dataclass(frozen=True, kw_only=True)
class AlongLastGradient:
    """EMI: average over points up to `reach` steps either way along the last step's gradient, unclipped."""

    samples: int = 11
    reach: float = 7.0

    def __post_init__(self) -> None:
        require_in("EMI's samples", self.samples, f"[2, {MAX_COPIES}]")
        require_in("EMI's reach", self.reach, "(0, 1000]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, last: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        total, last = torch.zeros_like(images), torch.zeros_like(images) if last is None else last
        for steps in np.linspace(-self.reach, self.reach, self.samples).tolist():
            total += gradient_at(images.add(last, alpha=steps * batch.pixel_step))
        return total / self.samples, normalised(total)


@dataclass(frozen=True, kw_only=True)
class WorstNeighbour:
    """RAP: the gradient at the point within a budget of the images where the attack does worst.

    `rounds` steps without the transforms seek that point. The share `start` of the attack's steps is plain.
    """

    rounds: int = 8
    start: float = 0.25

    def __post_init__(self) -> None:
        require_in("RAP's rounds", self.rounds, f"[1, {MAX_COPIES}]")
        require_in("RAP's start", self.start, "[0, 1)")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        if batch.progress < self.start:
            return gradient_at(images), None
        budget = batch.budget
        point = budget.project(images + budget.sample(images, batch.streams), images)
        for _ in range(self.rounds):
            uphill = budget.steepest(gradient_at(point, transformed=False))
            point = budget.project(point.sub(uphill, alpha=budget.eps / self.rounds), images)
        return gradient_at(point), None


@dataclass(frozen=True)
class Neighbourhood:
    """`samples` points around an image, uniform within `radius` budgets of it. They are not clipped."""

    samples: int
    radius: float

    def __post_init__(self) -> None:
        require_in("The number of samples", self.samples, f"[1, {MAX_COPIES}]")
        require_in("The samples' radius", self.radius, "(0, 100]")

    def point(self, images: Tensor, batch: Batch) -> Tensor:
        return images.add(batch.budget.sample(images, batch.streams), alpha=self.radius)

    def mean_gradient(self, gradient_at: Gradient, images: Tensor, batch: Batch) -> Tensor:
        total = torch.zeros_like(images)
        for _ in range(self.samples):
            total += gradient_at(self.point(images, batch))
        return total / self.samples


@dataclass(frozen=True)
class VarianceTuning:
    """VMI: add how far the previous step's neighbours differed from its centre."""

    around: Neighbourhood

    def __call__(
        self, gradient_at: Gradient, images: Tensor, variance: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        centre = gradient_at(images)
        direction = centre if variance is None else centre + variance
        if batch.is_last_step:
            return direction, None
        return direction, self.around.mean_gradient(gradient_at, images, batch) - centre


@dataclass(frozen=True)
class GradientRelevance:
    """GRA: trust the centre's gradient as far as it agrees with its neighbours'."""

    around: Neighbourhood

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        centre, nearby = gradient_at(images), self.around.mean_gradient(gradient_at, images, batch)
        first, second = (divide(each, image_norm(each)) for each in map(normalised, (centre, nearby)))
        return torch.lerp(nearby, centre, (first * second).sum(image_axes(images), keepdim=True)), None


@dataclass(frozen=True)
class GuidedSamples:
    """MEF: each sample is pushed along a guide that is made of its own earlier gradients."""

    around: Neighbourhood
    push: float = 0.15
    decay: float = 0.9

    def __post_init__(self) -> None:
        require_in("MEF's push", self.push, "[0, 100]")
        require_in("MEF's decay", self.decay, "[0, 1]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, guides: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        guides = images.new_zeros(self.around.samples, *images.shape) if guides is None else guides
        total, reach = torch.zeros_like(images), self.push * batch.budget.per_pixel(images)
        for guide in guides:
            gradient = gradient_at(self.around.point(images, batch).add_(guide, alpha=reach))
            guide.mul_(-self.decay).add_(normalised(gradient))
            total += gradient
        return total / len(guides), guides


@dataclass(frozen=True)
class FlatGradient:
    """PGN: average each sample's gradient with the one a step downhill, which penalises its norm."""

    around: Neighbourhood

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        total = torch.zeros_like(images)
        for _ in range(self.around.samples):
            point = self.around.point(images, batch)
            gradient = gradient_at(point)
            total += gradient + gradient_at(point.sub(normalised(gradient), alpha=batch.pixel_step))
        return total / (2 * self.around.samples), None
