"""Lower a graph to a faster number format and to the fastest layers for it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from spillover.core.sites import Window
from spillover.graph import fast_layers
from spillover.graph.attention import FUSED_ATTENTION, unfuse
from spillover.graph.kernels import Int8Kernel, Kernel
from spillover.graph.layers import Layer
from spillover.graph.nodes import (
    arguments,
    copy_graph,
    is_constant,
    operator_name,
    shape_for_one_image,
    value_of,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Lowering:
    """`dtype` carries values between layers. `packed` selects oneDNN's kernels. A product runs in int8
    if it does at least `int8_from` multiplications for each value that it must convert."""

    dtype: torch.dtype
    packed: bool = False
    int8_from: float = torch.inf
    fused_attention: bool = True
    backward: bool = True


def lower(source: Graph, lowering: Lowering) -> Graph:
    graph, _ = copy_graph(source)
    for node in list(graph.nodes):
        if is_constant(node) and not node.users:
            graph.erase_node(node)
        elif is_constant(node):
            how = replace(lowering, int8_from=torch.inf) if _is_head(node) else lowering
            node.meta["constant"] = _lower_constant(value_of(node), how)
        elif operator_name(node) == FUSED_ATTENTION and not lowering.fused_attention:
            unfuse(node)
        elif _is_global_pool(node):
            node.target, node.args, node.kwargs = _global_pool, node.args[:1], {}
        elif operator_name(node):
            _retype(node, lowering.dtype)
    return graph


def _is_head(node: Node) -> bool:
    """A once-per-image layer costs little, and int8 would erase the loss's pull to unlikely classes."""
    if node.meta.get("few_tokens"):
        return True
    layer = value_of(node)
    outputs = (math.prod(shape_for_one_image(user)) for user in node.users)
    return isinstance(layer, Layer) and all(count == len(layer.weight) for count in outputs)


def _is_global_pool(node: Node) -> bool:
    if node.target not in (aten.mean.dim, aten.adaptive_avg_pool2d.default) or node.meta["val"].ndim != 4:
        return False
    given = arguments(node)
    if "output_size" in given:
        return list(given["output_size"]) == [1, 1]
    return given["keepdim"] and given["dtype"] is None and {axis % 4 for axis in given["dim"] or ()} == {2, 3}


def _global_pool(values: Tensor) -> Tensor:
    """A mean's backward pass writes a whole tensor in the wrong memory layout; a sum's writes none."""
    return values.sum((2, 3), keepdim=True) / (values.shape[2] * values.shape[3])


def _retype(node: Node, dtype: torch.dtype) -> None:
    node.args, node.kwargs = map_aggregate(
        (node.args, node.kwargs),
        lambda value: dtype if value is torch.float32 and dtype.itemsize < 4 else value,
    )


def _lower_constant(value: object, lowering: Lowering) -> object:
    if isinstance(value, Tensor) and value.is_floating_point() and lowering.dtype.itemsize < 4:
        return value.to(lowering.dtype)
    if not isinstance(value, Layer):
        return value
    layer = replace(value, bias=None if value.bias is None else value.bias.to(lowering.dtype))
    if not (lowering.packed and fast_layers.supports(layer)):
        layout = torch.channels_last if layer.window else torch.preserve_format
        return replace(layer, weight=layer.weight.to(lowering.dtype, memory_format=layout))

    def make_kernel(weight: Tensor, window: Window) -> Kernel | Int8Kernel:
        converted = len(weight) + weight.shape[1] * window.stride[0] * window.stride[1]
        # Pixels keep their precision: 8 bits of a normalised image would blur the perturbation itself.
        if window.groups == 1 and weight.shape[1] > 4 and weight.numel() / converted >= lowering.int8_from:
            return Int8Kernel(weight, window)
        return Kernel(weight.to(lowering.dtype), window)

    return fast_layers.FastLayer(layer, make_kernel, lowering.backward)
