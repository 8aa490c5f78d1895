"""Graphs of a model that is being trained. It is exported once, and each graph takes its current weights."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.fx import Graph

from spillover.core.errors import raise_resource_error
from spillover.graph.capture import capture, differences, finished, quiet, trace
from spillover.graph.nodes import copy_graph
from spillover.graph.program import Program

# Folding batch norm rounds otherwise, by far less than this.
_TOLERANCE = 1e-3


class Recapture:
    """Called as `capture` is. A model that has changed in more than its tensors is exported again."""

    def __init__(self) -> None:
        self._traced: Graph | None = None
        self._layers = ""

    def __call__(self, model: nn.Module, example: Tensor, name: str) -> Graph:
        layers = repr(model)
        if layers == self._layers and (graph := _tried(lambda: self._refilled(model, example))):
            return graph
        self._traced, self._layers = None, layers
        # Where the short way fails, the usual one says why.
        return _tried(lambda: self._afresh(model, example)) or capture(model, example, name)

    def _afresh(self, model: nn.Module, example: Tensor) -> Graph | None:
        with quiet():
            traced = trace(model, example)
        graph = _with_weights(traced, model)
        if differences(model, Program(graph), example):
            return None
        self._traced = traced
        return graph

    @torch.no_grad()
    def _refilled(self, model: nn.Module, example: Tensor) -> Graph | None:
        if self._traced is None:
            return None
        graph = _with_weights(self._traced, model)
        expected, found = model(example.clone()), Program(graph)(example.clone(), [])[0]
        return graph if (expected - found).norm() <= _TOLERANCE * expected.norm() else None


def _with_weights(traced: Graph, model: nn.Module) -> Graph:
    graph, _ = copy_graph(traced)
    for node in graph.nodes:
        # Some constants are made by the forward pass itself, and belong to no module.
        with suppress(KeyError, AttributeError):
            node.meta["constant"] = attrgetter(node.meta["weight"])(model).detach()
    return finished(graph)


def _tried(make: Callable[[], Graph | None]) -> Graph | None:
    try:
        return make()
    except Exception as error:
        raise_resource_error(error)
        return None
