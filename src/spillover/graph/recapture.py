"""Graphs of a model that is being trained. It is exported once, and each graph takes its current weights."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph

from spillover.core.errors import raise_resource_error
from spillover.graph import capture as steps
from spillover.graph.layers import gather_layers
from spillover.graph.program import Program

# Folding batch norm rounds otherwise, by far less than this.
_TOLERANCE = 1e-3


class Recapture:
    """Called as `capture` is. A model that has changed in more than its tensors is exported again."""

    def __init__(self) -> None:
        self._exported: ExportedProgram | None = None
        self._layers = ""

    def __call__(self, model: nn.Module, example: Tensor, name: str) -> Graph:
        layers = repr(model)
        if layers == self._layers and (graph := _tried(lambda: self._refilled(model, example))):
            return graph
        self._exported, self._layers = None, layers
        # Where the short way fails, the usual one says why.
        return _tried(lambda: self._afresh(model, example)) or steps.capture(model, example, name)

    def _afresh(self, model: nn.Module, example: Tensor) -> Graph | None:
        with steps.quiet():
            exported = steps._export(model, example)
            if not steps._remove_mutation(steps._own_graph(exported)):
                exported = exported.run_decompositions({})
        graph = _graph_of(exported)
        if steps._differences(model, Program(graph), example):
            return None
        self._exported = exported
        return graph

    @torch.no_grad()
    def _refilled(self, model: nn.Module, example: Tensor) -> Graph | None:
        if self._exported is None:
            return None
        for stored in (self._exported.state_dict, self._exported.constants):
            for name in stored:
                # A tensor that the forward pass itself makes belongs to no module.
                with suppress(AttributeError):
                    stored[name] = attrgetter(name)(model)
        graph = _graph_of(self._exported)
        expected, found = model(example.clone()), Program(graph)(example.clone(), [])[0]
        return graph if (expected - found).norm() <= _TOLERANCE * expected.norm() else None


def _graph_of(exported: ExportedProgram) -> Graph:
    graph = steps._own_graph(exported)
    steps._remove_mutation(graph)
    steps._simplify(graph)
    gather_layers(graph)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    return graph


def _tried(make: Callable[[], Graph | None]) -> Graph | None:
    try:
        return make()
    except Exception as error:
        raise_resource_error(error)
        return None
