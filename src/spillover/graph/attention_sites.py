"""Find attention: its map, the scores behind it, and the projections that feed it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from torch.fx import Node

from spillover.core.sites import Kind, Site
from spillover.graph.attention import FUSED_ATTENTION, LINEAR_ATTENTION
from spillover.graph.dataflow import Dataflow, innermost_module, site_at
from spillover.graph.layers import layer_of
from spillover.graph.nodes import arguments, is_tensor, operator_name, shape_for_one_image

_PLAIN_PRODUCTS = {"matmul", "bmm"}
_PRODUCTS = {*_PLAIN_PRODUCTS, "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}


def attention_sites(flow: Dataflow) -> Iterator[tuple[Node, Site]]:
    indices, claimed = count(), set[Node]()
    for node in flow.nodes:
        if operator_name(node) == FUSED_ATTENTION:
            operands = [arguments(node)[name] for name in ("query", "key", "value")]
            yield from _unformed(node, operands[2])
        elif operator_name(node) in _SOFTMAXES:
            product = _product_behind(flow, node)
            if not (found := _use_of_scores(flow, node) if product else _use_of_weights(flow, node)):
                flow.leave_out("softmax", node)
                continue
            attention, use = found
            claimed.add(use)
            if product:
                flow.scoring |= flow.lineage[node] & ~flow.lineage[product]
            # Where heads are mixed after the softmax, as in CaiT, published rules edit the mixed map.
            is_mixed = flow.lineage[attention] & ~flow.lineage[node] & flow.layers
            scores = attention if is_mixed else flow.inputs(node)[0]
            yield site_at(Kind.ATTENTION_SCORES, scores, module=innermost_module(node))
            yield site_at(Kind.ATTENTION_MAP, attention, module=innermost_module(node))
            values = [source for source in flow.inputs(use) if source is not attention]
            operands = [*flow.inputs(product or node), *values]
        elif _is_linear_attention(flow, node) and claimed.isdisjoint([node, *flow.inputs(node)]):
            query, summary = flow.inputs(node)
            operands = [query, *flow.inputs(summary)]
            yield from _unformed(node, operands[2], LINEAR_ATTENTION)
        else:
            continue
        yield from _projections(flow, operands, next(indices))


def _unformed(result: Node, value: Node, operator: str = "") -> Iterator[tuple[Node, Site]]:
    """The sites of a map that exists only once a rule asks for it."""
    _, site = site_at(Kind.ATTENTION_MAP, result, operator=operator)
    site = replace(site, shape=(*site.shape[:-1], int(value.meta["val"].shape[-2])))
    yield result, replace(site, kind=Kind.ATTENTION_SCORES)
    yield result, site


def _multiplies_images(flow: Dataflow, node: Node, operators: set[str] = _PRODUCTS) -> bool:
    return operator_name(node) in operators and len(flow.inputs(node)) == 2


def _is_linear_attention(flow: Dataflow, node: Node) -> bool:
    """Queries times a summary, which is keys times values."""
    return all(_multiplies_images(flow, each, _PLAIN_PRODUCTS) for each in [node, *flow.inputs(node)[-1:]])


def _product_behind(flow: Dataflow, softmax: Node) -> Node | None:
    """Queries times keys, looking past any position terms that were made from the image and added."""
    waiting, seen = [(softmax, False)], set[Node]()
    while waiting:
        node, past_layer = waiting.pop()
        if _multiplies_images(flow, node):
            return node
        inputs = flow.inputs(node)
        if len(inputs) > 1:
            # Behind a layer, values that meet are the model's trunk and no longer scores.
            inputs = [each for each in inputs if not past_layer and _size(each) == _size(softmax)]
        waiting += [(each, past_layer or bool(layer_of(node))) for each in inputs[::-1] if each not in seen]
        seen.update(inputs)
    return None


def _size(node: Node) -> int:
    return math.prod(shape_for_one_image(node)) if is_tensor(node) else 0


def _use_of_scores(flow: Dataflow, softmax: Node) -> tuple[Node, Node] | None:
    """The map, after whatever is done to the softmax, and the product in which it meets the values."""
    derived = {softmax}
    for node in flow.nodes[flow.nodes.index(softmax) + 1 :]:
        if operands := derived.intersection(node.all_input_nodes):
            if _multiplies_images(flow, node):
                return (operands.pop(), node) if len(operands) == 1 else None
            derived.add(node)
    return None


def _use_of_weights(flow: Dataflow, softmax: Node) -> tuple[Node, Node] | None:
    """The same for a softmax of something else than a product. It must go straight to averaging values."""
    weights = softmax
    while len(users := flow.users(weights)) == 1 and not layer_of(users[0]):
        (user,) = users
        if _multiplies_images(flow, user) or (weights is softmax and _averages_tokens(flow, softmax, user)):
            return weights, user
        if len(flow.inputs(user)) > 1:
            break
        weights = user
    return None


def _averages_tokens(flow: Dataflow, softmax: Node, product: Node) -> bool:
    """A sum along the last axis. Along another, it chooses among parallel paths, as in SKNet."""
    totals, last = flow.users(product), (-1, softmax.meta["val"].ndim - 1)
    return (
        _multiplies_images(flow, product, {"mul"})
        and [operator_name(total) for total in totals] == ["sum"]
        and arguments(softmax)["dim"] in last
        and list(arguments(totals[0]).get("dim") or ()) in ([axis] for axis in last)
    )


def _projections(flow: Dataflow, operands: Sequence[Node], attention: int) -> Iterator[tuple[Node, Site]]:
    for layer in dict.fromkeys(filter(None, map(flow.last_layer, operands))):
        is_convolution = bool(flow.bits([layer]) & flow.convolutions)
        yield site_at(Kind.QKV, layer, owner=attention, channels_first=is_convolution)
