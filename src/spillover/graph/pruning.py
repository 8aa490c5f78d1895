"""Take out of a rewritten graph the work that cannot change its outputs or their gradient."""

import math
from dataclasses import replace
from itertools import groupby
from operator import getitem
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from spillover.core.shortcuts import Shortcuts, shortcuts_of
from spillover.graph.costs import layer_cost
from spillover.graph.junctions import apply_rule, enter_operator, leave_operator, reroute_value, same
from spillover.graph.layers import layer_of, run_layer
from spillover.graph.nodes import (
    add_constant,
    arguments,
    batch_axis,
    fold_if_constant,
    image_dependent,
    is_tensor,
    operator_name,
    shape_for_one_image,
    value_of,
)

aten = torch.ops.aten
# These treat each token alone, and stay finite on a token of zeros.
_BY_TOKEN = {"add", "mul", "gelu", "relu", "silu", "sigmoid", "clone", "alias", "contiguous"}
# A changed layer makes its block compile apart from the others, which a small one does not repay.
_LEAST_SHARE = 0.01


def prune(graph: Graph) -> Graph:
    """It edits the graph in place."""
    _fold_views(graph)
    _split_projections(graph)
    _keep_to_first_tokens(graph)
    return graph


def _fold_views(graph: Graph) -> None:
    """Capture leaves what follows a constant's view, such as a table of position biases, to every pass."""
    for node in list(filter(operator_name, graph.nodes)):
        fold_if_constant(node)
        if not node.users:
            graph.erase_node(node)


def _promises(node: Node) -> list[Shortcuts]:
    """Of the rules that act at this node."""
    if node.target is apply_rule:
        return [shortcuts_of(value_of(node.args[0]))]
    is_chain = node.target in (reroute_value, enter_operator)
    return [shortcuts_of(rule) for rule in value_of(node.args[1])] if is_chain else []


