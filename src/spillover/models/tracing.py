"""What a network does to an image, as a hash of its operations. Unlike its answers, it holds no rounding."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, from which users' code draws, and put them back afterwards."""
    states = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[each] for each in gpus),
            ):
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def operations_hash(network: nn.Module, images: Tensor) -> str:
    """It covers each operation's settings and constants, but not the weights."""
    with (
        torch.no_grad(),
        seeded(0),
        _Recorder([images, *network.state_dict(keep_vars=True).values()]) as made,
    ):
        network(images)
    return made.digest.hexdigest()


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, known: list[Tensor]) -> None:
        self.digest, self.names, self.count = hashlib.sha256(), WeakTensorKeyDictionary(), 0
        self._name(known)

    def _name(self, values: object) -> bool:
        tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
        for tensor in tensors:
            self.names[tensor] = self.count = self.count + 1
        return bool(tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts = [getattr(func, "__name__", ""), *map(self._fact, tree_leaves((args, kwargs or {})))]
        result = func(*args, **(kwargs or {}))
        if self._name(result) or result is None:
            self.digest.update(repr(facts).encode())
        return result

    def _fact(self, value: object) -> object:
        if isinstance(value, Tensor):
            return ("tensor", self.names.get(value) or hashlib.sha256(tensor_bytes(value)).digest())
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes()
        return value if isinstance(value, str | int | float | slice | torch.dtype) else None
