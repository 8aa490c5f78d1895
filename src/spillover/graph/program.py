"""Run a graph, whole or as a chain of blocks that can be compiled one by one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from spillover.graph.nodes import is_constant, value_of


class Block(NamedTuple):
    run: Callable[..., Sequence[Any]]
    inputs: list[Node]
    outputs: list[Node]


def computations(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def extract(nodes: Sequence[Node]) -> Block:
    """A function for some nodes. Weights are arguments and names positional, so like layers share code."""
    graph, inside = Graph(), set(nodes)
    inputs = list(
        dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    )
    twins = {source: graph.placeholder(f"input_{index}") for index, source in enumerate(inputs)}
    for index, node in enumerate(nodes):
        args, kwargs = map_arg((node.args, node.kwargs), twins.__getitem__)
        twins[node] = graph.create_node(node.op, node.target, args, kwargs, f"value_{index}")
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    graph.output([twins[node] for node in outputs])
    return Block(GraphModule(nn.Module(), graph).forward, inputs, outputs)


class Program:
    """Calls a graph as `(images, states) -> (outputs, carried)`."""

    def __init__(self, graph: Graph, blocks: Sequence[Block] | None = None) -> None:
        self.blocks = blocks or [extract(computations(graph))]
        self._inputs = graph.find_nodes(op="placeholder")
        self._constants = {node: value_of(node) for node in graph.nodes if is_constant(node) and node.users}
        result = graph.output_node().args[0]
        self._result = result if isinstance(result, tuple) else (result, [])
        last_reader = {node: index for index, block in enumerate(self.blocks) for node in block.inputs}
        kept = graph.output_node().all_input_nodes
        self._spent = [
            [node for node in block.inputs if last_reader[node] == index and node not in kept]
            for index, block in enumerate(self.blocks)
        ]

    def __call__(self, images: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor | None]]:
        values = self._constants | dict(zip(self._inputs, (images, *states), strict=True))
        for block, spent in zip(self.blocks, self._spent, strict=True):
            values.update(
                zip(block.outputs, block.run(*(values[node] for node in block.inputs)), strict=True)
            )
            for node in spent:
                del values[node]
        return map_arg(self._result, values.__getitem__)  # type: ignore[return-value]
