"""Put rules into a copy of a captured graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from spillover.core.rules import BackwardRule, Flow, ForwardRule, Rule
from spillover.core.sites import Kind, Site
from spillover.graph.attention import unfuse
from spillover.graph.layers import run_layer
from spillover.graph.nodes import add_constant, batch_axis, copy_graph, operator_name
from spillover.graph.sites import FUSED_ATTENTION

_OPERATORS = (Kind.CONV, Kind.LINEAR, Kind.ACTIVATION, Kind.MAX_POOL)


def rewrite(captured: Graph, nodes: Mapping[Site, Node], rules: Sequence[tuple[Site, Rule]]) -> Graph:
    """A graph of `(images, *states) -> (outputs, carried)`, with one state and one carried value per rule."""
    graph, twins = copy_graph(captured)
    with graph.inserting_before(next(iter(graph.nodes))):
        images = graph.placeholder("images")
        states = [graph.placeholder(f"state_{index}") for index in range(len(rules))]
    traced_images = twins[captured.find_nodes(op="placeholder")[0]]
    images.meta = traced_images.meta
    traced_images.replace_all_uses_with(images)
    graph.erase_node(traced_images)

    by_site: dict[Site, list[int]] = {}
    for index, (site, _) in enumerate(rules):
        by_site.setdefault(site, []).append(index)
    carried: list[Node | None] = [None] * len(rules)
    # Edits stack after one another where sites share a node. Operators go first, to stay innermost.
    latest: dict[Node, Node] = {}
    for site, indices in sorted(by_site.items(), key=lambda item: item[0].kind not in _OPERATORS):
        node = twins[nodes[site]]
        layout = _Layout(batch_axis(node) or 0, len(site.shape) == node.meta["val"].ndim, site.shape)
        if site.kind is Kind.ATTENTION_MAP and operator_name(node) == FUSED_ATTENTION:
            node = unfuse(node)
        value = latest.get(node, node)
        if backward := [index for index in indices if not isinstance(rules[index][1], ForwardRule)]:
            chain = tuple(rules[index][1] for index in backward), tuple(states[index] for index in backward)
            value = _reroute(value, site.kind in _OPERATORS, layout, *chain)
        for index in indices:
            if index not in backward:
                value, carried[index] = _edit(value, layout, rules[index][1], states[index])
        latest[node] = value
    output = graph.output_node()
    output.args = ((output.args[0], carried),)
    return graph


@dataclass(frozen=True)
class _Layout:
    """Shows rules the batch as the first axis, wherever the model keeps it."""

    axis: int
    several_rows: bool
    shape: tuple[int, ...]

    def by_image(self, values: Tensor) -> Tensor:
        values = values.movedim(self.axis, 0) if self.axis else values
        return values.unflatten(0, (-1, self.shape[0])) if self.several_rows else values

    def restore(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1) if self.several_rows else values
        return values.movedim(0, self.axis) if self.axis else values


def _edit(value: Node, layout: _Layout, rule: Rule, state: Node) -> tuple[Node, Node]:
    graph, users = value.graph, list(value.users)
    with graph.inserting_before(value.next):
        both = graph.call_function(
            apply_rule, (add_constant(graph, rule), add_constant(graph, layout), value, state)
        )
        edited, carried = (graph.call_function(getitem, (both, index)) for index in range(2))
    for user in users:
        user.replace_input_with(value, edited)
    return edited, carried


def apply_rule(
    rule: ForwardRule, layout: _Layout, value: Tensor, state: Tensor
) -> tuple[Tensor, Tensor | None]:
    edited, carried = rule.forward(layout.by_image(value), state)
    return layout.restore(edited), carried


def _reroute(
    node: Node, is_operator: bool, layout: _Layout, rules: tuple[Rule, ...], states: tuple[Node, ...]
) -> Node:
    graph, users = node.graph, list(node.users)
    with graph.inserting_before(node if is_operator else node.next):
        chain = add_constant(graph, rules), add_constant(graph, layout), states
        if not is_operator:
            result = graph.call_function(reroute_value, (node, *chain))
        else:
            operand = int(node.target is run_layer)
            both = graph.call_function(enter_operator, (node.args[operand], *chain))
            source, tap = (graph.call_function(getitem, (both, index)) for index in range(2))
            node.update_arg(operand, source)
    if is_operator:
        with graph.inserting_after(node):
            result = graph.call_function(leave_operator, (node, tap))
    for user in users:
        user.replace_input_with(node, result)
    return result


def _chain(
    value: Tensor, rules: Sequence[BackwardRule], layout: _Layout, states: Sequence[Tensor]
) -> Callable[[Tensor, Tensor], Tensor]:
    # The states reach the backward pass by closure, unseen by autograd. So the forward pass stays free of
    # them: a search can differentiate the backward pass alone, or replay it with other weights.
    seen = layout.by_image(value.detach())

    def backward(input_gradient: Tensor, output_gradient: Tensor) -> Tensor:
        gradient = layout.by_image(input_gradient)
        for rule, state in zip(rules, states, strict=True):
            gradient = rule.backward(Flow(seen, layout.by_image(output_gradient), gradient), state).to(
                seen.dtype
            )
        return layout.restore(gradient)

    return backward


def reroute_value(
    value: Tensor, rules: Sequence[BackwardRule], layout: _Layout, states: Sequence[Tensor]
) -> Tensor:
    return _Reroute.apply(value, _chain(value, rules, layout, states))


def enter_operator(
    value: Tensor, rules: Sequence[BackwardRule], layout: _Layout, states: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    images = layout.by_image(value).shape[0]
    return _Enter.apply(value, _chain(value, rules, layout, states), images, layout)


def leave_operator(value: Tensor, tap: Tensor) -> Tensor:
    return _Leave.apply(value, tap)


class _Reroute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, backward: Any) -> Tensor:
        context.edit = backward
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.edit(gradient, gradient), None


class _Enter(torch.autograd.Function):
    """Stands before an operator. Its second output, the tap, is a placeholder shaped like the operator's
    output. `_Leave` sends the output gradient down it, so the gradients of both ends meet here."""

    @staticmethod
    def forward(
        context: Any, value: Tensor, backward: Any, images: int, layout: _Layout
    ) -> tuple[Tensor, Tensor]:
        context.edit = backward
        return value.view_as(value), layout.restore(value.new_zeros(()).expand(images, *layout.shape))

    @staticmethod
    def backward(context: Any, gradient: Tensor, tapped: Tensor) -> tuple[Tensor | None, ...]:
        return context.edit(gradient, tapped), None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, tap: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient
