"""What a query attack tries next: a step along a surrogate's gradient, or a change to one window."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spillover import parts
from spillover.core.attack import Batch
from spillover.core.budget import Budget, LInf
from spillover.core.goal import Goal
from spillover.core.streams import Streams
from spillover.core.tensors import beside, image_mean
from spillover.engine.crafter import Crafter
from spillover.engine.loop import Steering, attack_batch
from spillover.parts.white_box import AlongOutputs

_MOMENTUM = 0.8
_CANDIDATES, _CURIOSITY = 8, 2.0
# A window's share of the image at the last query.
_LAST_AREA = 0.008
# The blur of the belief, as a share of the side; and the noise of a query, as a share of its signal.
_BLUR, _NOISE, _MEMORY = 0.022, 1.0, 0.99


class PerImage:
    """State with one row for each image that still stands."""

    def keep(self, kept: Tensor) -> Self:
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Goal):
                setattr(self, name, value[kept])
            elif isinstance(value, Streams):
                setattr(self, name, value.of_rows(kept.nonzero()[:, 0].tolist()))
            elif isinstance(value, PerImage):
                value.keep(kept)
        return self


class SurrogateSteps(PerImage):
    """The surrogates take turns, each through `auto`'s edits and a fresh view, and share one momentum."""

    def __init__(self, priors: Sequence[Crafter], clean: Tensor, seed: int) -> None:
        self.priors, self.turn, self.clean, self.velocity = priors, 0, clean, torch.zeros_like(clean)
        self.streams = Streams.for_images(clean, seed + 1, priors[0].device)

    def __call__(self, images: Tensor, goal: Goal, pull: Tensor | None, share: float) -> Tensor:
        """A step of this `share` of the budget. `pull` weights the victim's classes, if it gives scores."""
        prior, self.turn = self.priors[self.turn % len(self.priors)], self.turn + 1
        found: list[Tensor] = []

        def note(direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
            found.append(direction.nan_to_num(0).to(images))
            return direction, None

        attack, labels = (
            replace(prior.attack, steps=1, updates=(parts.FavourBrightness(), parts.Normalize(), note)),
            goal.classes,
        )
        if pull is not None:
            attack = replace(attack, loss=AlongOutputs(), targeted=False)
            labels = torch.nn.functional.pad(pull, (0, prior.classes - pull.shape[1]))

        def gradient(rows: slice) -> None:
            clean, start = (each[rows].to(prior.device, prior.dtype) for each in (self.clean, images))
            streams, pool = self.streams.of_rows(range(len(images))[rows]), prior.surrogates[0].network.pool
            attack_batch(
                attack, prior.surrogates, clean, labels[rows].to(prior.device), streams, pool, Steering(start)
            )

        list(prior.batching.over(len(images), gradient))
        self.velocity = _MOMENTUM * self.velocity + torch.cat(found)
        size = max(share * attack.budget.eps, 1 / 255)
        return attack.budget.project(images + size * attack.budget.steepest(self.velocity), self.clean)


class Windows(PerImage):
    """Square's random search (Andriushchenko et al., ECCV 2020), guided by what every query has shown.

    `slope` is a smooth linear model of the victim's score, and `surprise` says where it has erred most. Of
    a few random windows, the one with the most to gain or to learn is tried.
    """

    def __init__(self, budget: Budget, clean: Tensor, seed: int, first_area: float) -> None:
        self.first_area = first_area
        self.budget, self.clean, self.streams = (
            budget,
            clean,
            Streams.for_images(clean, seed + 2, clean.device),
        )
        self.slope = torch.zeros_like(clean)
        self.surprise, self.visits = torch.zeros_like(clean[:, :1]), torch.zeros_like(clean[:, :1])

    def stripes(self) -> Tensor:
        signs = self.streams.uniform(self.clean[:, :, :1]).sign()
        return self.budget.project(self.clean + self.budget.per_pixel(self.clean) * signs, self.clean)

    def draw(self, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each candidate's rows, its columns, and whether each channel goes up."""
        _, channels, height, width = self.clean.shape
        side = math.sqrt(
            self.first_area * (_LAST_AREA / self.first_area) ** math.sqrt(progress) * height * width
        )
        draws = self.streams.fractions(_CANDIDATES, 4 + channels)

        def span(length: int, sizes: np.ndarray, places: np.ndarray) -> Tensor:
            sizes = (side * 2 ** (2 * sizes - 1)).round().clip(1, length)
            offsets = np.arange(length) - np.floor(places * (length - sizes + 1))
            return beside(self.clean, 1.0 * ((offsets >= 0) & (offsets < sizes)))

        rows, columns = (
            span(height, draws[..., :1], draws[..., 1:2]),
            span(width, draws[..., 2:3], draws[..., 3:4]),
        )
        return rows, columns, torch.from_numpy(draws[..., 4:] > 0.5)

    def __call__(self, images: Tensor, progress: float) -> Tensor:
        rows, columns, rises = self.draw(progress)
        if isinstance(self.budget, LInf):
            up, down = (self.budget.project(images + sign, self.clean) - images for sign in (1, -1))
        else:
            pixels = image_mean(rows.sum(2) * columns.sum(2))[..., None, None] * images.shape[1]
            size = (0.6 - 0.4 * progress) * self.budget.eps / pixels.sqrt()
            up, down = ((images + sign * size).clamp(0, 1) - images for sign in (1, -1))

        def totals(if_up: Tensor, if_down: Tensor) -> Tensor:
            above, below = (
                ((rows[:, None] @ each) * columns[:, None]).sum(3).mT for each in (if_up, if_down)
            )
            return torch.where(rises, above, below).sum(2)

        doubt = (self.surprise + 0.3 * image_mean(self.surprise) + 1e-20) / (
            self.visits + 0.3 * image_mean(self.visits) + 1e-20
        )
        spread = totals(up**2 * doubt, down**2 * doubt).sqrt()
        worth = torch.where(
            spread > 0, totals(up * self.slope, down * self.slope) + _CURIOSITY * spread, -torch.inf
        )
        chosen = torch.arange(len(images)), worth.argmax(1)
        window = (rows[chosen][:, :, None] * columns[chosen][:, None])[:, None]
        return self.budget.project(
            images + window * torch.where(rises[chosen][..., None, None], up, down), self.clean
        )

    def uphill(self, images: Tensor) -> Tensor:
        """Follow the linear model, wherever it is sure enough."""
        share = beside(images, self.streams.fractions(1, 1, 1))
        if isinstance(self.budget, LInf):
            step = torch.where(
                self.slope.abs() > 1.5 * share * image_mean(self.slope.abs()), self.slope.sign(), 0
            )
        else:
            step = share * self.budget.eps * self.budget.steepest(self.slope)
        return self.budget.project(images + step, self.clean)

    def learn(self, change: Tensor, gain: Tensor, is_window: bool) -> None:
        """Correct the model along a blur of the change, as a Gaussian process would."""
        blurred = _blur(change.shape[2]) @ change @ _blur(change.shape[3])
        blurred = blurred + blurred.mean(1, keepdim=True)
        error = gain.view(-1, 1, 1, 1) - (self.slope * change).sum((1, 2, 3), keepdim=True)
        self.slope += (
            blurred * error / ((1 + _NOISE) * (blurred * change).sum((1, 2, 3), keepdim=True) + 1e-20)
        )
        if is_window:
            energy = change.square().sum(1, keepdim=True)
            total = energy.sum((2, 3), keepdim=True) + 1e-12
            self.visits = _MEMORY * self.visits + energy / total
            self.surprise = _MEMORY * self.surprise + energy / total * error**2 / total


@lru_cache(8)
def _blur(side: int) -> Tensor:
    distances = (torch.arange(side)[:, None] - torch.arange(side)) / (_BLUR * side)
    near, far = ((-((distances / reach) ** 2) / 2).exp() for reach in (1, 3))
    return torch.nn.functional.threshold(near + 0.1 * far, 1e-6, 0)
