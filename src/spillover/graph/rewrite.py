"""Put rules into a copy of a captured graph."""

from collections.abc import Mapping, Sequence
from operator import getitem

import torch
from torch.fx import Graph, Node

from spillover.core.errors import require
from spillover.core.rules import BackwardRule, ForwardRule, Rule, TwinRule
from spillover.core.shortcuts import shortcuts_of
from spillover.core.sites import Kind, Site
from spillover.graph.attention import FUSED_ATTENTION, LINEAR_ATTENTION, regroup, unfuse
from spillover.graph.dataflow import image_share
from spillover.graph.junctions import (
    Layout,
    apply_rule,
    enter_operator,
    fork,
    leave_operator,
    reroute_value,
    same,
)
from spillover.graph.layers import run_layer
from spillover.graph.nodes import add_constant, batch_axis, copy_graph, image_dependent, operator_name

_OPERATORS = (Kind.CONV, Kind.LINEAR, Kind.ACTIVATION, Kind.MAX_POOL)
_IN_ATTENTION = (Kind.ATTENTION_SCORES, Kind.ATTENTION_MAP)


def rewrite(captured: Graph, nodes: Mapping[Site, Node], rules: Sequence[tuple[Site, Rule]]) -> Graph:
    """A graph of `(images, *states) -> (outputs, carried)`, with one state and one carried value per rule."""
    graph, copies = copy_graph(captured)
    with graph.inserting_before(next(iter(graph.nodes))):
        images = graph.placeholder("images")
        states = [graph.placeholder(f"state_{index}") for index in range(len(rules))]
    traced_images = copies[captured.find_nodes(op="placeholder")[0]]
    images.meta = traced_images.meta
    traced_images.replace_all_uses_with(images)
    graph.erase_node(traced_images)

    # Twins are copied before any edit, so that they hold none.
    twins = {
        site: _twin([copies[node] for node in nodes[site].meta["inside"]], site, rule)
        for site, rule in rules
        if isinstance(rule, TwinRule)
    }
    by_site: dict[Site, list[int]] = {}
    for index, (site, _) in enumerate(rules):
        by_site.setdefault(site, []).append(index)
    places = _places({site: copies[nodes[site]] for site in by_site})
    carried: list[Node | None] = [None] * len(rules)
    # Edits stack after one another where sites share a node. Operators go first, to stay innermost.
    latest: dict[Node, Node] = {}
    for site, indices in sorted(by_site.items(), key=lambda item: item[0].kind not in _OPERATORS):
        node, layout = places[site]
        value = latest.get(node, node)
        if site in twins:
            value = _join(value, twins[site])
        if backward := [index for index in indices if isinstance(rules[index][1], BackwardRule)]:
            chain = tuple(rules[index][1] for index in backward), tuple(states[index] for index in backward)
            value = _reroute(value, site.kind in _OPERATORS, layout, *chain)
        for index in indices:
            if isinstance(rules[index][1], ForwardRule):
                value, carried[index] = _edit(value, layout, rules[index][1], states[index])
        latest[node] = value
    output = graph.output_node()
    output.args = ((output.args[0], carried),)
    return graph


def _layout(node: Node, shape: tuple[int, ...]) -> Layout:
    return Layout(batch_axis(node) or 0, len(shape) == node.meta["val"].ndim, shape)


def _places(nodes: Mapping[Site, Node]) -> dict[Site, tuple[Node, Layout]]:
    """A node for each site, made where its attention forms no map or it is one use of a value."""
    places, unfused = {}, dict[Node, tuple[Node, Node]]()
    for site, node in nodes.items():
        layout = _layout(node, site.shape)
        if site.operand is not None:
            with node.graph.inserting_before(node):
                alias = node.graph.call_function(same, (node.args[site.operand],))
            node.update_arg(site.operand, alias)
            node = alias
        elif site.kind in _IN_ATTENTION and (node in unfused or operator_name(node) == FUSED_ATTENTION):
            unfused[node] = unfused.get(node) or unfuse(node)
            node = unfused[node][_IN_ATTENTION.index(site.kind)]
        elif site.kind in _IN_ATTENTION and site.operator == LINEAR_ATTENTION:
            unfused[node] = regroup(node)
            node = unfused[node][_IN_ATTENTION.index(site.kind)]
        places[site] = node, layout
    return places


def _twin(inside: list[Node], site: Site, rule: TwinRule) -> Node:
    """Copy a branch, with both versions fed from one fork, and return the copy's last node."""
    graph = inside[0].graph
    dependent = image_dependent(graph)

    def entries() -> set[Node]:
        return {source for node in inside for source in node.all_input_nodes} & dependent - set(inside)

    if len(entries()) > 1:
        inside = inside[1:]  # A dense layer begins by joining its inputs.
    require(len(entries()) == 1, f"The branch in {site.module} has several inputs, so it cannot run twice.")
    (entry,) = entries()
    with graph.inserting_before(inside[0]):
        constants = add_constant(graph, rule), add_constant(graph, _layout(entry, image_share(entry)))
        both = graph.call_function(fork, (entry, *constants))
        edited, true = (graph.call_function(getitem, (both, index)) for index in range(2))
    copies = {entry: true}
    with graph.inserting_before(inside[-1]):
        for node in inside:
            copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
            node.replace_input_with(entry, edited)
    return copies[inside[-1]]


def _join(value: Node, twin: Node) -> Node:
    users = list(value.users)
    with value.graph.inserting_after(value):
        joined = value.graph.call_function(leave_operator, (value, twin))
    for user in users:
        user.replace_input_with(value, joined)
    return joined


def _edit(value: Node, layout: Layout, rule: Rule, state: Node) -> tuple[Node, Node]:
    graph, users = value.graph, list(value.users)
    with graph.inserting_before(value.next):
        both = graph.call_function(
            apply_rule, (add_constant(graph, rule), add_constant(graph, layout), value, state)
        )
        edited, carried = (graph.call_function(getitem, (both, index)) for index in range(2))
    for user in users:
        user.replace_input_with(value, edited)
    return edited, carried


def _reroute(
    node: Node, is_operator: bool, layout: Layout, rules: tuple[Rule, ...], states: tuple[Node, ...]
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
            if shortcuts_of(rules[0]).replaces_gradient:
                source = graph.call_function(torch.detach, (source,))
            node.update_arg(operand, source)
    if is_operator:
        with graph.inserting_after(node):
            result = graph.call_function(leave_operator, (node, tap))
    for user in users:
        user.replace_input_with(node, result)
    return result
