"""The one attack loop. Every method is a set of parts handed to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from spillover.core.attack import MAX_GRADIENTS, Attack, Batch, Guided, Pool
from spillover.core.errors import require
from spillover.core.rules import Rule
from spillover.core.sites import Site
from spillover.core.streams import Streams
from spillover.engine.gradients import Gradients
from spillover.engine.member import NO_CUES, Carried, Cues, Member
from spillover.parts.losses import CrossEntropy

# Sees each step's images and logits, and says which go on. It is for attacks whose rules carry nothing.
Watch = Callable[[Tensor, Tensor], Tensor]


class Steering(NamedTuple):
    """For attackers that run the loop many times: where it starts, and who watches it."""

    start: Tensor | None = None
    watch: Watch | None = None


_UNSTEERED = Steering()


class Snapshot(NamedTuple):
    """The unrounded images after `step` steps, and the gradients spent until then."""

    step: int
    adversarial: Tensor
    gradients_per_image: int


class Outcome(NamedTuple):
    """`broken` marks images that met a NaN, infinite or all-zero gradient. `kept` is in order of step."""

    adversarial: Tensor
    broken: Tensor
    gradients_per_image: int
    kept: tuple[Snapshot, ...] = ()


def attack_batch(
    attack: Attack,
    members: Sequence[Member],
    clean: Tensor,
    labels: Tensor,
    streams: Streams,
    pool: Callable[[], Pool],
    steering: Steering = _UNSTEERED,
    keep_at: Sequence[int] = (),
) -> Outcome:
    """Unless it is watched, no step waits for the device: faults are collected and looked at afterwards.

    `keep_at` names steps, counted from 1, after which the images are kept too.
    """
    require(
        all(step in range(1, attack.steps + 1) for step in keep_at),
        f"This attack has steps 1 to {attack.steps}, so it cannot be scored at {list(keep_at)}.",
    )
    (start, watch), budget, size = steering, attack.budget, attack.resolved_step_size
    if start is None:
        start = budget.project(clean + budget.sample(clean, streams), clean) if attack.random_start else clean
    guide = None
    if isinstance(attack.loss, Guided):
        guide = attack_batch(attack.loss.guide(attack), members, clean, labels, streams, pool)
    batch = Batch(
        clean=clean,
        current=start,
        labels=labels,
        streams=streams,
        budget=budget,
        step_size=size,
        pool=pool,
        steps=attack.steps,
        targeted=attack.targeted,
        guide=guide.adversarial if guide else None,
    )
    with closing(Gradients(attack, members, batch)) as gradients:
        kept, spent = [], 0
        if guide:
            gradients.broken, spent = guide.broken, guide.gradients_per_image
        for step, images in enumerate(_steps(attack, gradients, batch, watch), 1):
            if step in keep_at:
                kept.append(Snapshot(step, images, spent + gradients.count))
        broken = gradients.broken | images.isnan().flatten(1).any(1)
        return Outcome(images, broken, spent + gradients.count, tuple(kept))


def _steps(attack: Attack, gradients: Gradients, batch: Batch, watch: Watch | None) -> Iterator[Tensor]:
    images, estimator_state = batch.current, None
    states: list[Any] = [None] * len(attack.updates)
    for step in range(attack.steps):
        gradients.batch = batch = replace(
            batch,
            current=images,
            is_last_step=step + 1 == attack.steps,
            progress=step / attack.steps,
            update_states=tuple(zip(attack.updates, states, strict=True)),
        )
        direction, estimator_state = attack.estimator(gradients, images, estimator_state, batch)
        if watch and not (kept := watch(images, gradients.logits)).all():
            images, direction, states, clean, labels, gradients.broken = tree_map_only(
                Tensor,
                itemgetter(kept),
                (images, direction, states, batch.clean, batch.labels, gradients.broken),
            )
            streams = batch.streams.of_rows(kept.nonzero()[:, 0].tolist())
            batch = replace(batch, clean=clean, current=images, labels=labels, streams=streams)
            if not len(images):
                yield images
                return
        for index, update in enumerate(attack.updates):
            direction, states[index] = update(direction, states[index], batch)
        images = batch.budget.project(images.add(direction, alpha=batch.step_size), batch.clean)
        yield images


class _Costless:
    rules: Sequence[tuple[Site, Rule]] = ()
    dtype = torch.float32

    def __call__(self, images: Tensor, streams: Streams, carried: Carried, cues: Cues = NO_CUES) -> Tensor:
        return images.flatten(1)


def passes_per_member(attack: Attack, members: int, channels: int) -> float:
    """About how long a job is: two steps on a thumbnail, against members that cost nothing."""
    clean, labels = torch.full((1, channels, 16, 16), 0.5), torch.zeros(1, dtype=torch.long)
    streams = Streams.for_images(clean, 0, clean.device)
    short = replace(attack, steps=min(attack.steps, 2), loss=CrossEntropy(), transforms=())
    outcome = attack_batch(
        short, [_Costless()] * members, clean, labels, streams, lambda: Pool(clean, labels)
    )
    passes = outcome.gradients_per_image * attack.copies * attack.steps / short.steps / members
    require(
        passes <= MAX_GRADIENTS,
        f"This attack takes about {passes:,.0f} gradients per image; the limit is {MAX_GRADIENTS:,}.",
    )
    return passes
