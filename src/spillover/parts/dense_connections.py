"""VDC (AAAI 2024): each block's gradients also receive those that deeper blocks had in an unedited pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from spillover.core.errors import require_in
from spillover.core.rules import Binding, Flow, KeepsNotes, Pass, Rule
from spillover.core.sites import Kind, Site, SiteMap

# Sites, each with the weight of the gradient that was heard there.
Terms = tuple[tuple[Site, float], ...]


class _Mlp(NamedTuple):
    """What an MLP sends to its input is the gradient at the branch `before` it, less that at its `end`."""

    before: Site
    end: Site
    skip: Site


@dataclass(frozen=True, kw_only=True)
class ConnectBlocks:
    """The last block lends `strength` of its gradients, and each block `decay` times as much as the next.

    Only blocks of one shape are connected.
    """

    attention: float = 0.25
    mlp: float = 0.5
    strength: float = 0.1
    decay: float = 0.5

    def __post_init__(self) -> None:
        for scale in (self.attention, self.mlp):
            require_in("VDC's scales", scale, "[0, 1]")
        require_in("VDC's strength", self.strength, "(0, 10]")
        require_in("VDC's decay", self.decay, "(0, 1]")

    def bind(self, sites: SiteMap) -> Binding:
        maps, mlps = sites.select("VDC", Kind.ATTENTION_SCORES)[::-1], list(_mlps(sites))[::-1]
        edits = [
            (site, _Connect(self.attention, tuple((maps[index], weight) for index, weight in lenders)))
            for site, lenders in zip(maps, self._lenders(maps), strict=True)
        ]
        for mlp, lenders in zip(mlps, self._lenders([mlp.end for mlp in mlps]), strict=True):
            terms = [(mlps[index].before, weight) for index, weight in lenders]
            terms += [(mlps[index].end, -weight) for index, weight in lenders]
            if mlp.end.shape == mlps[0].end.shape:
                terms.append((mlps[0].end, self.strength * self.decay))
            edits += [(mlp.end, _Connect(self.mlp, ())), (mlp.skip, _Connect(1, tuple(terms)))]
        heard = dict.fromkeys(site for _, rule in edits for site, _ in rule.terms)
        rules: list[tuple[Site, Rule]] = [*edits, *((site, _Overhear()) for site in heard)]
        return Binding(rules)

    def _lenders(self, deepest_first: Sequence[Site]) -> Iterator[list[tuple[int, float]]]:
        for _, run in groupby(range(len(deepest_first)), lambda index: deepest_first[index].shape):
            stage = [(index, self.strength * self.decay**index) for index in run]
            yield from (stage[:count] for count in range(len(stage)))


def _mlps(sites: SiteMap) -> Iterator[_Mlp]:
    ordered = sites.of(Kind.ATTENTION_OUTPUT, Kind.MLP_OUTPUT, Kind.SKIP)
    for before, _, end, skip in zip(ordered, ordered[1:], ordered[2:], ordered[3:], strict=False):
        is_block = (before.kind, end.kind, skip.kind) == (Kind.ATTENTION_OUTPUT, Kind.MLP_OUTPUT, Kind.SKIP)
        if is_block and math.prod(before.shape) == math.prod(end.shape):
            yield _Mlp(before, end, skip)


@dataclass(frozen=True)
class _Overhear(KeepsNotes):
    """Notes the rehearsal's gradient. Adding a zero gives it a place to land."""

    rehearses: ClassVar[bool] = True

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        tap = torch.zeros(len(this.streams), *site.shape, dtype=this.dtype, device=this.streams.device)
        if this.dial and this.dial.is_rehearsal:
            this.dial.listeners.append((tap, partial(this.dial.pages.__setitem__, site)))
        return tap.requires_grad_()

    def forward(self, value: Tensor, tap: Tensor) -> tuple[Tensor, None]:
        return value + tap, None


@dataclass(frozen=True)
class _Connect(KeepsNotes):
    scale: float
    terms: Terms

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> tuple[Tensor, Tensor]:
        shape = site.shape if self.terms else (1,) * len(site.shape)
        lent = torch.zeros(len(this.streams), *shape, dtype=this.dtype, device=this.streams.device)
        if not this.dial or this.dial.is_rehearsal:
            return lent.new_ones(()), lent
        total = lent.to(torch.promote_types(this.dtype, torch.float32))
        for lender, weight in self.terms:
            total.add_(this.dial.pages[lender].reshape(total.shape), alpha=weight)
        return lent.new_full((), self.scale), total.to(this.dtype)

    def backward(self, flow: Flow, state: tuple[Tensor, Tensor]) -> Tensor:
        scale, lent = state
        return lent.addcmul(flow.input_gradient, scale)
