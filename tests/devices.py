"""What accelerators do, emulated on the CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spillover.engine import plan
from spillover.graph.hardware import Abilities

aten = torch.ops.aten


def is_real(value):
    """The stand-ins of a trace hold no values."""
    return type(value) in (torch.Tensor, nn.Parameter)


def to_tf32(value):
    if not is_real(value) or value.dtype != torch.float32:
        return value
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TF32(TorchDispatchMode):
    """Products round their factors to 10 bits wherever torch's switches would let CUDA do so."""

    rounded = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        convolutions, products = torch.backends.cudnn.conv, torch.backends.cuda.matmul
        switch, factors = {
            aten.convolution: (convolutions, (0, 1)),
            aten.convolution_backward: (convolutions, (0, 1, 2)),
            aten.mm: (products, (0, 1)),
            aten.bmm: (products, (0, 1)),
            aten.addmm: (products, (1, 2)),
            aten.baddbmm: (products, (1, 2)),
        }.get(function.overloadpacket, (None, ()))
        if switch and switch.fp32_precision == "tf32":
            self.rounded += 1
            args = [to_tf32(value) if place in factors else value for place, value in enumerate(args)]
        return function(*args, **(kwargs or {}))


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(is_real(value) and value.dtype == torch.float64 for value in tree_leaves(result)):
            raise TypeError(f"{function} made a float64 tensor, which MPS does not support.")
        return result


class RunsOut(TorchDispatchMode):
    """Memory runs out once, in the convolution with this number. `calls` counts them all."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.calls = at, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (aten.convolution, aten.conv2d, aten.convolution_backward):
            self.calls += 1
            if self.calls == self.at:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return function(*args, **(kwargs or {}))


def without_cpu_kernels(bf16=False):
    """An accelerator runs torch's own operators, which the modes above can see."""
    return patch.object(plan, "abilities", lambda device: Abilities(fast_bf16=bf16))


@contextmanager
def tf32_products():
    """As most training scripts ask."""
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def graphed_with_one_buffer(forward, example, **options):
    """In place of `torch.cuda.make_graphed_callables`: every call returns its results in the same memory."""
    buffers = {}

    def reused(key, values):
        return buffers.setdefault(key, torch.empty_like(values)).copy_(values.detach()).detach()

    class Shared(torch.autograd.Function):
        @staticmethod
        def forward(context, values, key):
            context.key = key
            return reused(("value", key), values)

        @staticmethod
        def backward(context, gradient):
            return reused(("gradient", context.key), gradient), None

    def graphed(*inputs):
        leaves, structure = torch.utils._pytree.tree_flatten(inputs)
        shared = [Shared.apply(value, place) for place, value in enumerate(leaves)]
        outputs = forward(*structure.unflatten(shared))
        return tuple(Shared.apply(value, -1 - place) for place, value in enumerate(outputs))

    return graphed
