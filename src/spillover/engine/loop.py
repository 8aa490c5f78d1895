"""The one attack loop. Every method is a set of parts handed to it."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spillover.core.attack import Attack, Batch
from spillover.core.streams import Streams
from spillover.core.tensors import image_axes

# Logits of some images, given their streams and what the surrogate's rules carried from their last pass.
Member = Callable[[Tensor, Streams, list[Tensor | None]], Tensor]


class Outcome(NamedTuple):
    """`broken` marks images that met a NaN, infinite or all-zero gradient."""

    adversarial: Tensor
    broken: Tensor
    gradients_per_image: int


class _Gradients:
    """The gradient of the attack's loss for one batch, averaged over the transforms' copies."""

    def __init__(self, attack: Attack, members: Sequence[Member], batch: Batch) -> None:
        self.attack, self.members, self.batch = attack, members, batch
        self.copies = list(product(*(range(transform.copies) for transform in attack.transforms)))
        self.carried: dict[tuple[int, ...], list[list[Tensor | None]]] = {
            copy: [[] for _ in members] for copy in self.copies
        }
        self.broken = torch.zeros(len(batch.clean), dtype=torch.bool, device=batch.clean.device)
        self.count = 0

    def __call__(self, images: Tensor) -> Tensor:
        gradient = self._of_copy(images, self.copies[0])
        for copy in self.copies[1:]:
            gradient = gradient + self._of_copy(images, copy)
        largest = gradient.abs().amax(image_axes(gradient))
        self.broken |= ~largest.isfinite() | (largest == 0)
        return gradient / len(self.copies)

    @torch.enable_grad()
    def _of_copy(self, images: Tensor, copy: tuple[int, ...]) -> Tensor:
        view = images = images.detach().requires_grad_()
        for transform, index in zip(self.attack.transforms, copy, strict=True):
            view = transform(view, index, self.batch)
        members = [self._counted(*pair) for pair in zip(self.members, self.carried[copy], strict=True)]
        loss = self.attack.loss(self.attack.ensemble(members, view), self.batch.labels).sum()
        if not loss.requires_grad:
            return torch.zeros_like(images)
        return torch.autograd.grad(-loss if self.attack.targeted else loss, images, materialize_grads=True)[0]

    def _counted(self, member: Member, carried: list[Tensor | None]) -> Callable[[Tensor], Tensor]:
        def logits(images: Tensor) -> Tensor:
            self.count += 1
            return member(images, self.batch.streams, carried)

        return logits


def attack_batch(
    attack: Attack, members: Sequence[Member], clean: Tensor, labels: Tensor, streams: Streams
) -> Outcome:
    """Nothing in here waits for the device: faults are collected and looked at afterwards."""
    budget = attack.budget
    batch = Batch(clean, labels, streams, budget, attack.resolved_step_size)
    gradients = _Gradients(attack, members, batch)
    images = budget.project(clean + budget.sample(clean, streams), clean) if attack.random_start else clean
    estimator_state = None
    update_states: list[Any] = [None] * len(attack.updates)
    for _ in range(attack.steps):
        direction, estimator_state = attack.estimator(gradients, images, estimator_state, batch)
        for index, update in enumerate(attack.updates):
            direction, update_states[index] = update(direction, update_states[index], batch)
        images = budget.project(images.add(direction, alpha=batch.step_size), clean)
    return Outcome(images, gradients.broken | images.isnan().flatten(1).any(1), gradients.count)


def passes_per_member(attack: Attack, like: Tensor) -> int:
    """Count an attack's gradients by running it on a thumbnail, against a stand-in that costs nothing."""
    clean = torch.full((1, like.shape[1], 16, 16), 0.5)
    streams = Streams.for_images(clean, 0, clean.device)

    def stand_in(images: Tensor, streams: Streams, carried: list[Tensor | None]) -> Tensor:
        return images.flatten(1)

    return attack_batch(
        attack, [stand_in], clean, torch.zeros(1, dtype=torch.long), streams
    ).gradients_per_image
