"""How several surrogates make one gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitMean:
    """Average the members' logits, with equal weights."""

    def __call__(self, members: Sequence[Callable[[Tensor], Tensor]], images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in members]).mean(0)
