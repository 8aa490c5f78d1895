"""Questions about the nodes of a captured graph.

Weights and other constants are `get_attr` nodes that hold their value in `meta["constant"]`, so a copy
of a graph shares them, and a block that takes them as arguments can serve many layers.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

# These read a tensor's size, type or device, and none of its values.
_BLIND = {"sym_size", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


class Shape(NamedTuple):
    """A tensor's `meta["val"]`: its shape for one image, and the axes that grow with the batch."""

    shape: tuple[int, ...]
    growing: tuple[int, ...]

    @classmethod
    def of(cls, traced: torch.Tensor) -> "Shape":
        sizes: list[Any] = list(traced.shape)
        growing = tuple(
            axis
            for axis, size in enumerate(sizes)
            if not isinstance(size, int) and size.node.expr.free_symbols
        )
        for axis in growing:
            formula = sizes[axis].node.expr
            sizes[axis] = formula.subs(dict.fromkeys(formula.free_symbols, 1))
        return cls(tuple(map(int, sizes)), growing)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def operator_name(node: Node) -> str:
    """An ATen operator's name without its overload, such as `conv2d`; empty for anything else."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, with defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)


def is_constant(node: Any) -> bool:
    return node is None or (isinstance(node, Node) and node.op == "get_attr")


def value_of(node: Any) -> Any:
    return None if node is None else node.meta["constant"]


def add_constant(graph: Graph, value: object) -> Node:
    node = graph.create_node("get_attr", "constant")
    node.meta["constant"] = value
    return node


def fold_if_constant(node: Node) -> None:
    """Give its readers its value, if that is the same on every pass."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if callable(node.target) and node.users and all(map(is_constant, node.all_input_nodes)) and not is_random:
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        with node.graph.inserting_before(node):
            node.replace_all_uses_with(add_constant(node.graph, node.target(*args, **kwargs)))


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Shape)


def batch_axis(node: Node) -> int | None:
    """The one axis whose length grows with the batch."""
    if not is_tensor(node):
        return None
    axes = node.meta["val"].growing
    return axes[0] if len(axes) == 1 else None


def shape_for_one_image(node: Node) -> tuple[int, ...]:
    return node.meta["val"].shape


def image_dependent(graph: Graph) -> set[Node]:
    """The nodes whose values, not merely whose sizes, depend on the images."""
    found: set[Node] = set()
    for node in graph.nodes:
        inherits = operator_name(node) not in _BLIND and not found.isdisjoint(node.all_input_nodes)
        if node.op == "placeholder" or inherits:
            found.add(node)
    return found


def module_paths(node: Node) -> list[str]:
    """The modules that were running when the node was made, outermost first, as the user names them."""
    return [
        path.partition(".")[2] for path, _ in node.meta.get("nn_module_stack", {}).values() if "." in path
    ]


def copy_graph(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    copy, twins = Graph(), dict[Node, Node]()
    copy.output(copy.graph_copy(graph, twins))
    return copy, twins
