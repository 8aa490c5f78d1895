"""The rules that a backward path can weight, and the sites that each one fits."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spillover.core.rules import BackwardRule, Flow, Pass, Rule, TwinRule
from spillover.core.shortcuts import Shortcuts, shortcuts_of
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.tensors import beside
from spillover.parts.depth import RELUS
from spillover.parts.skip_paths import LinearRelu, SkipConv, SkipGrad
from spillover.parts.smooth_paths import (
    BlurGradient,
    BlurTokens,
    ClipTokens,
    ShapeGate,
    SmoothActivation,
    SoftPool,
)
from spillover.parts.transformer_rules import DetachAttention

Edit = Callable[[Flow, Tensor], Tensor]

# In the order in which they act where they share a site.
RULES = (
    "skip_grad",
    "smooth_activation",
    "linear_relu",
    "skip_conv",
    "blur_conv",
    "soft_pool",
    "skip_attention",
    "blur_tokens",
    "clip_tokens",
)
# A recipe may use these too. The last two join `smooth_activation`, and lie in [-1, 1].
SIGNED_RULES = ("shift_gate", "lean_gate")
RECIPE_RULES = (*RULES, "blur_stride", *SIGNED_RULES)
SPACES = {"paper": ("skip_grad", "linear_relu", "skip_conv"), "full": RULES}


def _edits(site: Site, skip_kernel: str) -> dict[str, Edit | None]:
    match site.kind:
        case Kind.BRANCH:
            return {"skip_grad": SkipGrad()}
        case Kind.ACTIVATION:
            return {
                **dict.fromkeys(("smooth_activation", *SIGNED_RULES), SmoothActivation(site.operator)),
                "linear_relu": LinearRelu() if site.operator in RELUS else None,
            }
        case Kind.CONV if site.window:
            is_spatial = max(site.window.kernel) >= 3
            # A 1x1 kernel is its own sum and centre.
            has_skip = site.window.kernel != (1, 1) or skip_kernel in ("ones", "printed")
            return {
                "skip_conv": SkipConv.at(site, skip_kernel) if has_skip else None,
                "blur_conv": BlurGradient() if is_spatial else None,
                "blur_stride": BlurGradient() if site.window.stride != (1, 1) else None,
            }
        case Kind.MAX_POOL if site.window:
            return {"soft_pool": SoftPool(site.window)}
        case Kind.ATTENTION_MAP:
            return {"skip_attention": SkipGrad()}
        case Kind.ATTENTION_OUTPUT | Kind.MLP_OUTPUT if len(site.shape) > 1:
            return {"blur_tokens": BlurTokens.at(site), "clip_tokens": ClipTokens(site.channels_first)}
    return {}


@dataclass(frozen=True)
class Weighted:
    """An edit as a backward rule. The weight travels as state, so changing it compiles nothing."""

    edit: Edit
    weight: float | tuple[float, ...] = 0.0

    @property
    def shortcuts(self) -> Shortcuts:
        if type(self.edit) is SkipGrad:
            return Shortcuts(keeps_to_tokens=math.inf, reads_all_tokens=False)
        return shortcuts_of(self.edit)

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        dtype = torch.promote_types(this.dtype, torch.float32)
        return beside(torch.empty(0, dtype=dtype, device=this.streams.device), np.array(self.weight, float))

    def backward(self, flow: Flow, weight: Tensor) -> Tensor:
        return self.edit(flow, weight)


def folded(rules: Sequence[tuple[Site, Rule]], keeps_zeros: bool) -> list[tuple[Site, Rule]]:
    """The same gradient for less work, where the weights stay as they are.

    A weight of 0 needs no rule, but with `keeps_zeros` like blocks stay alike and share a compilation. An
    attention map or a branch that passes no gradient on becomes a constant, unless another kind of rule might
    add one.
    """
    may_cut = all(
        type(rule) is Weighted or not isinstance(rule, BackwardRule | TwinRule) for _, rule in rules
    )
    cuts: list[tuple[Site, Rule]] = []
    rest = []
    for site, rule in rules:
        if may_cut and site.kind in (Kind.ATTENTION_MAP, Kind.BRANCH) and rule == Weighted(SkipGrad(), 1.0):
            cuts.append((site, DetachAttention()))
        elif keeps_zeros or type(rule) is not Weighted or rule.weight:
            rest.append((site, rule))
    return cuts + rest


class Knob(NamedTuple):
    """One weight of a path."""

    site: Site
    rule: str
    edit: Edit


def knobs(sites: SiteMap, rules: Collection[str], skip_kernel: str) -> list[Knob]:
    return [
        Knob(site, rule, edit)
        for site in sites.sites
        for rule, edit in _edits(site, skip_kernel).items()
        if edit and rule in rules
    ]


class Joined(NamedTuple):
    """An edit, and where in a list of knobs its weight is, or its weights are."""

    site: Site
    edit: Edit
    places: int | list[int]


def joined(space: Sequence[Knob]) -> list[Joined]:
    """The knobs of one gate make one edit. Either all three are there, or only the first."""
    found: list[Joined] = []
    for place, (site, rule, edit) in enumerate(space):
        if rule not in SIGNED_RULES:
            found.append(Joined(site, edit, place))
        elif rule == SIGNED_RULES[-1]:
            found[-1] = Joined(
                site, ShapeGate(SmoothActivation(site.operator)), [place - 2, place - 1, place]
            )
    return found


def by_site(space: Sequence[Knob], values: Sequence[float]) -> dict[str, dict[str, float]]:
    """Weights as a file holds them, without the zeros."""
    weights: dict[str, dict[str, float]] = {}
    for knob, weight in zip(space, values, strict=True):
        if weight:
            weights.setdefault(knob.site.name, {})[knob.rule] = weight
    return weights
