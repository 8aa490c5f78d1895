"""Replay a whole forward and backward pass as two CUDA graphs, without Python or launch overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from spillover.core.rules import State

Forward = Callable[[Tensor, Sequence[State]], tuple[Tensor, list[Tensor | None]]]


class Replayed:
    """Records once for each batch size. Each pass must finish its backward before the next one starts."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._recordings: dict[int, Callable[..., tuple[Tensor, ...]]] = {}
        # For each rule, None if it carries nothing, or else whether its value has a gradient.
        self._carries: list[bool | None] = []

    def _flat(self, images: Tensor, *states: State) -> tuple[Tensor, ...]:
        outputs, carried = self._forward(images, states)
        self._carries = [None if value is None else value.requires_grad for value in carried]
        return outputs, *(value for value in carried if value is not None)

    def __call__(self, images: Tensor, states: Sequence[State]) -> tuple[Tensor, list[Tensor | None]]:
        if len(images) not in self._recordings:
            buffers = (images.detach().clone().requires_grad_(), *tree_map(_buffer, tuple(states)))
            with torch.cuda.device(images.device):
                recorded = torch.cuda.make_graphed_callables(self._flat, buffers, allow_unused_input=True)
            self._recordings[len(images)] = recorded  # type: ignore[assignment]
        outputs, *carried = self._recordings[len(images)](images, *states)
        # The next replay overwrites these buffers.
        return outputs.clone(), [
            None if live is None else (carried.pop(0) if live else carried.pop(0).detach()).clone()
            for live in self._carries
        ]


def _buffer(like: Tensor) -> Tensor:
    return like.detach().clone().requires_grad_(like.requires_grad)
