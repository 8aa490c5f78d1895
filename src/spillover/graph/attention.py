"""Spell out fused and linear attention, which never form their map. The fused has no second derivative."""

import torch
from torch import Tensor
from torch.fx import Node

from spillover.graph.junctions import same
from spillover.graph.nodes import arguments

FUSED_ATTENTION = "scaled_dot_product_attention"
# The `operator` of the sites in linear attention.
LINEAR_ATTENTION = "linear"


def unfuse(node: Node) -> tuple[Node, Node]:
    """Split a fused attention node, and return the nodes that compute the scores and the map."""
    given = arguments(node)
    with node.graph.inserting_before(node):
        inputs = tuple(given[name] for name in ("query", "key", "attn_mask", "is_causal", "scale"))
        scores = node.graph.call_function(attention_scores, inputs)
        attention = node.graph.call_function(torch.softmax, (scores, -1))
    node.target, node.args, node.kwargs = attend, (attention, given["value"]), {}
    return scores, attention


def regroup(node: Node) -> tuple[Node, Node]:
    """Turn `query @ (keys @ value)` into `(query @ keys) @ value`, and return the scores and the map."""
    query, summary = node.all_input_nodes
    keys, value = summary.args
    with node.graph.inserting_before(node):
        scores = node.graph.call_function(torch.matmul, (query, keys))
        attention = node.graph.call_function(same, (scores,))
    node.args = attention, value
    return scores, attention


def attention_scores(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ _for_heads(key, query).mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores


def attend(attention: Tensor, value: Tensor) -> Tensor:
    return attention @ _for_heads(value, attention)


def _for_heads(shared: Tensor, like: Tensor) -> Tensor:
    """Grouped-query attention shares each key and value among several heads."""
    repeats = like.shape[-3] // shared.shape[-3]
    return shared.repeat_interleave(repeats, -3) if repeats > 1 else shared
