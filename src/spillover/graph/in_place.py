"""Without a backward pass, an operator may overwrite a value that nothing else reads, which is in cache."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from spillover.graph.layers import run_layer
from spillover.graph.nodes import is_tensor, operator_name

aten = torch.ops.aten
_ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", "silu", "gelu", "hardswish")


def _affine_in_place(shift: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, values, scale, out=values)


def overwrite_spent_values(graph: Graph) -> Graph:
    """It edits the graph in place."""
    # Their results are floating-point, and share memory with nothing that is still to be read.
    fresh: set[Node] = set()

    def is_spent(source: object, result: Node) -> bool:
        if not (isinstance(source, Node) and source in fresh and len(source.users) == 1):
            return False
        return is_tensor(source) and source.meta["val"] == result.meta.get("val")

    for node in graph.nodes:
        name = operator_name(node)
        if name in (*_ACTIVATIONS, "add", "mul") and is_spent(node.args[0], node):
            node.target = getattr(getattr(aten, f"{name}_"), node.target._overloadname)
        elif node.target is torch.addcmul and is_spent(node.args[1], node):
            node.target = _affine_in_place
        elif node.target not in (run_layer, torch.addcmul) and not (
            name == "cat" and not fresh.isdisjoint(node.all_input_nodes)
        ):
            continue
        fresh.add(node)
    return graph
