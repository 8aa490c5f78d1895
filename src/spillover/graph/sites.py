"""Find sites by dataflow. Nothing here knows a model's name."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from torch.fx import Graph, Node

from spillover.core.sites import Kind, Site, SiteMap, Window
from spillover.graph.layers import layer_of, pair
from spillover.graph.nodes import (
    arguments,
    batch_axis,
    image_dependent,
    module_paths,
    operator_name,
    shape_for_one_image,
)

FUSED_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}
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
    flow = _Dataflow(graph)
    found = [*flow.attention_maps, *flow.branches(), *flow.operators(), *flow.module_outputs()]
    counts: Counter[Kind] = Counter()
    nodes = {}
    for node, site in sorted(found, key=lambda item: flow.position[item[0]]):
        nodes[replace(site, index=counts[site.kind])] = node
        counts[site.kind] += 1
    return SiteMap(model, tuple(nodes), tuple(flow.unclassified)), nodes


def _site(kind: Kind, node: Node, **details: object) -> tuple[Node, Site]:
    shape = list(shape_for_one_image(node))
    # A batch axis may hold several rows per image, such as Swin's windows.
    rows = shape.pop(batch_axis(node) or 0)
    site = Site(kind, 0, _innermost_module(node), (rows, *shape) if rows > 1 else tuple(shape))
    return node, replace(site, **details)  # type: ignore[arg-type]


def _innermost_module(node: Node) -> str:
    return (module_paths(node) or [""])[-1]


class _Dataflow:
    """Sets of nodes are integers with one bit per node, which keeps ancestry cheap in deep graphs."""

    def __init__(self, graph: Graph) -> None:
        self.dependent = image_dependent(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.nodes = [node for node in graph.nodes if node in self.dependent and batch_axis(node) is not None]
        self.lineage: dict[Node, int] = {}
        for node in graph.nodes:
            parents = (self.lineage[parent] for parent in node.all_input_nodes)
            self.lineage[node] = reduce(or_, parents, self._bits([node]))
        layers = {node: layer for node in self.nodes if (layer := layer_of(node))}
        self.layers = self._bits(list(layers))
        self.convolutions = self._bits([node for node, layer in layers.items() if layer.window])
        self.spatial = self._bits(
            [node for node, layer in layers.items() if layer.window and layer.window.kernel != (1, 1)]
        )
        self.unclassified: list[str] = []
        self.attention_maps = list(self._attention_maps())
        self.attention = self._bits([node for node, _ in self.attention_maps])

    def _bits(self, nodes: list[Node]) -> int:
        return sum(1 << self.position[node] for node in set(nodes))

    def _inputs(self, node: Node) -> list[Node]:
        return [parent for parent in node.all_input_nodes if parent in self.dependent]

    def _multiplies_images(self, node: Node) -> bool:
        return operator_name(node) in _PRODUCTS and len(self._inputs(node)) == 2

    def _attention_maps(self) -> Iterator[tuple[Node, Site]]:
        for node in self.nodes:
            if operator_name(node) == FUSED_ATTENTION:
                _, site = _site(Kind.ATTENTION_MAP, node)
                keys = int(arguments(node)["value"].meta["val"].shape[-2])
                yield node, replace(site, shape=(*site.shape[:-1], keys))
            elif operator_name(node) in _SOFTMAXES:
                if operand := self._map_behind(node):
                    yield _site(Kind.ATTENTION_MAP, operand, module=_innermost_module(node))
                else:
                    self.unclassified.append(f"softmax in {_innermost_module(node) or 'the top module'}")

    def _map_behind(self, softmax: Node) -> Node | None:
        """The operand that multiplies the values, if this softmax is of a product of queries and keys."""
        scores = softmax
        while len(inputs := self._inputs(scores)) == 1:
            scores = inputs[0]
        if not self._multiplies_images(scores):
            return None
        derived = {softmax}
        for node in self.nodes[self.nodes.index(softmax) + 1 :]:
            if operands := derived.intersection(node.all_input_nodes):
                if self._multiplies_images(node):
                    return operands.pop() if len(operands) == 1 else None
                derived.add(node)
        return None

    def branches(self) -> Iterator[tuple[Node, Site]]:
        seen: set[Node] = set()
        follows_attention = False
        for node in self.nodes:
            name = operator_name(node)
            found = (
                self._added(node)
                if name == "add"
                else self._appended(node)
                if name in ("cat", "concat")
                else None
            )
            if found is None or found[0] in seen:
                continue
            branch, inside = found
            seen.add(branch)
            layers = inside & self.layers
            ends_in_convolution = bool(self.convolutions >> (layers.bit_length() - 1) & 1)
            _, site = _site(Kind.BRANCH, branch, module=_innermost_module(node), operator=name)
            site = replace(site, channels_first=ends_in_convolution and len(site.shape) == 3)
            yield branch, site
            if inside & self.attention:
                yield branch, replace(site, kind=Kind.ATTENTION_OUTPUT)
            elif (
                name == "add" and layers.bit_count() > 1 and (follows_attention or not inside & self.spatial)
            ):
                yield branch, replace(site, kind=Kind.MLP_OUTPUT)
            follows_attention = bool(inside & self.attention)

    def _added(self, node: Node) -> tuple[Node, int] | None:
        """The residual branch of a sum, and the nodes inside it."""
        sides = [side for side in node.args[:2] if isinstance(side, Node) and batch_axis(side) is not None]
        if len(sides) < 2:
            return None
        for skip, branch in (sides, sides[::-1]):
            inside = self.lineage[branch] & ~self.lineage[skip]
            shortcut = self.lineage[skip] & ~self.lineage[branch]
            # A class token that starts out constant is a skip path too, if the branch reads it.
            is_skip = skip in self.dependent or self.lineage[branch] & self._bits([skip])
            depth, skip_depth = (inside & self.layers).bit_count(), (shortcut & self.layers).bit_count()
            if is_skip and skip_depth <= 1 and depth > skip_depth:
                return branch, inside
        if self.dependent.issuperset(sides):
            self.unclassified.append(f"sum in {_innermost_module(node) or 'the top module'}")
        return None

    def _appended(self, node: Node) -> tuple[Node, int] | None:
        """A dense layer: features computed from all the others that they are joined to."""
        parts = sorted(self._inputs(node), key=self.position.__getitem__)
        if len(parts) < 2 or self._bits(parts) & ~self.lineage[parts[-1]]:
            return None
        inside = self.lineage[parts[-1]] & ~reduce(or_, (self.lineage[part] for part in parts[:-1]))
        return (parts[-1], inside) if inside & self.layers and not inside & self.attention else None

    def operators(self) -> Iterator[tuple[Node, Site]]:
        for node in self.nodes:
            name = operator_name(node)
            if (layer := layer_of(node)) and layer.window:
                yield _site(
                    Kind.CONV,
                    node,
                    window=layer.window,
                    weight=layer.weight,
                    gain=layer.gain,
                    channels_first=True,
                )
            elif layer:
                yield _site(Kind.LINEAR, node)
            elif name in _ACTIVATIONS:
                yield _site(Kind.ACTIVATION, node, operator=name)
            elif name == "max_pool2d":
                given = arguments(node)
                sizes = (
                    given["kernel_size"],
                    given["stride"] or given["kernel_size"],
                    given["padding"],
                    given["dilation"],
                )
                window = Window(*map(pair, sizes))  # type: ignore[arg-type]
                yield _site(Kind.MAX_POOL, node, window=window, channels_first=True)

    def module_outputs(self) -> Iterator[tuple[Node, Site]]:
        last = {}
        for node in self.nodes:
            # The stack's keys tell apart the calls of a module that runs more than once.
            for call, (path, _) in node.meta.get("nn_module_stack", {}).items():
                if "." in path:
                    last[call] = node, path.partition(".")[2]
        for node, path in last.values():
            yield _site(Kind.MODULE, node, module=path)
