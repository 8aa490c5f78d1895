"""Published edits of a transformer, other than FPR. Extremes and statistics are taken per image."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.core.errors import require_in
from spillover.core.rules import Binding, Flow, State, Stateless
from spillover.core.shortcuts import Shortcuts
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.tensors import divide
from spillover.parts.cnn_backward import ScaleGradient
from spillover.parts.cnn_forward import Dropout
from spillover.parts.fpr import published_settings


@dataclass(frozen=True)
class Blocks:
    """The attention blocks in `only`, or all of them, less those in `skip`."""

    only: tuple[int, ...] | None = None
    skip: tuple[int, ...] = ()

    def select(self, sites: SiteMap, user: str, kind: Kind) -> list[Site]:
        chosen = {site.index for site in sites.select(user, Kind.ATTENTION_MAP, at=self.only)}
        if self.skip:
            chosen -= {site.index for site in sites.select(user, Kind.ATTENTION_MAP, at=self.skip)}
        if kind is Kind.QKV:
            # A class attention's query is one token, which published code leaves alone.
            return [
                site for site in sites.of(kind) if site.owner in chosen and site.shape != site.per_channel
            ]
        # An MLP belongs to the attention before it, or to the first if there is none.
        block, found = 0, []
        for site in sites.of(Kind.ATTENTION_SCORES, kind):
            block = site.index if site.kind is Kind.ATTENTION_SCORES else block
            if site.kind is kind and block in chosen:
                found.append(site)
        return found


def as_tokens(gradient: Tensor, channels_first: bool) -> Tensor:
    """As (image, token, channel)."""
    return (
        gradient.flatten(2).mT if channels_first else gradient.reshape(len(gradient), -1, gradient.shape[-1])
    )


def from_tokens(tokens: Tensor, gradient: Tensor, channels_first: bool) -> Tensor:
    return (tokens.mT if channels_first else tokens).reshape(gradient.shape)


def extreme_places(maps: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The rows, and the columns, of each map's largest and smallest entry."""
    # Values first and places only within one row: a search for places is several times slower.
    rows = [maps.amax(-1).argmax(-1), maps.amin(-1).argmin(-1)]
    high, low = (maps.take_along_dim(row[..., None, None], -2)[..., 0, :] for row in rows)
    return rows, [high.argmax(-1), low.argmin(-1)]


def between_extremes(tokens: Tensor) -> Tensor:
    """Zero at each channel's extreme tokens, and one between them."""
    below, above = tokens.amax(1, keepdim=True) - tokens, tokens - tokens.amin(1, keepdim=True)
    return below.sign_().mul_(above.sign_())


def _without(size: int, places: Sequence[Tensor], like: Tensor) -> Tensor:
    """Ones along a new last axis, with zeros at the places."""
    return like.new_ones(*places[0].shape, size).scatter_(-1, torch.stack(list(places), -1), 0)


@dataclass(frozen=True)
class DetachAttention(Stateless):
    """PNA: attention maps are constants, so the gradient passes through the values alone."""

    blocks: Blocks = Blocks()
    shortcuts = Shortcuts(cuts_gradient=True)

    def bind(self, sites: SiteMap) -> Binding:
        return Binding([(site, self) for site in self.blocks.select(sites, "PNA", Kind.ATTENTION_MAP)])

    def forward(self, attention: Tensor, state: State) -> tuple[Tensor, None]:
        return attention.detach(), None


@dataclass(frozen=True, kw_only=True)
class DropExtremes:
    """TGR: scale the gradients at the scores, the projections and the MLP, and zero their extreme tokens."""

    attention: float = 0.25
    qkv: float = 0.75
    mlp: float = 0.5
    blocks: Blocks = Blocks()

    def __post_init__(self) -> None:
        for scale in (self.attention, self.qkv, self.mlp):
            require_in("TGR's scales", scale, "[0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        scores = self.blocks.select(sites, "TGR", Kind.ATTENTION_SCORES)
        tokens = [
            (site, _DropTokens(scale, site.channels_first))
            for kind, scale in ((Kind.QKV, self.qkv), (Kind.MLP_OUTPUT, self.mlp))
            for site in self.blocks.select(sites, "TGR", kind)
        ]
        return Binding([*((site, _DropRowsAndColumns(self.attention)) for site in scores), *tokens])


@dataclass(frozen=True)
class _DropRowsAndColumns(Stateless):
    scale: float

    def backward(self, flow: Flow, state: State) -> Tensor:
        gradient = flow.input_gradient
        rows, columns = extreme_places(gradient)
        kept_rows = _without(gradient.shape[-2], rows, gradient) * self.scale
        kept_columns = _without(gradient.shape[-1], columns, gradient)
        return (gradient * kept_rows[..., None]).mul_(kept_columns[..., None, :])


@dataclass(frozen=True)
class _DropTokens(Stateless):
    scale: float
    channels_first: bool

    def backward(self, flow: Flow, state: State) -> Tensor:
        tokens = as_tokens(flow.input_gradient, self.channels_first)
        kept = between_extremes(tokens)
        return from_tokens(kept.mul_(tokens).mul_(self.scale), flow.input_gradient, self.channels_first)


@dataclass(frozen=True, kw_only=True)
class ScaleMildChannels:
    """GNS: halve the gradients at the scores and the MLP, and damp the projections' ordinary channels."""

    threshold: float = 0.6
    blocks: Blocks = Blocks()

    def __post_init__(self) -> None:
        require_in("GNS's threshold", self.threshold, "[0, 100]")

    def bind(self, sites: SiteMap) -> Binding:
        scores, mlps, projections = (
            self.blocks.select(sites, "GNS", kind)
            for kind in (Kind.ATTENTION_SCORES, Kind.MLP_OUTPUT, Kind.QKV)
        )
        damped = [(site, _DampChannels(self.threshold, site.channels_first)) for site in projections]
        return Binding([*((site, ScaleGradient(0.5)) for site in scores + mlps), *damped])


@dataclass(frozen=True)
class _DampChannels(Stateless):
    threshold: float
    channels_first: bool

    def backward(self, flow: Flow, state: State) -> Tensor:
        tokens = as_tokens(flow.input_gradient, self.channels_first)
        sizes = tokens.abs().mean(1, keepdim=True)
        deviation, mean = torch.std_mean(sizes, 2, correction=0, keepdim=True)
        stands_out = (sizes > mean + self.threshold * deviation) | (deviation == 0)
        factors = torch.where(stands_out, 1, divide((sizes - mean).abs(), deviation).tanh())
        return from_tokens(tokens * factors, flow.input_gradient, self.channels_first)


@dataclass(frozen=True, kw_only=True)
class DropAttention:
    """FPR's Table 5: element-wise dropout on AMD's attention maps. The paper gives no rate.

    A rate of 1 drops the whole map, as in its Figure 3.
    """

    rate: float = 0.4
    blocks: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        require_in("Attention dropout's rate", self.rate, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        blocks = published_settings(sites).blocks if self.blocks is None else self.blocks
        chosen = sites.select("Attention dropout", Kind.ATTENTION_MAP, at=blocks)
        return Binding([(site, Dropout(self.rate)) for site in chosen], {"blocks": blocks})