def _split_projections(graph: Graph) -> None:
    """One layer often makes queries, keys and values. Where only some get a gradient, it becomes two."""
    dependent, reached = image_dependent(graph), {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in reached and not any(promise.cuts_gradient for promise in _promises(node)):
            reached.update(dependent.intersection(node.all_input_nodes))
    for node in list(graph.nodes):
        if found := _parts_of(node):
            live = {index for leaf, index in found.parts.items() if leaf in reached}
            if 0 < len(live) < found.count:
                _split(node, found, live)


class _Parts(NamedTuple):
    """A layer's channels are reshaped into `count` parts, which the permutation moves to `axis`."""

    reshape: Node
    permute: Node
    axis: int
    count: int  # type: ignore[assignment]
    parts: dict[Node, int]


def _only_user(node: Node | None, operator: str) -> Node | None:
    users = list(node.users) if node else []
    return users[0] if len(users) == 1 and operator_name(users[0]) == operator else None


def _parts_of(node: Node) -> _Parts | None:
    layer, reshape = layer_of(node), _only_user(node, "reshape")
    if not (layer and not layer.window and reshape and (permute := _only_user(reshape, "permute"))):
        return None
    *leading, _ = shape_for_one_image(node)
    shape = shape_for_one_image(reshape)
    if list(shape[: len(leading)]) != leading or len(shape) == len(leading):
        return None
    count, order = shape[len(leading)], [each % len(shape) for each in arguments(permute)["dims"]]
    axis, parts = order.index(len(leading)), {}
    for user in permute.users:
        if operator_name(user) not in ("unbind", "select") or arguments(user)["dim"] % len(shape) != axis:
            return None
        for leaf in user.users if operator_name(user) == "unbind" else [user]:
            if not isinstance(index := leaf.args[-1], int):
                return None
            parts[leaf] = index % count
    return _Parts(reshape, permute, axis, count, parts)


def _split(node: Node, found: _Parts, live: set[int]) -> None:
    graph, layer, shape = node.graph, value_of(node.args[0]), list(arguments(found.reshape)["shape"])
    width = len(layer.weight) // found.count
    for is_live, run in groupby(range(found.count), live.__contains__):
        indices = list(run)
        rows = slice(indices[0] * width, (indices[-1] + 1) * width)
        part = replace(
            layer, weight=layer.weight[rows], bias=None if layer.bias is None else layer.bias[rows]
        )
        shape[node.meta["val"].ndim - 1] = len(indices)
        with graph.inserting_before(found.permute):
            source = node.args[1] if is_live else graph.call_function(torch.detach, (node.args[1],))
            made = graph.call_function(run_layer, (add_constant(graph, part), source))
            made.meta = node.meta
            made = graph.call_function(aten.reshape.default, (made, [*shape]))
            made = graph.call_function(aten.permute.default, (made, *found.permute.args[1:]))
            for leaf, index in found.parts.items():
                if index in indices:
                    leaf.target, leaf.args = aten.select.int, (made, found.axis, index - indices[0])
    for spent in (*found.permute.users, found.permute, found.reshape, node):
        graph.erase_node(spent)


class _Need(NamedTuple):
    """Only the first `tokens` have a gradient. Without `values`, nothing reads the others either."""

    tokens: float
    values: bool


_EVERYTHING = _Need(math.inf, True)


def _keep_to_first_tokens(graph: Graph) -> None:
    """A class-token model reads one token in the end, so its last layers need not compute the others."""
    costs = {node: cost.multiplications for node in graph.nodes if (cost := layer_cost(node))}
    needs: dict[Node, _Need] = {}
    for node in reversed(graph.nodes):
        is_carried = node.target is getitem and node.args[1] == 1 and node.args[0].target is apply_rule
        need = _Need(0, False) if is_carried else needs.get(node, _EVERYTHING)
        for source in node.all_input_nodes:
            wanted, known = _passed_on(node, source, need), needs.get(source, _Need(0, False))
            needs[source] = _Need(max(wanted.tokens, known.tokens), wanted.values or known.values)
        is_large = costs.get(node, 0) > _LEAST_SHARE * sum(costs.values())
        if is_large and _is_linear(node) and need.tokens < shape_for_one_image(node)[1] / 2:
            _narrow(node, need)


def _narrow(node: Node, need: _Need) -> None:
    """The first tokens get a layer of their own, since packed weights suit one size of input."""
    whole, source = node.args
    with node.graph.inserting_before(node):
        narrow = add_constant(node.graph, value_of(whole))
    narrow.meta["few_tokens"] = True
    node.target, node.args = _on_first_tokens, (narrow, whole if need.values else None, source, need.tokens)


def _is_tokens(node: Any) -> bool:
    return is_tensor(node) and node.meta["val"].ndim == 3 and batch_axis(node) == 0


def _is_linear(node: Node) -> bool:
    return _is_tokens(node) and (layer := layer_of(node)) is not None and layer.window is None


def _passed_on(node: Node, source: Node, need: _Need) -> _Need:
    """What `node` needs of `source`. Any need but everything is of a (batch, token, channel) tensor."""
    name = operator_name(node)
    if name == "slice" and _is_tokens(source) and arguments(node)["dim"] == 0:
        return need
    if name in ("select", "slice") and _is_tokens(source) and (given := arguments(node))["dim"] in (1, -2):
        end = given["end"] if name == "slice" else isinstance(given["index"], int) and given["index"] + 1
        if isinstance(end, int) and 0 < end < shape_for_one_image(source)[1]:
            return _Need(end, False)
    if promises := _promises(node):
        if need.tokens > min(promise.keeps_to_tokens for promise in promises):
            return _EVERYTHING
        return _Need(need.tokens, need.values or any(promise.reads_all_tokens for promise in promises))
    is_junction = node.target in (same, leave_operator) or (node.target is getitem and _promises(source))
    is_broadcast = (
        is_tensor(source) and is_tensor(node) and shape_for_one_image(source) != shape_for_one_image(node)
    )
    is_by_token = (name in _BY_TOKEN and not is_broadcast) or (
        name == "layer_norm" and len(arguments(node)["normalized_shape"]) == 1 and arguments(node)["eps"] > 0
    )
    return need if is_junction or is_by_token or _is_linear(node) else _EVERYTHING


def _on_first_tokens(layer: Any, for_the_rest: Any, tokens: Tensor, count: int) -> Tensor:
    first = layer(tokens[:, :count])
    if for_the_rest is None:
        return F.pad(first, (0, 0, 0, tokens.shape[1] - count))
    return torch.cat([first, for_the_rest(tokens[:, count:].detach())], 1)
