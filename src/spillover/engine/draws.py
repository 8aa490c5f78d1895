"""Make what a user's part draws from torch's own generator follow the seed, image by image."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from spillover.core.attack import Attack
from spillover.core.code_digest import code_digest
from spillover.core.streams import Streams
from spillover.engine.surrogate import Surrogate
from spillover.models.tracing import seeded

_FILLED_BY = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
_IN_PLACE = {"uniform_", "normal_", "random_", "bernoulli_", "exponential_"}


def has_own_code(attack: Attack) -> bool:
    parts = attack.estimator, *attack.updates, attack.loss, attack.ensemble, *attack.transforms
    refinements = (getattr(each, "refinement", each) for each in attack.refinements)
    return code_digest([*parts, *refinements], with_values=False) is not None


@contextmanager
def seeded_draws(
    streams: Streams, surrogates: Sequence[Surrogate], by_image: bool
) -> Iterator[Sequence[Surrogate]]:
    """Yield the surrogates to attack. A draw that the whole batch shares follows its first image."""
    with seeded(int(streams.of_rows([0]).fork().host[0].integers(2**62))):
        if not by_image:
            yield surrogates
            return
        twins = list(map(copy.copy, surrogates))
        for twin in twins:
            twin.forward = partial(_unwatched, twin.forward)
        with _RowByRow(streams):
            yield twins


def _unwatched(forward: Callable[..., Any], *arguments: object) -> Any:
    """A mode would slow every layer, and have compiled code compiled again."""
    with _pop_mode_temporarily():
        return forward(*arguments)


class _RowByRow(TorchFunctionMode):
    """Draws again, from each image's own stream, whatever has one row for each image."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drawn, name = func(*args, **kwargs), getattr(func, "__name__", "")
        fill = name if name in _IN_PLACE else _FILLED_BY.get(name.removesuffix("_like"))
        if not fill or kwargs.get("generator") is not None or drawn.shape[:1] != (len(self.streams),):
            return drawn
        if name in _IN_PLACE:
            settings, named = list(args[1:]), kwargs
        else:
            bounds = [*args, kwargs.get("low"), kwargs.get("high")] if fill == "random_" else []
            settings, named = [bound for bound in bounds if isinstance(bound, int)], {}
        if any(isinstance(each, Tensor) for each in (*settings, *named.values())):
            return drawn
        for row, stream in zip(drawn.detach(), self.streams.host, strict=True):
            generator = torch.Generator(row.device).manual_seed(int(stream.integers(2**62)))
            # The order of the draws must not depend on the memory layout.
            row.copy_(getattr(row.contiguous(), fill)(*settings, **named | {"generator": generator}))
        return drawn
