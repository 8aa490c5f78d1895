"""Losses on one layer's features. `layer` is a module's name; by default one near the middle is chosen."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, MAX_STEPS, Attack, Batch, Probe
from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, Pass, Role
from spillover.core.sites import Site, SiteMap
from spillover.core.streams import chance
from spillover.core.tensors import divide, image_norm, normalised, unit_length
from spillover.parts.depth import named_or_middle_layer
from spillover.parts.lengths import published_length
from spillover.parts.losses import CrossEntropy, Logit, odds_against
from spillover.parts.updates import Momentum, Normalize, Steepest

_TINY = 1e-12


@dataclass(frozen=True)
class Tap:
    """Hands out a site's value, channels second. Adding a zero gives the gradient there a place to land."""

    channel_axis: int
    role: ClassVar[Role] = Role.GIVES_FEATURES

    @classmethod
    def at(cls, sites: SiteMap, layer: str | None) -> Binding:
        site = named_or_middle_layer(sites, layer)
        return Binding([(site, cls(1 if site.channels_first else -1))], {"layer": site.module})

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        if this.dial is not None:
            return this.dial
        zeros = torch.zeros(len(this.streams), *site.shape, dtype=this.dtype, device=this.streams.device)
        return zeros.movedim(self.channel_axis, 1).requires_grad_()

    def forward(self, value: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        features = value.movedim(self.channel_axis, 1) + zeros
        return features.movedim(1, self.channel_axis), features


def _weighted(features: Tensor, weights: Tensor) -> Tensor:
    return (weights * features).flatten(1).sum(1)


def _unit(weights: Tensor) -> Tensor:
    weights = normalised(weights)
    return divide(weights, image_norm(weights))


@dataclass(frozen=True)
class DisruptFeatures:
    """FDA: raise the features that were below their position's mean, and lower the rest. It uses no label."""

    layer: str | None = None

    def check(self, attack: Attack) -> None:
        require(not attack.targeted, "FDA never looks at a label, so it cannot aim at a target.")

    def bind(self, sites: SiteMap) -> Binding:
        return Tap.at(sites, self.layer)

    def reference(self, probe: Probe, batch: Batch) -> Tensor:
        clean = probe.features(batch.clean)
        return clean >= clean.mean(1, keepdim=True)

    def __call__(self, features: Tensor, is_high: Tensor) -> Tensor:
        low, high = (image_norm(features * mask).flatten() + _TINY for mask in (~is_high, is_high))
        return low.log() - high.log()


@dataclass(frozen=True, kw_only=True)
class FeatureImportance:
    """FIA: lower the features that the label's logit rests on, when the share `drop` of values is blanked."""

    layer: str | None = None
    samples: int = 30
    drop: float = 0.3

    def __post_init__(self) -> None:
        require_in("FIA's samples", self.samples, f"[1, {MAX_COPIES}]")
        require_in("FIA's drop", self.drop, "[0, 1)")

    def bind(self, sites: SiteMap) -> Binding:
        return Tap.at(sites, self.layer)

    def reference(self, probe: Probe, batch: Batch) -> Tensor:
        def sample() -> Tensor:
            kept = chance(batch.streams.bits(batch.clean.shape[1:]), 1 - self.drop, batch.clean.dtype)
            return probe.feature_gradient(batch.clean * kept, lambda logits: -Logit()(logits, batch.labels))

        return _unit(sum((sample() for _ in range(self.samples - 1)), sample()))

    def __call__(self, features: Tensor, weights: Tensor) -> Tensor:
        return -_weighted(features, weights)


@dataclass(frozen=True, kw_only=True)
class FittedImportance:
    """BFA: FIA, with weights from images that each lie `length` along the gradient at the one before."""

    layer: str | None = None
    samples: int = 30
    length: float = 28.0

    def __post_init__(self) -> None:
        require_in("BFA's samples", self.samples, f"[1, {MAX_COPIES}]")
        require_in("BFA's length", self.length, "(0, 1000]")

    def bind(self, sites: SiteMap) -> Binding:
        return Tap.at(sites, self.layer)

    def reference(self, probe: Probe, batch: Batch) -> Tensor:
        point, length, total = batch.clean, published_length(self.length, batch.clean), None
        for _ in range(self.samples):
            gradient = probe.image_gradient(point, lambda logits: CrossEntropy()(logits, batch.labels))
            point = batch.clean.add(unit_length(gradient), alpha=length)
            weights = probe.feature_gradient(point, lambda logits: -Logit()(logits, batch.labels))
            total = weights if total is None else total + weights
        assert total is not None
        return _unit(total)

    def __call__(self, features: Tensor, weights: Tensor) -> Tensor:
        return -_weighted(features, weights)


@dataclass(frozen=True, kw_only=True)
class ExtendGuide:
    """ILA: move the features as far as possible the way that `steps` steps of MI moved them."""

    layer: str | None = None
    steps: int = 10
    momentum: float = 1.0

    def __post_init__(self) -> None:
        require_in("The steps of ILA's guide", self.steps, f"[1, {MAX_STEPS}]")
        require_in("The momentum of ILA's guide", self.momentum, "[0, 2]")

    def bind(self, sites: SiteMap) -> Binding:
        return Tap.at(sites, self.layer)

    def guide(self, attack: Attack) -> Attack:
        updates = Normalize(), Momentum(self.momentum), Steepest()
        return replace(attack, loss=CrossEntropy(), updates=updates, steps=self.steps, step_size=None)

    def reference(self, probe: Probe, batch: Batch) -> Tensor:
        assert batch.guide is not None
        moved = probe.features(batch.guide) - probe.features(batch.clean)
        # A targeted attack lowers its loss, and its guide has already gone the right way.
        return _unit(-moved if batch.targeted else moved)

    def __call__(self, features: Tensor, direction: Tensor) -> Tensor:
        return _weighted(features, direction)


@dataclass(frozen=True, kw_only=True)
class NeuronAttribution:
    """NAA: lower each feature's share of the label's probability, integrated from a black image.

    `negative` weighs the features that speak against the label. The `noise` is in the authors' code only.
    """

    layer: str | None = None
    samples: int = 30
    noise: float = 0.1
    negative: float = 1.0

    def __post_init__(self) -> None:
        require_in("NAA's samples", self.samples, f"[1, {MAX_COPIES}]")
        require_in("NAA's noise", self.noise, "[0, 1]")
        require_in("NAA's negative weight", self.negative, "[0, 100]")

    def bind(self, sites: SiteMap) -> Binding:
        return Tap.at(sites, self.layer)

    def reference(self, probe: Probe, batch: Batch) -> tuple[Tensor, Tensor]:
        def probability(logits: Tensor) -> Tensor:
            # The sigmoid's slope, in a form that neither tail rounds to zero.
            odds = odds_against(logits, batch.labels)
            return -odds * (2 + 2 * odds.detach().clamp(max=20).cosh()).reciprocal()

        def sample(number: int) -> Tensor:
            noisy = batch.clean.add(batch.streams.normal(batch.clean), alpha=self.noise)
            return probe.feature_gradient(noisy * (number / self.samples), probability)

        weights = _unit(sum(map(sample, range(2, self.samples + 1)), sample(1)))
        return weights, probe.features(torch.zeros_like(batch.clean))

    def __call__(self, features: Tensor, reference: tuple[Tensor, Tensor]) -> Tensor:
        weights, of_black = reference
        attribution = (features - of_black) * weights
        return -torch.where(attribution >= 0, attribution, self.negative * attribution).flatten(1).sum(1)
