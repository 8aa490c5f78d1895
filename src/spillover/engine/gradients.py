"""The gradient of an attack's loss: through its transforms, its surrogates and their rules."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from spillover.core.attack import Attack, Batch, FeatureLoss
from spillover.core.goal import Goal
from spillover.core.rules import Dials, Pass, Role
from spillover.core.streams import Streams
from spillover.core.tensors import image_axes
from spillover.engine.member import Carried, Cues, Member

# Which copy of each transform.
Copy = tuple[int, ...]


class Gradients:
    """For one batch. `broken` marks images that met a NaN, infinite or all-zero gradient."""

    def __init__(self, attack: Attack, members: Sequence[Member], batch: Batch) -> None:
        self.attack, self.batch, self.members = attack, batch, len(members)
        self.copies = list(product(*(range(transform.copies) for transform in attack.transforms)))
        self.broken = torch.zeros(len(batch.clean), dtype=torch.bool, device=batch.clean.device)
        self._seen: list[Tensor] = []
        self._passes = [_Passes(member, self) for member in members]

    @property
    def count(self) -> int:
        return sum(passes.gradients for passes in self._passes)

    @property
    def logits(self) -> Tensor:
        """At the last images, averaged over the copies."""
        return torch.stack(self._seen).mean(0)

    def __call__(self, images: Tensor, *, member: int | None = None, dials: Dials | None = None) -> Tensor:
        chosen = self._passes if member is None else [self._passes[member]]
        self._seen.clear()
        gradient = self._of_copy(images, self.copies[0], chosen, dials or {})
        for copy in self.copies[1:]:
            gradient = gradient + self._of_copy(images, copy, chosen, dials or {})
        largest = gradient.abs().amax(image_axes(gradient))
        self.broken |= ~largest.isfinite() | (largest == 0)
        return gradient / len(self.copies)

    def close(self) -> None:
        """Free what the passes hold now: they point back here, so the collector would get to them late."""
        self._passes.clear()

    def view(self, images: Tensor, copy: Copy, batch: Batch) -> Tensor:
        for transform, index in zip(self.attack.transforms, copy, strict=True):
            images = transform(images, index, batch)
        return images

    @torch.enable_grad()
    def _of_copy(self, images: Tensor, copy: Copy, chosen: Sequence["_Passes"], dials: Dials) -> Tensor:
        attack, batch = self.attack, self.batch
        readers = [passes for passes in chosen if copy and Role.READS_CLEAN_VIEW in passes.roles]
        if readers:
            clean_view = self.view(batch.clean, copy, replace(batch, streams=batch.streams.fork()))
        images = images.detach().requires_grad_()
        view = self.view(images, copy, batch)
        # Recording draws from the streams too, so it must wait until both views have had the same draw.
        for passes in readers:
            passes.clean = passes.record(clean_view, batch.streams)
        if isinstance(attack.loss, FeatureLoss):
            losses = [passes.feature_loss(attack.loss, view, copy, dials) for passes in chosen]
            loss = torch.stack(losses).mean(0).sum()
        else:
            logits = attack.ensemble([partial(passes.logits, copy, dials) for passes in chosen], view)
            self._seen.append(logits.detach())
            loss = attack.loss(logits, batch.labels).sum()
        if not loss.requires_grad:
            return torch.zeros_like(images)
        return torch.autograd.grad(-loss if attack.targeted else loss, images, materialize_grads=True)[0]


class _Passes:
    """One member's passes over one batch. Each copy has its own history. It is also a loss's `Probe`."""

    def __init__(self, member: Member, owner: Gradients) -> None:
        self.member, self.owner, self.gradients = member, owner, 0
        self.roles = [getattr(rule, "role", None) for _, rule in member.rules]
        self.clean: Carried = []
        self.pool: Carried = []
        self._carried: dict[Copy, Carried] = defaultdict(list)
        self._fooled: dict[Copy, Tensor] = {}
        self._reference: Any = None
        if {Role.READS_CLEAN_VIEW, Role.READS_CLEAN_AND_POOL} & set(self.roles):
            self.clean = self.record(owner.batch.clean, owner.batch.streams)
        if Role.READS_CLEAN_AND_POOL in self.roles:
            self.pool = self._record_pool()

    def logits(self, copy: Copy, dials: Dials, images: Tensor) -> Tensor:
        self.gradients += 1
        batch, cues = self.owner.batch, Cues(dials, self.clean, self.pool, self._fooled.get(copy))
        logits = self.member(images, batch.streams, self._carried[copy], cues)
        if self.clean:
            self._fooled[copy] = Goal(batch.labels, self.owner.attack.targeted).is_met_by(logits.argmax(1))
        return logits

    @torch.enable_grad()
    def record(self, images: Tensor, streams: Streams) -> Carried:
        """A forward pass alone. Its images still ask for a gradient, so that nothing is compiled again."""
        values: Carried = []
        self.member(images.detach().requires_grad_(), streams, values)
        return [None if value is None else value.detach() for value in values]

    def _record_pool(self) -> Carried:
        images, size = self.owner.batch.pool().images, len(self.owner.batch.clean)
        # In batches of the usual size, filled up by wrapping around.
        batches = (
            images[(torch.arange(size) + start) % len(images)] for start in range(0, len(images), size)
        )
        recorded = [self.record(each, Streams.for_images(each, 0, each.device)) for each in batches]
        return [
            None if values[0] is None else torch.cat(values)[: len(images)]
            for values in zip(*recorded, strict=True)
        ]

    def feature_loss(self, loss: FeatureLoss, images: Tensor, copy: Copy, dials: Dials) -> Tensor:
        if self._reference is None:
            self._reference = loss.reference(self, self.owner.batch)
        self.logits(copy, dials, images)
        features = self._features_in(self._carried[copy])
        # Letting go of the features lets go of this pass's graph.
        self._carried[copy][self.roles.index(Role.GIVES_FEATURES)] = None
        return loss(features, self._reference)

    def features(self, images: Tensor) -> Tensor:
        return self._features_in(self.record(images, self.owner.batch.streams))

    def feature_gradient(self, images: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
        self.gradients += 1
        batch, (site, rule) = self.owner.batch, self.member.rules[self.roles.index(Role.GIVES_FEATURES)]
        offset = rule.state(site, None, Pass(batch.streams, self.member.dtype))
        view = self.owner.view(images, self.owner.copies[0], batch).detach().requires_grad_()
        logits = self.member(view, batch.streams, [], Cues({type(rule): offset}))
        return torch.autograd.grad(score(logits).sum(), offset, materialize_grads=True)[0].to(images.dtype)

    def _features_in(self, values: Carried) -> Tensor:
        features = values[self.roles.index(Role.GIVES_FEATURES)]
        assert features is not None
        return features.to(self.owner.batch.clean.dtype)
