"""The neighbours of a recipe, one setting at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from spillover.core.sites import Kind, SiteMap
from spillover.parts.fpr import published_settings
from spillover.parts.path_rules import knobs
from spillover.parts.tuning import EVERY_SITE, Tuning

# The rest cost time in every attack, and add nothing beside these. `skip_attention` stays at 1, where it
# saves most of the attention's backward pass.
RULES = (
    "smooth_activation",
    "skip_grad",
    "shift_gate",
    "lean_gate",
    "blur_stride",
    "soft_pool",
    "blur_tokens",
    "clip_tokens",
)
_WEIGHT_STEP = 0.15

# Alternatives, in the order to try them. The first that wins is taken.
Move = Callable[[Tuning], list[Tuning]]


def moves(sites: SiteMap) -> Iterator[Move]:
    present = {knob.rule for knob in knobs(sites, RULES, "ones")}
    yield from (partial(_weight, rule) for rule in RULES[:2] if rule in present)
    if sites.of(Kind.ATTENTION_MAP) and sites.of(Kind.ATTENTION_OUTPUT):
        yield partial(_token_history, sites)
        yield partial(_attention_blocks, sites)
        last = len(sites.of(Kind.ATTENTION_MAP)) - 1
        yield from (partial(_toggled_block, block) for block in sorted({0, last // 2, last}))
        yield _diversity
        yield partial(_shifted_blocks, sites)
    yield lambda now: [
        _viewed(now, zoom=now.view.zoom + 0.25),
        _viewed(now, shrink=min(now.view.shrink + 0.15, 0.9)),
    ]
    yield lambda now: [replace(now, step=round(min(now.step * factor, 1), 3)) for factor in (1.5, 1 / 1.5)]


def _edited(now: Tuning, **changes: Any) -> Tuning:
    return replace(now, edits=replace(now.edits, **changes))


def _viewed(now: Tuning, **changes: float) -> Tuning:
    return replace(now, view=replace(now.view, **{key: round(value, 3) for key, value in changes.items()}))  # type: ignore[arg-type]


def _weight(rule: str, now: Tuning) -> list[Tuning]:
    even = now.edits.weights[EVERY_SITE]
    values = (round(min(max(even.get(rule, 0) + sign * _WEIGHT_STEP, 0), 1), 3) for sign in (-1, 1))
    return [
        _edited(now, weights={EVERY_SITE: {**even, rule: value}})
        for value in values
        if value != even.get(rule, 0)
    ]


def _token_history(sites: SiteMap, now: Tuning) -> list[Tuning]:
    published = published_settings(sites)
    return [
        _edited(now, scale=scale, decay=decay, foreign=foreign)
        for scale, decay, foreign in (
            (published.scale, published.decay, False),
            (0.9, 0.1, True),
            (0.9, 0.1, False),
        )
    ]


def _attention_blocks(sites: SiteMap, now: Tuning) -> list[Tuning]:
    published = published_settings(sites)
    return [_edited(now, blocks=published.blocks, diversity=published.diversity)]


def _toggled_block(block: int, now: Tuning) -> list[Tuning]:
    return [_edited(now, blocks=tuple(sorted({*now.edits.blocks} ^ {block})))]


def _diversity(now: Tuning) -> list[Tuning]:
    return [_edited(now, diversity=now.edits.diversity + change) for change in (10, -10) if now.edits.blocks]


def _shifted_blocks(sites: SiteMap, now: Tuning) -> list[Tuning]:
    """FPR's Appendix B.3: swap a block for the one after it."""
    blocks, count = now.edits.blocks, len(sites.of(Kind.ATTENTION_MAP))
    movable = [block for block in blocks if block + 1 < count and block + 1 not in blocks]
    return [_edited(now, blocks=tuple(each + (each == block) for each in blocks)) for block in movable[-2:]]
