"""Replay a whole forward and backward pass as two CUDA graphs, without Python or launch overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Forward = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, list[Tensor | None]]]


class Replayed:
    """Records once for each batch size. Each pass must finish its backward before the next one starts."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._recordings: dict[int, Callable[..., tuple[Tensor, ...]]] = {}
        self._carries: list[bool] = []

    def _flat(self, images: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        outputs, carried = self._forward(images, states)
        self._carries = [value is not None for value in carried]
        return outputs, *(value for value in carried if value is not None)

    def __call__(self, images: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        if len(images) not in self._recordings:
            buffers = (images.detach().clone().requires_grad_(), *(state.clone() for state in states))
            with torch.cuda.device(images.device):
                recorded = torch.cuda.make_graphed_callables(self._flat, buffers, allow_unused_input=True)
            self._recordings[len(images)] = recorded  # type: ignore[assignment]
        outputs, *carried = self._recordings[len(images)](images, *states)
        # The next replay overwrites these buffers.
        return outputs.clone(), [
            carried.pop(0).detach().clone() if carries else None for carries in self._carries
        ]
