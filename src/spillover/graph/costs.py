"""What a graph costs, counted from its shapes. Counting, unlike timing, gives the same answer every time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from spillover.graph.compiler import likeness, split
from spillover.graph.layers import layer_of
from spillover.graph.nodes import is_tensor, shape_for_one_image
from spillover.graph.program import extract


class LayerCost(NamedTuple):
    """For one image's forward pass. `values` counts those read and written."""

    multiplications: int
    values: int
    is_dense: bool

    def gains_from_int8(self, int8_from: float) -> bool:
        return self.is_dense and self.multiplications >= int8_from * self.values


def layer_cost(node: Node) -> LayerCost | None:
    if not ((layer := layer_of(node)) and is_tensor(node)):
        return None
    written = _values(node)
    source = node.all_input_nodes[-1]
    read = _values(source) if is_tensor(source) else written
    is_dense = layer.window is None or layer.window.groups == 1
    return LayerCost(written * layer.weight[0].numel(), read + written, is_dense)


def layer_costs(graph: Graph) -> Iterator[LayerCost]:
    return filter(None, map(layer_cost, graph.nodes))


def _values(node: Node) -> int:
    return math.prod(shape_for_one_image(node))


def distinct_layers(graph: Graph) -> int:
    """The layers left to compile once like blocks are shared."""
    blocks = {likeness(extract(nodes)): nodes for nodes in split(graph)}
    return sum(layer_of(node) is not None for nodes in blocks.values() for node in nodes)
