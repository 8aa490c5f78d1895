"""Forward Propagation Refinement (CVPR 2025): attention map diversification and momentum token embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from spillover.core.errors import require, require_in
from spillover.core.rules import Binding, Pass, Role
from spillover.core.shortcuts import Shortcuts
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.streams import centred
from spillover.core.tensors import beside


class Settings(NamedTuple):
    source: str
    blocks: tuple[int, ...]
    diversity: float
    scale: float
    decay: float


# Keyed by architecture, so that any library's copy matches: attention maps, then the first one's shape.
TABLE_1: dict[tuple[int, ...], Settings] = {
    (12, 12, 197, 197): Settings("Table 1, ViT-B", (0, 1, 4, 9, 11), 25, 0.8, 0.3),
    (26, 8, 196, 196): Settings("Table 1, CaiT-S", (2, 14, 25), 30, 0.6, 0.2),
    (12, 2, 730, 730): Settings("Table 1, PiT-T", (1, 6, 11), 25, 0.7, 0.2),
    (12, 12, 198, 198): Settings("Table 1, DeiT-B", (0, 1, 5, 10, 11), 30, 0.7, 0.2),
}
_GENERAL_RULE = "Appendix B.3"


def published_settings(sites: SiteMap) -> Settings:
    """Table 1's row, or else every fourth block from 0 with the values that Table 1 uses most."""
    maps = sites.of(Kind.ATTENTION_MAP)
    general = Settings(_GENERAL_RULE, tuple(range(0, len(maps), 4)), 25, 0.7, 0.2)
    return TABLE_1.get((len(maps), *maps[0].shape), general) if maps else general


def _binding(
    rule: "DiversifyAttention | TokenMomentum", chosen: Sequence[Site], source: str | None
) -> Binding:
    settings = {**vars(rule), "defaults_from": source}
    note = "FPR's paper has no settings for this architecture, so they follow its Appendix B.3."
    return Binding([(site, rule) for site in chosen], settings, note if source == _GENERAL_RULE else "")


@dataclass(frozen=True, kw_only=True)
class DiversifyAttention:
    """AMD (Eq. 3): a second softmax, of the attention map times a random matrix drawn on every pass.

    The authors share that matrix across a batch; here each image has its own. None means the published value.
    """

    blocks: tuple[int, ...] | None = None
    diversity: float | None = None

    def __post_init__(self) -> None:
        require_in("AMD's diversity", self.diversity, "[0, inf)")

    def bind(self, sites: SiteMap) -> Binding:
        published = published_settings(sites)
        rule = DiversifyAttention(
            blocks=published.blocks if self.blocks is None else self.blocks,
            diversity=published.diversity if self.diversity is None else self.diversity,
        )
        chosen = sites.select("AMD", Kind.ATTENTION_MAP, at=rule.blocks)
        return _binding(rule, chosen, None if rule == self else published.source)

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        return this.streams.bits(site.shape)

    def forward(self, attention: Tensor, bits: Tensor) -> tuple[Tensor, None]:
        assert self.diversity is not None
        return (attention * (1 + self.diversity * centred(bits, attention.dtype))).softmax(-1), None


@dataclass(frozen=True, kw_only=True)
class TokenMomentum:
    """MTE (Eq. 6): blend each attention and MLP output with its own history, which starts at zero.

    `modules` names other outputs to act on, for a model whose blocks are not recognised.
    """

    scale: float | None = None
    decay: float | None = None
    blocks: tuple[int, ...] | None = None
    modules: tuple[str, ...] = ()
    shortcuts = Shortcuts(keeps_to_tokens=math.inf, reads_all_tokens=False)

    def __post_init__(self) -> None:
        require_in("MTE's scale", self.scale, "(0, 2]")
        require_in("MTE's decay", self.decay, "[0, 1]")
        require((self.scale, self.decay) != (1, 0), "MTE with scale 1 and decay 0 would change nothing.")
        require(not (self.modules and self.blocks), "Give MTE either blocks or modules, not both.")

    def bind(self, sites: SiteMap) -> Binding:
        published = published_settings(sites)
        rule = replace(
            self,
            scale=published.scale if self.scale is None else self.scale,
            decay=published.decay if self.decay is None else self.decay,
        )
        kinds = Kind.ATTENTION_OUTPUT, Kind.MLP_OUTPUT
        chosen = sites.modules(self.modules) if self.modules else sites.select("MTE", *kinds, at=self.blocks)
        return _binding(rule, chosen, None if rule == self else published.source)

    def state(self, site: Site, history: Tensor | None, this: Pass) -> Tensor:
        if history is None:
            return torch.zeros(len(this.streams), *site.shape, dtype=this.dtype, device=this.streams.device)
        return history

    def forward(self, tokens: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        assert self.scale is not None and self.decay is not None
        blended = (self.scale * tokens).add(history, alpha=self.decay)
        # The previous pass's graph is already freed, so history is a constant.
        return blended, blended.detach()


@dataclass(frozen=True, kw_only=True)
class ForeignTokenMomentum(TokenMomentum):
    """MTE whose history starts from `strength` times the settled tokens of a photograph in the pool.

    The authors' code starts each image from the one before it, by accident, and gains much by that.
    """

    strength: float = 2.5
    role: ClassVar[Role] = Role.READS_CLEAN_AND_POOL

    def __post_init__(self) -> None:
        super().__post_init__()
        require_in("With foreign tokens, MTE's decay", self.decay, "(0, 1)")
        require_in("The strength of foreign tokens", self.strength, "(0, 100]")

    def state(self, site: Site, history: Tensor | None, this: Pass) -> Tensor:
        if history is not None or this.pool is None:
            return super().state(site, history, this)
        assert self.decay is not None
        # A fork, so that every site draws the same photograph.
        picks = (this.streams.fork().fractions() * len(this.pool)).astype(int)
        return this.pool[beside(this.pool, picks)] * (self.strength / (1 - self.decay))
