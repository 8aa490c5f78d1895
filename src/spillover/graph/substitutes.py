"""Operators that compile to slow CPU code, and what takes their place."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from spillover.core.compiled import opaque, rational_sigmoid
from spillover.graph.layers import pair
from spillover.graph.nodes import arguments

aten = torch.ops.aten
# The normal distribution function is close to a sigmoid of this cubic, and flat beyond `_FLAT`.
_LINEAR, _CUBIC, _FLAT = 1.5957691, 0.0713548, 5.0


def substitute(graph: Graph, dtype: torch.dtype) -> None:
    """Approximations are used only in bf16, whose own rounding is coarser than they are."""
    coarse = {aten.gelu.default: _gelu, aten.silu.default: _silu} if dtype == torch.bfloat16 else {}
    functions = {aten.relu.default: _relu, **coarse}
    for node in graph.nodes:
        if node.op == "call_function" and node.target in functions:
            node.target, node.args, node.kwargs = functions[node.target], node.args[:1], {}
        elif node.target is aten.max_pool2d.default and node.meta["val"].ndim == 4:
            given = arguments(node)
            sizes = given["kernel_size"], given["stride"] or given["kernel_size"]
            window = [
                length for each in (*sizes, given["padding"], given["dilation"]) for length in pair(each)
            ]
            node.target, node.args, node.kwargs = _max_pool, (given["self"], window, given["ceil_mode"]), {}


class _Relu(torch.autograd.Function):
    """The compiler would save ReLU's mask as booleans, which its CPU code stores and loads one by one."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        result = values.relu()
        context.save_for_backward(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient * (context.saved_tensors[0] * 1e30).clamp(max=1)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        wide = values.float()
        return (wide * rational_sigmoid(wide * (_LINEAR + _CUBIC * wide * wide))).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        near = context.saved_tensors[0].float().clamp(-_FLAT, _FLAT)
        gate = rational_sigmoid(near * (_LINEAR + _CUBIC * near * near))
        return _through_gate(gradient, gate, near * (_LINEAR + 3 * _CUBIC * near * near))


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        return (values * rational_sigmoid(values)).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (values,) = context.saved_tensors
        return _through_gate(gradient, rational_sigmoid(values), values)


def _through_gate(gradient: Tensor, gate: Tensor, rate: Tensor) -> Tensor:
    """The backward pass of `x * gate`, where `rate` is x times the slope of the gate's logit."""
    return (gradient * gate * (1 + rate * (1 - gate))).to(gradient.dtype)


def _relu(values: Tensor) -> Tensor:
    return _Relu.apply(values)


def _gelu(values: Tensor) -> Tensor:
    return _Gelu.apply(values)


def _silu(values: Tensor) -> Tensor:
    return _Silu.apply(values)


def _geometry(window: list[int]) -> list[list[int]]:
    return [window[start : start + 2] for start in range(0, len(window), 2)]


# Torch's own kernels for max-pooling are several times faster than the compiler's.
@opaque("pool")
def _pool(values: Tensor, window: list[int], ceil: bool) -> tuple[Tensor, Tensor]:
    values = values.contiguous(memory_format=torch.channels_last)
    return aten.max_pool2d_with_indices(values, *_geometry(window), ceil)


@opaque("unpool")
def _unpool(gradient: Tensor, values: Tensor, winners: Tensor, window: list[int], ceil: bool) -> Tensor:
    result = aten.max_pool2d_with_indices_backward(gradient, values, *_geometry(window), ceil, winners)
    return result.contiguous(memory_format=torch.channels_last)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, window: list[int], ceil: bool) -> Tensor:
        result, winners = torch.ops.spillover.pool(values, window, ceil)
        context.save_for_backward(values, winners)
        context.settings = window, ceil
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.spillover.unpool(gradient, *context.saved_tensors, *context.settings), None, None


def _max_pool(values: Tensor, window: list[int], ceil: bool) -> Tensor:
    return _MaxPool.apply(values, window, ceil)
