"""Turn a model into a graph without mutation, in which every frozen layer is one node."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from io import StringIO
from itertools import chain
from operator import getitem

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from spillover.core.errors import CaptureError, first_line, raise_resource_error
from spillover.core.numerics import true_fp32
from spillover.graph.encoding import decode, encode
from spillover.graph.layers import gather_layers
from spillover.graph.nodes import (
    Shape,
    add_constant,
    arguments,
    fold_if_constant,
    image_dependent,
    is_constant,
    operator_name,
    value_of,
)
from spillover.graph.program import Program
from spillover.store import cache

aten = torch.ops.aten
# An untrained network's outputs can lie so near the end of fp32's range that no digits are left to compare.
_FAINTEST = 1e-30
# What a branch leaves in a graph. Torch 2.11 reads its condition, but asserts nothing about it.
_DECIDING = ("item", "_assert_scalar")


@true_fp32()
def capture(model: nn.Module, example: Tensor, name: str, key: object = None) -> Graph:
    """Capture `model`, traced on the two images of `example`, and check the copy against it.

    With a `key`, a graph that has passed is kept on disk, and later takes the place of both steps.
    """
    weights = dict(
        chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )
    if content := key and cache.recall(key):
        with suppress(Exception):
            return finished(decode(content, weights))
    try:
        with quiet():
            graph, content = trace(model, example), None
            if key:
                # The graph that is checked and used is the one that a later run will read.
                with suppress(Exception):
                    encoded = encode(graph, weights)
                    graph, content = decode(encoded, weights), encoded
            graph = finished(graph)
        faults = differences(model, Program(graph), example)
    except Exception as error:
        raise_resource_error(error)
        raise CaptureError(f"{name} cannot be captured as a graph ({first_line(error)}).") from error
    if faults:
        raise CaptureError(
            f"The captured graph of {name} gives {faults} than the model does. The usual causes are a custom "
            "autograd.Function, a backward hook, or randomness in the forward pass."
        )
    if content:
        cache.keep(key, content)
    return graph


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back the pages that torch prints about a failure which we handle."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)


def _export(model: nn.Module, example: Tensor) -> ExportedProgram:
    """A branch on constants, as in torchvision's Normalize, can be followed. One on the images cannot."""
    export = partial(torch.export.export, model, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), strict=False)
    try:
        return export()
    except GuardOnDataDependentSymNode:
        with torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True):
            exported = export()
        if any(operator_name(node) in _DECIDING for node in image_dependent(_own_graph(exported))):
            raise
        return exported


def trace(model: nn.Module, example: Tensor) -> Graph:
    exported = _export(model, example)
    graph = _own_graph(exported)
    if not _remove_mutation(graph):
        graph = _own_graph(exported.run_decompositions({}))
    return graph


def finished(graph: Graph) -> Graph:
    _simplify(graph)
    gather_layers(graph)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return graph


def _own_graph(exported: ExportedProgram) -> Graph:
    stored = {**exported.state_dict, **exported.constants}
    targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs}
    graph, twins = Graph(), dict[Node, Node]()
    for node in exported.graph.nodes:
        if node.op == "output":
            graph.output(twins[node.args[0][-1]])
        elif node.op == "get_attr":
            twins[node] = add_constant(graph, getattr(exported.graph_module, node.target))
        elif target := targets.get(node.name):
            twins[node] = add_constant(graph, stored[target].detach())
            twins[node].meta["weight"] = target
        else:
            twins[node] = graph.node_copy(node, twins.__getitem__)
    _open_plain_regions(graph)
    for node in graph.nodes:
        traced = node.meta.pop("val", None)
        if isinstance(traced, Tensor):
            node.meta["val"] = Shape.of(traced)
    return graph


def _open_plain_regions(graph: Graph) -> None:
    """Export makes one opaque node of a region that turns autocast off. Autocast is off here anyway."""
    for node in list(graph.nodes):
        if node.target is not torch.ops.higher_order.wrap_with_autocast or node.args[2]:
            continue
        region, *inputs = node.args[4:]
        body = value_of(region).graph
        if body.find_nodes(op="get_attr") or any(user.target is not getitem for user in node.users):
            continue
        with graph.inserting_before(node):
            results = graph.graph_copy(
                body, dict(zip(body.find_nodes(op="placeholder"), inputs, strict=True))
            )
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
        graph.erase_node(node)


def _remove_mutation(graph: Graph) -> bool:
    """Swap in-place operators for pure ones where nothing else can see the operand. False if any remain.

    Torch's general pass does this for every case, but takes longer than the capture itself.
    """
    for node in graph.nodes:
        name = operator_name(node)
        if not name or not node.target._schema.is_mutable:
            continue
        operand = node.args[0]
        fresh = operator_name(operand) and (
            operand.target._schema.returns[0].alias_info is None or _is_idle_dropout(operand)
        )
        while fresh and _is_idle_dropout(operand) and len(operand.users) == 1:
            operand = operand.args[0]
            fresh = operator_name(operand) and operand.target._schema.returns[0].alias_info is None
        pure = getattr(getattr(aten, name.removesuffix("_"), None), node.target._overloadname, None)
        if not fresh or len(operand.users) > 1 or pure is None or pure is node.target:
            return False
        node.target = pure
    return True


def _is_idle_dropout(node: Node) -> bool:
    return operator_name(node) in ("dropout", "feature_dropout") and not arguments(node)["train"]


def _simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _is_idle_dropout(node):
            node.replace_all_uses_with(node.args[0])
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            # Faster layers return other memory layouts, which a view may not accept.
            node.target = aten.reshape.default
        elif node.target is aten.copy.default and not all(map(is_constant, node.all_input_nodes)):
            node.target, node.args, node.kwargs = _overwritten, node.args[:2], {}
        else:
            fold_if_constant(node)


def _overwritten(target: Tensor, source: Tensor) -> Tensor:
    """What a write to a slice becomes once mutation is gone. Torch's own operator has no derivative."""
    return source.to(target.dtype).expand_as(target)


def differences(model: nn.Module, program: Program, example: Tensor) -> str:
    """Gradients are compared on both images: on one alone, torch's batch norm can get the model's wrong."""
    results = []
    for forward in (model, lambda images: program(images, [])[0]):
        with torch.enable_grad():
            images = example.clone().requires_grad_()
            outputs = forward(images)
            mix = torch.arange(1, outputs.numel() + 1, device=outputs.device).sin().view_as(outputs)
            (gradient,) = torch.autograd.grad((outputs * mix).sum(), images)
        # Export takes it that a batch has several images, but attacks also run on one.
        with torch.no_grad():
            results.append((outputs.detach(), forward(example[:1].clone()), gradient))
    # Rounding flips a few ReLUs and pool winners, so the gradient gets more room than the outputs.
    checks = ("other outputs", 0.01), ("other outputs for one image", 0.01), ("another gradient", 0.1)
    for (what, tolerance), original, copy in zip(checks, *results, strict=True):
        # Scaling first keeps the squares of a faint gradient from underflowing.
        largest = original.abs().max().clamp(min=_FAINTEST)
        if ((original - copy) / largest).norm() > tolerance * (original / largest).norm().clamp(min=1):
            return what
    return ""
