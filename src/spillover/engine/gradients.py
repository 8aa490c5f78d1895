"""The gradient of an attack's loss: through its transforms, its surrogates and their rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spillover.core.attack import Anchored, Attack, Batch, FeatureLoss
from spillover.core.goal import Goal
from spillover.core.rules import Dials, KeepsNotes, Notebook, Pass, Role, Rule
from spillover.core.streams import Streams
from spillover.core.tensors import image_axes
from spillover.engine.member import Carried, Cues, Member

# Which copy of each transform.
Copy = tuple[int, ...]
_UNTRANSFORMED: Copy = ()
_READS_CLEAN = (Role.READS_CLEAN_VIEW, Role.READS_CLEAN_AND_POOL)
# Each member's values on the pool's images, at its last batch size.
_POOLS: WeakKeyDictionary[Member, tuple[Tensor, int, Carried]] = WeakKeyDictionary()


class _Request(NamedTuple):
    chosen: Sequence["_Passes"]
    dials: Dials
    through: Callable[[Tensor], Tensor] | None


class Gradients:
    """For one batch. `broken` marks images that met a NaN, infinite or all-zero gradient."""

    def __init__(self, attack: Attack, members: Sequence[Member], batch: Batch) -> None:
        self.attack, self.batch, self.members = attack, batch, len(members)
        self.copies = list(product(*(range(transform.copies) for transform in attack.transforms)))
        self.broken = torch.zeros(len(batch.clean), dtype=torch.bool, device=batch.clean.device)
        self._seen: list[Tensor] = []
        self._losses: list[Tensor] = []
        self._passes = [_Passes(member, self) for member in members]
        loss = attack.loss
        self._loss = loss.anchored(self.logits_at(batch.clean)) if isinstance(loss, Anchored) else loss

    @property
    def count(self) -> int:
        return sum(passes.gradients for passes in self._passes)

    @property
    def logits(self) -> Tensor:
        """At the last images, averaged over the copies."""
        return torch.stack(self._seen).mean(0)

    @property
    def losses(self) -> Tensor:
        return torch.stack(self._losses).mean(0)

    @property
    def probes(self) -> list["_Passes"]:
        return [passes for passes in self._passes if Role.GIVES_FEATURES in passes.roles]

    def __call__(
        self,
        images: Tensor,
        *,
        member: int | None = None,
        dials: Dials | None = None,
        transformed: bool = True,
        through: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        request = _Request(self._passes if member is None else [self._passes[member]], dials or {}, through)
        copies = self.copies if transformed else [_UNTRANSFORMED]
        self._seen.clear()
        self._losses.clear()
        gradient = self._of_copy(images, copies[0], request)
        for copy in copies[1:]:
            gradient = gradient + self._of_copy(images, copy, request)
        largest = gradient.abs().amax(image_axes(gradient))
        self.broken |= ~largest.isfinite() | (largest == 0)
        return gradient / len(copies)

    def logits_at(self, images: Tensor) -> Tensor:
        return self.attack.ensemble([passes.glance for passes in self._passes], images)

    def close(self) -> None:
        """Free what the passes hold now: they point back here, so the collector would get to them late."""
        self._passes.clear()

    def view(self, images: Tensor, copy: Copy, batch: Batch) -> Tensor:
        for transform, index in zip(self.attack.transforms, copy, strict=False):
            images = transform(images, index, batch)
        return images

    @torch.enable_grad()
    def _of_copy(self, images: Tensor, copy: Copy, request: _Request) -> Tensor:
        clean_views = self._clean_views(copy, request.chosen)
        images = images.detach().requires_grad_()
        view = self.view(images, copy, self.batch)
        # Recording draws from the streams too, so it must wait until all views have had the same draw.
        for passes in request.chosen:
            passes.read(clean_views)
        if any(passes.rehearses for passes in request.chosen):
            start = view.detach().requires_grad_()
            self._differentiate(start, start, copy, request, is_rehearsal=True)
        return self._differentiate(images, view, copy, request)

    def _clean_views(self, copy: Copy, chosen: Sequence["_Passes"]) -> dict[float, Tensor]:
        """The clean images under the transforms' next draw, at each level of noise that a rule asks for."""
        batch, levels = self.batch, sorted({level for passes in chosen for level in passes.rereads.values()})
        noise = batch.streams.normal(batch.clean) if any(levels) else 0
        return {
            level: self.view(batch.clean + level * noise, copy, replace(batch, streams=batch.streams.fork()))
            for level in levels
        }

    def _differentiate(
        self, images: Tensor, view: Tensor, copy: Copy, request: _Request, is_rehearsal: bool = False
    ) -> Tensor:
        for passes in request.chosen:
            passes.notebook.is_rehearsal, passes.notebook.listeners = is_rehearsal, []
        losses = self._losses_at(view, copy, request)
        losses = -losses if self.attack.targeted else losses
        self._losses.append(losses.detach())
        if not losses.requires_grad:
            return torch.zeros_like(images)
        listeners = [pair for passes in request.chosen for pair in passes.notebook.listeners]
        sources = [images, *(tap for tap, _ in listeners)]
        gradient, *heard = torch.autograd.grad(losses.sum(), sources, materialize_grads=True)
        for (_, tell), each in zip(listeners, heard, strict=True):
            tell(each.detach())
        return gradient

    def _losses_at(self, view: Tensor, copy: Copy, request: _Request) -> Tensor:
        loss, (chosen, dials, through) = self._loss, request
        if isinstance(loss, FeatureLoss):
            return torch.stack([passes.feature_loss(loss, view, copy, dials) for passes in chosen]).mean(0)
        logits = self.attack.ensemble([partial(passes.logits, copy, dials) for passes in chosen], view)
        logits = through(logits) if through else logits
        self._seen.append(logits.detach())
        return loss(logits, self.batch.labels)


