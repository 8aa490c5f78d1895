"""Find sites by dataflow. Nothing here knows a model's name."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from spillover.core.sites import Kind, Site, SiteMap, Window
from spillover.graph.attention_sites import attention_sites
from spillover.graph.branch_sites import branch_sites
from spillover.graph.dataflow import Dataflow, image_share, site_at
from spillover.graph.layers import layer_of, pair
from spillover.graph.nodes import arguments, operator_name

_ACTIVATIONS = {
    "relu",
    "relu6",
    "hardtanh",
    "leaky_relu",
    "prelu",
    "elu",
    "gelu",
    "silu",
    "mish",
    "hardswish",
}


def find_sites(graph: Graph, model: str) -> tuple[SiteMap, dict[Site, Node]]:
    """The sites of a captured graph, and the node that computes each one."""
    flow = Dataflow(graph)
    found = list(attention_sites(flow))
    found += branch_sites(flow, flow.bits(node for node, site in found if site.kind is Kind.ATTENTION_MAP))
    ends = sorted((node for node, site in found if site.kind is Kind.BRANCH), key=flow.position.__getitem__)
    # A nested branch ends first, and owns its nodes.
    owners = {node: index for index, end in reversed(list(enumerate(ends))) for node in end.meta["inside"]}
    found += [(node, replace(site, owner=owners.get(node))) for node, site in _operators(flow)]
    outputs = list(_module_outputs(flow))
    # Where modules end together, the outermost gives the name.
    found += [*_trunk(flow, dict(sorted(outputs, key=lambda pair: -len(pair[1].module)))), *outputs]
    counts: Counter[Kind] = Counter()
    nodes = {}
    for node, site in sorted(found, key=lambda item: flow.position[item[0]]):
        nodes[replace(site, index=counts[site.kind])] = node
        counts[site.kind] += 1
    return SiteMap(model, tuple(nodes), image_share(flow.nodes[0])[-1], tuple(flow.unclassified)), nodes


def _operators(flow: Dataflow) -> Iterator[tuple[Node, Site]]:
    for node in flow.nodes:
        name = operator_name(node)
        if (layer := layer_of(node)) and layer.window:
            yield site_at(
                Kind.CONV,
                node,
                window=layer.window,
                weight=layer.weight,
                gain=layer.gain,
                channels_first=True,
            )
        elif layer:
            yield site_at(Kind.LINEAR, node)
        elif name in _ACTIVATIONS:
            yield site_at(Kind.PREACTIVATION, node, operator=name, operand=0)
            yield site_at(Kind.ACTIVATION, node, operator=name)
        elif name == "max_pool2d":
            given = arguments(node)
            sizes = given["kernel_size"], given["stride"] or given["kernel_size"]
            window = Window(*map(pair, (*sizes, given["padding"], given["dilation"])))  # type: ignore[arg-type]
            yield site_at(Kind.MAX_POOL, node, window=window, channels_first=True)


def _module_outputs(flow: Dataflow) -> Iterator[tuple[Node, Site]]:
    last = {}
    for node in flow.nodes:
        # The stack's keys tell apart the calls of a module that runs more than once.
        for call, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if "." in path:
                last[call] = node, path.partition(".")[2]
    for node, path in last.values():
        yield site_at(Kind.MODULE, node, module=path, channels_first=flow.has_channels_first(node))


def _trunk(flow: Dataflow, outputs: dict[Node, Site]) -> Iterator[tuple[Node, Site]]:
    """Module outputs that carry everything the model still knows, taken after their activation."""
    read_until = 0
    for node in sorted(flow.dependent, key=flow.position.__getitem__):
        users = flow.users(node)
        is_activated = not all(operator_name(user) in _ACTIVATIONS for user in users)
        if read_until <= flow.position[node] and node in outputs and is_activated and flow.last_layer(node):
            yield node, replace(outputs[node], kind=Kind.TRUNK)
        read_until = max([read_until, *map(flow.position.__getitem__, users)])
