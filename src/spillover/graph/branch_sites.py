"""Find residual and dense branches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from torch.fx import Node

from spillover.core.sites import Kind, Site
from spillover.graph.dataflow import Dataflow, innermost_module, site_at
from spillover.graph.nodes import batch_axis, is_constant, is_tensor, operator_name

_MIXERS = {"avg_pool2d", "max_pool2d", "layer_norm", "group_norm", "rms_norm"}


def branch_sites(flow: Dataflow, attention: int) -> Iterator[tuple[Node, Site]]:
    """`attention` is the set of attention maps. A branch's last node lists the rest in `meta["inside"]`."""
    seen: set[Node] = set()
    follows_attention = False
    for node in flow.nodes:
        name = operator_name(node)
        found = _added(flow, node) if name == "add" else _appended(flow, node, attention)
        if found is None or found[0] in seen:
            continue
        branch, inside = found
        seen.add(branch)
        branch.meta["inside"] = flow.members(inside)
        layers = inside & flow.layers
        channels_first = (
            bool(flow.convolutions >> (layers.bit_length() - 1) & 1)
            if layers
            else flow.has_channels_first(node)
        )
        _, site = site_at(Kind.BRANCH, branch, module=innermost_module(node), operator=name)
        site = replace(site, channels_first=channels_first and len(site.shape) == 3)
        yield branch, site
        if inside & attention:
            yield branch, replace(site, kind=Kind.ATTENTION_OUTPUT)
        elif name == "add" and layers.bit_count() > 1 and (follows_attention or not inside & flow.spatial):
            yield branch, replace(site, kind=Kind.MLP_OUTPUT)
        if name == "add":
            operand = int(node.args[0] is branch)
            yield site_at(Kind.SKIP, node, operand=operand, channels_first=flow.has_channels_first(node))
        follows_attention = bool(inside & attention)


def _added(flow: Dataflow, node: Node) -> tuple[Node, int] | None:
    """The residual branch of a sum, and the nodes inside it."""
    sides = [side for side in node.args[:2] if isinstance(side, Node) and batch_axis(side) is not None]
    if len(sides) < 2 or flow.bits([node]) & flow.scoring:
        return None
    for skip, branch in (sides, sides[::-1]):
        inside = flow.lineage[branch] & ~flow.lineage[skip]
        shortcut = flow.lineage[skip] & ~flow.lineage[branch]
        # A class token that starts out constant is a skip path too, if the branch reads it.
        is_skip = skip in flow.dependent or flow.lineage[branch] & flow.bits([skip])
        depth, skip_depth = (inside & flow.layers).bit_count(), (shortcut & flow.layers).bit_count()
        if is_skip and skip_depth <= 1 and depth > skip_depth:
            return branch, inside
        if is_skip and not depth and _is_token_mixer(flow, inside) and _is_arithmetic(flow, shortcut):
            return branch, inside
    # Terms of one formula, such as a rotary embedding or ConvNeXt V2's response norm, are no paths.
    is_formula = _is_arithmetic(flow, flow.lineage[sides[0]] ^ flow.lineage[sides[1]])
    if flow.dependent.issuperset(sides) and not is_formula:
        flow.leave_out("sum", node)
    return None


def _is_arithmetic(flow: Dataflow, nodes: int) -> bool:
    return not nodes & flow.layers and all(operator_name(node) not in _MIXERS for node in flow.members(nodes))


def _is_token_mixer(flow: Dataflow, nodes: int) -> bool:
    """A branch without a layer, as in PoolFormer. Weights tell it from a bare pool beside the identity."""
    others = {source for node in flow.members(nodes) for source in node.all_input_nodes} - flow.dependent
    return not _is_arithmetic(flow, nodes) and any(is_constant(each) or is_tensor(each) for each in others)


def _appended(flow: Dataflow, node: Node, attention: int) -> tuple[Node, int] | None:
    """A dense layer: features computed from all the others that they are joined to."""
    if operator_name(node) not in ("cat", "concat"):
        return None
    parts = sorted(flow.inputs(node), key=flow.position.__getitem__)
    if len(parts) < 2 or flow.bits(parts) & ~flow.lineage[parts[-1]]:
        return None
    inside = flow.lineage[parts[-1]] & ~reduce(or_, (flow.lineage[part] for part in parts[:-1]))
    return (parts[-1], inside) if inside & flow.layers and not inside & attention else None
