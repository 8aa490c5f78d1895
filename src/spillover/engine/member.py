"""What the loop asks of a surrogate."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from spillover.core.rules import Dials, Rule
from spillover.core.sites import Site
from spillover.core.streams import Streams

# One value for each of a member's rules, or empty before there are any.
Carried = list[Tensor | None]


class Cues(NamedTuple):
    """What the loop tells a member's rules about one pass. See `Pass`."""

    dials: Dials = MappingProxyType({})
    clean: Sequence[Tensor | None] = ()
    pool: Sequence[Tensor | None] = ()
    fooled: Tensor | None = None


NO_CUES = Cues()


class Member(Protocol):
    rules: Sequence[tuple[Site, Rule]]
    dtype: torch.dtype

    def __call__(self, images: Tensor, streams: Streams, carried: Carried, cues: Cues = NO_CUES) -> Tensor:
        """Logits. `carried` holds what the rules left after their last pass, and is updated in place."""
