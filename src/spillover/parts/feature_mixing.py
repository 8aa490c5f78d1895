"""Mix clean features into the adversarial ones. While those are being recorded, the rules change nothing."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, KeepsNotes, Pass, Role
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.streams import centred, chance
from spillover.core.tensors import beside, image_mean, image_norm
from spillover.parts.depth import middle_layer, named_or_middle_layer, trunk_before

_BEFORE_LAST_STAGE = 0.82

_SHORTEST_CHANGE = 1e-7


def _zeros(this: Pass, shape: tuple[int, ...]) -> Tensor:
    """In the memory layout of recorded features, so that one compilation serves both."""
    layout = torch.channels_last if len(shape) == 3 else torch.contiguous_format
    size = len(this.streams), *shape
    return torch.empty(size, dtype=this.dtype, device=this.streams.device, memory_format=layout).zero_()


@dataclass(frozen=True, kw_only=True)
class DiversifyFeatures:
    """DHF: blend in up to `weight` of the clean features, then set the share `rate` to the image's mean.

    It acts on the layers of the last five sixths of the branches, or from the branch `start`. With `gate`,
    as in TransferAttack, it acts only on images that fooled the surrogate on the pass before.
    """

    weight: float = 0.2
    rate: float = 0.1
    start: int | None = None
    gate: bool = True
    role: ClassVar[Role] = Role.READS_CLEAN_VIEW

    def __post_init__(self) -> None:
        require_in("DHF's weight", self.weight, "(0, 1]")
        require_in("DHF's rate", self.rate, "[0, 1)")

    def check(self, attack: Attack) -> None:
        require(attack.steps > 1 or not self.gate, "DHF's gate is shut on the first step. Pass gate=false.")

    def bind(self, sites: SiteMap) -> Binding:
        branches = sites.of(Kind.BRANCH)
        if not branches and self.start is None:
            layers = sites.select("DHF", Kind.CONV)
            return Binding([(site, self) for site in layers[len(layers) // 6 :]])
        start = (len(branches) + 2) // 6 if self.start is None else self.start
        sites.select("DHF", Kind.BRANCH, at=[start])
        layers = [
            site
            for site in sites.of(Kind.CONV, Kind.LINEAR)
            if site.owner is not None and site.owner >= start
        ]
        return Binding([(site, self) for site in layers], {"start": start})

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> tuple[Tensor, ...]:
        is_open = _zeros(this, (1,) * len(site.shape))
        if this.clean is not None and (this.fooled is not None or not self.gate):
            is_open += this.fooled.view_as(is_open) if self.gate and this.fooled is not None else 1
        # Drawn with the channels last, as the features lie in memory.
        shape = (*site.shape[1:], site.shape[0]) if site.channels_first else site.shape
        bits = [this.streams.bits(shape).movedim(-1, 1 if site.channels_first else -1) for _ in range(2)]
        return _zeros(this, site.shape) if this.clean is None else this.clean, is_open, *bits

    def forward(self, value: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        clean, is_open, weight_bits, mean_bits = state
        mixed = value.lerp(clean, centred(weight_bits, value.dtype).abs_().mul_(self.weight * is_open))
        return mixed.lerp(
            image_mean(mixed), chance(mean_bits, self.rate, value.dtype).mul_(is_open)
        ), value.detach()


@dataclass(frozen=True, kw_only=True)
class MixCleanFeatures:
    """CFM: now and then, blend each channel with up to `weight` of the same channel of a clean image.

    That image is the attacked one or one from the pool. Every linear layer takes part, and every
    convolution whose map is at most a quarter of the image's side.
    """

    probability: float = 0.1
    weight: float = 0.75
    role: ClassVar[Role] = Role.READS_CLEAN_AND_POOL

    def __post_init__(self) -> None:
        require_in("CFM's probability", self.probability, "(0, 1]")
        require_in("CFM's weight", self.weight, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        layers = sites.select("CFM", Kind.CONV, Kind.LINEAR)
        small = (
            site for site in layers if site.kind is Kind.LINEAR or site.shape[-1] <= sites.input_side / 4
        )
        return Binding([(site, self) for site in small])

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> tuple[Tensor, Tensor]:
        return self.draw(site, this)[:2]

    def draw(self, site: Site, this: Pass) -> tuple[Tensor, Tensor, np.ndarray]:
        """The features to blend in, their shares, and the rows in which the layer fires."""
        if this.clean is None or this.pool is None:
            return _zeros(this, site.shape), _zeros(this, site.per_channel), np.arange(0)
        draws, partners = this.streams.fractions(2), this.clean
        fires, picks = draws[:, 0] < self.probability, (draws[:, 1] * (len(this.pool) + 1)).astype(int)
        if len(rows := (fires & (picks < len(this.pool))).nonzero()[0]):
            partners = partners.clone()
            partners[beside(partners, rows)] = this.pool[beside(partners, picks[rows])]
        shares = self.weight * this.streams.fractions(*site.per_channel).T * fires
        return partners, beside(partners, shares.T).contiguous(), fires.nonzero()[0]

    def forward(self, value: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return value.lerp(*state), value.detach()


@dataclass(frozen=True, kw_only=True)
class TuneFeatures(KeepsNotes):
    """FTM: CFM, after adding a learned change whose length is `strength` times that of the features.

    Where a layer fires, its change takes a step against the attack.
    """

    mixing: MixCleanFeatures = MixCleanFeatures()
    strength: float = 0.01
    role: ClassVar[Role] = Role.READS_CLEAN_AND_POOL

    def __post_init__(self) -> None:
        require_in("FTM's strength", self.strength, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        return Binding([(site, self) for site, _ in self.mixing.bind(sites).rules])

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> tuple[Tensor, ...]:
        partners, shares, rows = self.mixing.draw(site, this)
        pages: dict[object, Any] = this.dial.pages if this.dial else {}
        # The change is kept as a push and a gain, so that only the rows that fire need rescaling.
        if (self, site) not in pages:
            exact = torch.promote_types(this.dtype, torch.float32)
            gains = torch.full_like(shares.flatten(1)[:, 0], self.strength / _SHORTEST_CHANGE, dtype=exact)
            pages[self, site] = _zeros(this, site.shape), gains.view(-1, *[1] * len(site.shape))
        push, gains = pages[self, site]
        tap = push.detach().requires_grad_()
        if len(rows):
            this.dial.listeners.append((tap, partial(self._learn, push, gains, beside(push, rows))))
        return tap, partners, shares

    def _learn(self, push: Tensor, gains: Tensor, rows: Tensor, gradient: Tensor) -> None:
        change = push[rows] / gains[rows] - gradient[rows] * gains[rows]
        gains[rows] = self.strength / (image_norm(change) + _SHORTEST_CHANGE)
        push[rows] = (change * gains[rows]).to(push.dtype)

    def forward(self, value: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        push, partners, shares = state
        return value.addcmul(push, image_norm(value.detach())).lerp(partners, shares), value.detach()


@dataclass(frozen=True, kw_only=True)
class DecayFeatures:
    """ILPD: keep the share `keep` of one layer's features, and take the rest from a noisy clean image."""

    layer: str | None = None
    keep: float = 0.1
    noise: float = 0.05
    role: ClassVar[Role] = Role.READS_CLEAN_VIEW

    def __post_init__(self) -> None:
        require_in("ILPD's share", self.keep, "(0, 1)")
        require_in("ILPD's noise", self.noise, "[0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        site = named_or_middle_layer(sites, self.layer)
        return Binding([(site, self)], {"layer": site.module})

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> tuple[Tensor, Tensor]:
        share = _zeros(this, (1,) * len(site.shape))
        return (
            (_zeros(this, site.shape), share) if this.clean is None else (this.clean, share + 1 - self.keep)
        )

    def forward(self, value: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return value.lerp(*state), value.detach()


@dataclass(frozen=True)
class DecayTwice:
    """ILPD's rule without its noise, at the middle layer and again before the last stage."""

    keep: float

    def bind(self, sites: SiteMap) -> Binding:
        rule = DecayFeatures(keep=self.keep, noise=0)
        layers = dict.fromkeys([middle_layer(sites), trunk_before(sites, _BEFORE_LAST_STAGE)])
        return Binding([(site, rule) for site in layers], {"layers": [site.module for site in layers]})
