"""Find attention: its map, the scores behind it, and the projections that feed it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from torch.fx import Node

from spillover.core.sites import Kind, Site
from spillover.graph.attention import FUSED_ATTENTION
from spillover.graph.dataflow import Dataflow, innermost_module, site_at
from spillover.graph.nodes import arguments, operator_name

_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}


def attention_sites(flow: Dataflow) -> Iterator[tuple[Node, Site]]:
    indices = count()
    for node in flow.nodes:
        if operator_name(node) == FUSED_ATTENTION:
            given, (_, site) = arguments(node), site_at(Kind.ATTENTION_MAP, node)
            site = replace(site, shape=(*site.shape[:-1], int(given["value"].meta["val"].shape[-2])))
            yield node, replace(site, kind=Kind.ATTENTION_SCORES)
            yield node, site
            yield from _projections(flow, [given["query"], given["key"], given["value"]], next(indices))
        elif operator_name(node) in _SOFTMAXES:
            if not (found := _map_behind(flow, node)):
                flow.leave_out("softmax", node)
                continue
            attention, operands = found
            # Where heads are mixed after the softmax, as in CaiT, published rules edit the mixed map.
            is_mixed = flow.lineage[attention] & ~flow.lineage[node] & flow.layers
            scores = attention if is_mixed else flow.inputs(node)[0]
            yield site_at(Kind.ATTENTION_SCORES, scores, module=innermost_module(node))
            yield site_at(Kind.ATTENTION_MAP, attention, module=innermost_module(node))
            yield from _projections(flow, operands, next(indices))


def _multiplies_images(flow: Dataflow, node: Node) -> bool:
    return operator_name(node) in _PRODUCTS and len(flow.inputs(node)) == 2


def _map_behind(flow: Dataflow, softmax: Node) -> tuple[Node, list[Node]] | None:
    """If this softmax is of a product: the operand that multiplies the values, and the other operands."""
    scores = softmax
    while len(inputs := flow.inputs(scores)) == 1:
        scores = inputs[0]
    if not _multiplies_images(flow, scores):
        return None
    derived = {softmax}
    for node in flow.nodes[flow.nodes.index(softmax) + 1 :]:
        if operands := derived.intersection(node.all_input_nodes):
            if _multiplies_images(flow, node):
                values = [source for source in flow.inputs(node) if source not in operands]
                return (operands.pop(), [*inputs, *values]) if len(operands) == 1 else None
            derived.add(node)
    return None


def _projections(flow: Dataflow, operands: Sequence[Node], attention: int) -> Iterator[tuple[Node, Site]]:
    for layer in dict.fromkeys(filter(None, map(flow.last_layer, operands))):
        is_convolution = bool(flow.bits([layer]) & flow.convolutions)
        yield site_at(Kind.QKV, layer, owner=attention, channels_first=is_convolution)
