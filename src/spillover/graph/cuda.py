"""Replay a whole forward and backward pass as two CUDA graphs, without Python or launch overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from spillover.core.rules import State

Forward = Callable[[Tensor, Sequence[State]], tuple[Tensor, list[Tensor | None]]]


class Replayed:
    """Records again when the batch size changes. Each pass must finish its backward before the next."""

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
            self._recordings.clear()  # Each holds a whole pass's memory.
            buffers = (images.detach().clone().requires_grad_(), *tree_map(_buffer, tuple(states)))
            with torch.cuda.device(images.device):
                recorded = torch.cuda.make_graphed_callables(self._flat, buffers, allow_unused_input=True)
            self._recordings[len(images)] = recorded  # type: ignore[assignment]
        outputs, *carried = self._recordings[len(images)](*tree_map(_own_gradient, (images, *states)))
        # The next replay overwrites these buffers too.
        return outputs.clone(), [
            None if live is None else (carried.pop(0) if live else carried.pop(0).detach()).clone()
            for live in self._carries
        ]


def _own_gradient(values: Tensor) -> Tensor:
    """Every replay returns its gradients in the same buffers, and FIA and NAA keep them across passes."""
    if not values.requires_grad:
        return values
    alias = values.view_as(values)
    alias.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return alias


def _buffer(like: Tensor) -> Tensor:
    return like.detach().clone().requires_grad_(like.requires_grad)
