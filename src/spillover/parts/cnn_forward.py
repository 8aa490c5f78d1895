"""Published edits of a CNN's forward pass."""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, Pass, Rule, State, Stateless
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.streams import centred, chance
from spillover.parts import depth

# IAA's sharpness and stage scales, for DenseNets, and for residual networks below and from 40 blocks.
_IAA_DENSE = 35.0, (0.8, 0.8, 0.8, 0.44)
_IAA_SHALLOW, _IAA_DEEP = (20.0, (0.98, 0.87, 0.73, 0.19)), (32.0, (0.89, 0.88, 0.7, 0.2))
# Ghost's range by the number of blocks: ResNet-101, Inception-ResNet-v2 and ResNet-152. Else ResNet-50's.
_GHOST_RANGES, _GHOST_RANGE, _GHOST_DROPOUT = {33: 0.16, 40: 0.08, 50: 0.12}, 0.22, 0.006


@dataclass(frozen=True, kw_only=True)
class SoftenNetwork:
    """IAA: every ReLU becomes a softplus, and each stage's branches are scaled.

    `scales` is stretched over the network's stages.
    """

    sharpness: float | None = None
    scales: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require_in("IAA's sharpness", self.sharpness, "(0, 1000]")
        for scale in self.scales:
            require_in("IAA's scales", scale, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        relus, branches = depth.relus(sites, "IAA", Kind.PREACTIVATION), sites.of(Kind.BRANCH)
        require(branches or not self.scales, f"IAA's scales need branches, and {sites.model} has none.")
        residual = _IAA_SHALLOW if len(branches) < 40 else _IAA_DEEP
        sharpness, published = _IAA_DENSE if branches and depth.is_dense(branches) else residual
        softplus, scales = _Softplus(self.sharpness or sharpness), self.scales or published
        stages = depth.stages(branches)
        by_stage = np.interp(
            np.linspace(0, len(scales) - 1, len(stages)), range(len(scales)), scales
        ).tolist()
        rules: list[tuple[Site, Rule]] = [(site, softplus) for site in relus]
        rules += [
            (site, _Scale(scale)) for stage, scale in zip(stages, by_stage, strict=True) for site in stage
        ]
        return Binding(rules, {"sharpness": softplus.sharpness, "scales": by_stage})


@dataclass(frozen=True)
class _Softplus(Stateless):
    """It stands before the ReLU, which passes its positive values unchanged."""

    sharpness: float

    def forward(self, value: Tensor, state: State) -> tuple[Tensor, None]:
        # The tail is cut off where it would make denormal numbers, which are many times slower.
        return F.softplus(value.clamp(min=-30 / self.sharpness), self.sharpness), None


@dataclass(frozen=True)
class _Scale(Stateless):
    scale: float

    def forward(self, value: Tensor, state: State) -> tuple[Tensor, None]:
        return value * self.scale, None


@dataclass(frozen=True)
class Dropout:
    rate: float

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        return this.streams.bits(site.shape)

    def forward(self, value: Tensor, bits: Tensor) -> tuple[Tensor, None]:
        return value * chance(bits, 1 - self.rate, value.dtype).div_(1 - self.rate or 1), None


@dataclass(frozen=True)
class Ghost:
    """Ghost Networks: a new network for every pass. Each channel of a skip path is scaled by up to
    `strength` either way; a network without skip paths drops that share of each trunk value."""

    strength: float | None = None

    def __post_init__(self) -> None:
        require_in("Ghost's strength", self.strength, "(0, 1)")

    def bind(self, sites: SiteMap) -> Binding:
        if skips := sites.of(Kind.SKIP):
            erosion = Ghost(self.strength or _GHOST_RANGES.get(len(skips), _GHOST_RANGE))
            return Binding([(site, erosion) for site in skips], vars(erosion))
        dropout = Dropout(self.strength or _GHOST_DROPOUT)
        maps = [site for site in sites.select("Ghost", Kind.TRUNK) if len(site.shape) > 1]
        return Binding([(site, dropout) for site in maps], vars(dropout))

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        assert self.strength is not None
        return 1 + self.strength * centred(this.streams.bits(site.per_channel), this.dtype)

    def forward(self, skip: Tensor, factors: Tensor) -> tuple[Tensor, None]:
        return skip * factors, None
