"""What an attempt runs: images and a goal in, adversarial images and a counted cost out."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from spillover.core.goal import Goal


class AttackResult(NamedTuple):
    """`adversarial` is in [0, 1] on the 1/255 grid. The costs hold one count for each image."""

    adversarial: Tensor
    gradients: Tensor
    queries: Tensor


class Attacker(Protocol):
    @property
    def batch_size(self) -> int: ...

    def __call__(self, clean: Tensor, goal: Goal, names: Sequence[str]) -> AttackResult:
        """Everything is on the CPU. `names` are for error messages."""
