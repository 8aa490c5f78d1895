"""What depends on what in a captured graph."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from operator import or_

from torch.fx import Graph, Node

from spillover.core.sites import Kind, Site
from spillover.graph.layers import layer_of
from spillover.graph.nodes import batch_axis, image_dependent, module_paths, shape_for_one_image


def image_share(node: Node) -> tuple[int, ...]:
    shape = list(shape_for_one_image(node))
    # A batch axis may hold several rows per image, such as Swin's windows.
    rows = shape.pop(batch_axis(node) or 0)
    return (rows, *shape) if rows > 1 else tuple(shape)


def site_at(kind: Kind, node: Node, **details: object) -> tuple[Node, Site]:
    site = Site(kind, 0, innermost_module(node), image_share(node))
    return node, replace(site, **details)  # type: ignore[arg-type]


def innermost_module(node: Node) -> str:
    return (module_paths(node) or [""])[-1]


class Dataflow:
    """Sets of nodes are integers with one bit per node, which keeps ancestry cheap in deep graphs."""

    def __init__(self, graph: Graph) -> None:
        self.dependent = image_dependent(graph)
        self._ordered = list(graph.nodes)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.nodes = [node for node in graph.nodes if node in self.dependent and batch_axis(node) is not None]
        self.lineage: dict[Node, int] = {}
        for node in graph.nodes:
            parents = (self.lineage[parent] for parent in node.all_input_nodes)
            self.lineage[node] = reduce(or_, parents, self.bits([node]))
        layers = {node: layer for node in self.nodes if (layer := layer_of(node))}
        self.layers = self.bits(layers)
        self.convolutions = self.bits(node for node, layer in layers.items() if layer.window)
        self.spatial = self.bits(
            node for node, layer in layers.items() if layer.window and layer.window.kernel != (1, 1)
        )
        # What is done to attention's scores on their way to its softmax. It is known once attention is found.
        self.scoring = 0
        self.unclassified: list[str] = []

    def bits(self, nodes: Iterable[Node]) -> int:
        return sum(1 << self.position[node] for node in set(nodes))

    def members(self, bits: int) -> list[Node]:
        """The image-dependent nodes of a set, in execution order."""
        span = range(max((bits & -bits).bit_length() - 1, 0), bits.bit_length())
        return [self._ordered[at] for at in span if bits >> at & 1 and self._ordered[at] in self.dependent]

    def inputs(self, node: Node) -> list[Node]:
        return [parent for parent in node.all_input_nodes if parent in self.dependent]

    def users(self, node: Node) -> list[Node]:
        return [user for user in node.users if user in self.dependent]

    def last_layer(self, node: Node) -> Node | None:
        layers = self.lineage[node] & self.layers
        return self._ordered[layers.bit_length() - 1] if layers else None

    def has_channels_first(self, node: Node) -> bool:
        """Judged by where the width of the last layer before it ended up."""
        shape, source = image_share(node), self.last_layer(node)
        layer = source and layer_of(source)
        if len(shape) != 3 or not layer:
            return len(shape) == 3
        return shape[-1] != len(layer.weight) or bool(layer.window and shape[0] == len(layer.weight))

    def leave_out(self, what: str, node: Node) -> None:
        self.unclassified.append(f"{what} in {innermost_module(node) or 'the top module'}")