class _Passes:
    """One member's passes over one batch. Each copy has its own history. It is also a loss's `Probe`."""

    def __init__(self, member: Member, owner: Gradients) -> None:
        self.member, self.owner, self.gradients = member, owner, 0
        rules = [rule for _, rule in member.rules]
        self.roles = [getattr(rule, "role", None) for rule in rules]
        self.notebook = Notebook()
        self.rehearses = any(isinstance(rule, KeepsNotes) and rule.rehearses for rule in rules)
        self._notebooks = {type(rule): self.notebook for rule in rules if isinstance(rule, KeepsNotes)}
        # The rules whose clean values change from pass to pass, with the noise that each asks for.
        self.rereads: dict[int, float] = {
            index: noise
            for index, rule in enumerate(rules)
            if self.roles[index] is Role.READS_CLEAN_VIEW
            and ((noise := getattr(rule, "noise", 0.0)) or owner.attack.transforms)
        }
        self.clean: Carried = []
        self.pool: Carried = []
        self._carried: dict[Copy, Carried] = defaultdict(list)
        self._fooled: dict[Copy, Tensor] = {}
        self._reference: Any = None
        readers = {index for index, role in enumerate(self.roles) if role in _READS_CLEAN}
        if readers - self.rereads.keys():
            self.clean = self.record(owner.batch.clean, owner.batch.streams)
        elif readers:
            self.clean = [None] * len(rules)
        if Role.READS_CLEAN_AND_POOL in self.roles:
            self.pool = self._recorded_pool()

    def logits(self, copy: Copy, dials: Dials, images: Tensor) -> Tensor:
        self.gradients += 1
        cues = Cues({**dials, **self._notebooks}, self.clean, self.pool, self._fooled.get(copy))
        batch = self.owner.batch
        logits = self.member(images, batch.streams, self._carried[copy], cues)
        if self.clean:
            self._fooled[copy] = Goal(batch.labels, self.owner.attack.targeted).is_met_by(logits.argmax(1))
        return logits

    def read(self, clean_views: Mapping[float, Tensor]) -> None:
        levels = sorted(set(self.rereads.values()))
        recorded = {level: self.record(clean_views[level], self.owner.batch.streams) for level in levels}
        for index, level in self.rereads.items():
            self.clean[index] = recorded[level][index]

    @torch.enable_grad()
    def glance(self, images: Tensor) -> Tensor:
        """Logits from a pass that no rule remembers."""
        return self.member(images.detach().requires_grad_(), self.owner.batch.streams, []).detach()

    @torch.enable_grad()
    def record(self, images: Tensor, streams: Streams) -> Carried:
        """A forward pass alone. Its images still ask for a gradient, so that nothing is compiled again."""
        values: Carried = []
        self.member(images.detach().requires_grad_(), streams, values)
        return [None if value is None else value.detach() for value in values]

    def _recorded_pool(self) -> Carried:
        images, size = self.owner.batch.pool().images, len(self.owner.batch.clean)
        of, at_size, values = _POOLS.get(self.member, (None, 0, []))
        if of is not images or at_size != size:
            values = self._record_pool(images, size)
            _POOLS[self.member] = images, size, values
        return values

    def _record_pool(self, images: Tensor, size: int) -> Carried:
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

    @property
    def tap(self) -> Rule:
        return self.member.rules[self.roles.index(Role.GIVES_FEATURES)][1]

    @torch.enable_grad()
    def feature_gradient(
        self, images: Tensor, score: Callable[[Tensor], Tensor], *, transformed: bool = True
    ) -> Tensor:
        batch, (site, rule) = self.owner.batch, self.member.rules[self.roles.index(Role.GIVES_FEATURES)]
        offset = rule.state(site, None, Pass(batch.streams, self.member.dtype))
        view = self.owner.view(images, self.owner.copies[0] if transformed else _UNTRANSFORMED, batch)
        scores = score(self._probed(view.detach().requires_grad_(), {type(rule): offset}))
        return torch.autograd.grad(scores.sum(), offset, materialize_grads=True)[0].to(images.dtype)

    @torch.enable_grad()
    def image_gradient(self, images: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
        images = images.detach().requires_grad_()
        return torch.autograd.grad(score(self._probed(images, {})).sum(), images, materialize_grads=True)[0]

    def _probed(self, images: Tensor, dials: Dials) -> Tensor:
        self.gradients += 1
        blank = dict.fromkeys(self._notebooks, Notebook(is_rehearsal=True))
        return self.member(images, self.owner.batch.streams, [], Cues({**dials, **blank}))

    def _features_in(self, values: Carried) -> Tensor:
        features = values[self.roles.index(Role.GIVES_FEATURES)]
        assert features is not None
        return features.to(self.owner.batch.clean.dtype)
