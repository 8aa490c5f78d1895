"""Frozen linear layers and convolutions as objects, so that a faster one can take their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from spillover.core.sites import Window
from spillover.graph.nodes import add_constant, arguments, is_constant, operator_name, value_of

# What batch norm becomes when torch removes a graph's mutation.
_PURE_NORM = "_native_batch_norm_legit_no_training"
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, or without a window a linear layer. `gain` is the batch norm folded into it."""

    weight: Tensor
    bias: Tensor | None
    window: Window | None = None
    gain: Tensor | None = None

    def __call__(self, values: Tensor) -> Tensor:
        if (window := self.window) is None:
            return F.linear(values, self.weight, self.bias)
        return F.conv2d(
            values, self.weight, self.bias, window.stride, window.padding, window.dilation, window.groups
        )


def run_layer(layer: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return layer(values)


def layer_of(node: Node) -> Layer | None:
    return value_of(node.args[0]) if node.target is run_layer else None


def pair(sizes: Sequence[int] | int) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def gather_layers(graph: Graph) -> None:
    for node in list(graph.nodes):
        name = operator_name(node)
        if node.target is getitem and node.args[1] == 0 and operator_name(node.args[0]) == _PURE_NORM:
            _replace_pure_norm(node)
        if name not in ("linear", "conv2d", "batch_norm"):
            continue
        given = arguments(node)
        if not (is_constant(given["weight"]) and is_constant(given["bias"])):
            continue
        with graph.inserting_before(node):
            if name == "batch_norm":
                if not given["training"]:
                    _fold_norm(node, given)
                continue
            layer, source = Layer(value_of(given["weight"]), value_of(given["bias"])), given["input"]
            if name == "conv2d":
                source, window = _window(source, layer.weight, given)
                layer = replace(layer, window=window)
            _become(node, layer, source)


def _become(node: Node, layer: Layer, source: Any) -> None:
    node.target, node.args, node.kwargs = run_layer, (add_constant(node.graph, layer), source), {}


def _window(source: Node, weight: Tensor, given: dict[str, Any]) -> tuple[Node, Window]:
    kernel, dilation, padding = pair(weight.shape[2:]), pair(given["dilation"]), given["padding"]
    if isinstance(padding, str):
        rows, columns = (
            (size - 1) * step * (padding == "same") for size, step in zip(kernel, dilation, strict=True)
        )
        padding = (rows // 2, columns // 2)
        if rows % 2 or columns % 2:
            source = source.graph.call_function(F.pad, (source, (0, columns % 2, 0, rows % 2)))
    return source, Window(kernel, pair(given["stride"]), pair(padding), dilation, given["groups"])


def _replace_pure_norm(node: Node) -> None:
    """Torch's kernel can get one image's gradient wrong. Folding it would change the model's fingerprint."""
    given = arguments(node.all_input_nodes[0])
    if all(is_constant(given[name]) for name in _NORM_TENSORS):
        with node.graph.inserting_before(node):
            _become_affine(node, given["input"], *_scale_and_shift(given))


def _fold_norm(node: Node, given: dict[str, Any]) -> None:
    scale, shift = _scale_and_shift(given)
    source = given["input"]
    layer = layer_of(source)
    if layer and layer.window and layer.gain is None and len(source.users) == 1:
        shift = shift if layer.bias is None else shift + scale * layer.bias
        folded = replace(layer, weight=layer.weight * scale.view(-1, 1, 1, 1), bias=shift, gain=scale)
        _become(node, folded, source.args[1])
    else:
        _become_affine(node, source, scale, shift)


def _scale_and_shift(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = (value_of(given[name]) for name in _NORM_TENSORS)
    scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _become_affine(node: Node, source: Node, scale: Tensor, shift: Tensor) -> None:
    shape = (-1, *[1] * (node.meta["val"].ndim - 2))
    added, factor = (add_constant(node.graph, values.view(shape)) for values in (shift, scale))
    node.target, node.args, node.kwargs = torch.addcmul, (added, source, factor), {}
