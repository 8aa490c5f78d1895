"""A traced graph as plain JSON. Weights stay in the model, and reading one calls only tensor operators."""

import base64
import operator
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.fx import Graph, Node

from spillover.graph.nodes import Shape, add_constant, is_constant, operator_name, value_of

_ON_SIZES = {
    name: getattr(operator, name)
    for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "ge", "le")
}
_SETTINGS = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}
_TOUCH_FILES = ("from_file", "_print")


def encode(graph: Graph, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """It raises if the graph holds anything that `decode` would not build."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    tensors, nodes = {}, []
    for node, number in numbers.items():
        entry = {
            "op": node.op,
            "shape": node.meta.get("val"),
            "modules": node.meta.get("nn_module_stack", {}),
            "args": _encoded(node.args, numbers),
            "kwargs": {key: _encoded(value, numbers) for key, value in node.kwargs.items()},
        }
        if is_constant(node) and node.meta.get("weight") in weights:
            entry["weight"] = node.meta["weight"]
        elif is_constant(node):
            tensors[str(number)] = value_of(node).cpu().clone(memory_format=torch.contiguous_format)
            entry["device"] = str(value_of(node).device)
        elif node.op == "call_function":
            entry["target"] = str(node.target) if operator_name(node) else node.target.__name__
            if _operator(entry["target"]) is not node.target:
                raise ValueError(f"{node.target} is not known by its name.")
        nodes.append(entry)
    return {"nodes": nodes, "tensors": base64.b64encode(safetensors.torch.save(tensors)).decode()}


def decode(content: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Graph:
    graph, nodes = Graph(), list[Node]()
    tensors = safetensors.torch.load(base64.b64decode(content["tensors"]))
    for number, entry in enumerate(content["nodes"]):
        args = _decoded(entry["args"], nodes)
        kwargs = {key: _decoded(value, nodes) for key, value in entry["kwargs"].items()}
        # Torch writes a keyword into Python source as it is.
        if not all(key.isidentifier() for key in kwargs):
            raise ValueError("A keyword is no name.")
        match entry["op"]:
            case "placeholder":
                node = graph.placeholder("images")
            case "output":
                node = graph.output(*args)
            case "get_attr" if "weight" in entry:
                node = add_constant(graph, weights[entry["weight"]].detach())
            case "get_attr":
                node = add_constant(graph, tensors[str(number)].to(torch.device(entry["device"])))
            case _:
                node = graph.call_function(_operator(entry["target"]), args, kwargs)
        node.meta["nn_module_stack"] = entry["modules"]
        if entry["shape"]:
            node.meta["val"] = Shape(*(tuple(map(int, each)) for each in entry["shape"]))
        nodes.append(node)
    return graph


def _operator(name: str) -> Any:
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    library, packet, overload = name.split(".")
    found = getattr(getattr(torch.ops.aten, packet), overload)
    # TorchScript's built-ins, which include `save`, share the namespace but have no kernels.
    is_kernel = isinstance(found, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(found.name())
    if library != "aten" or packet in _TOUCH_FILES or not is_kernel:
        raise ValueError(f"{name} is no tensor operator.")
    return found


def _encoded(value: Any, numbers: Mapping[Node, int]) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Node():
            return {"node": numbers[value]}
        case list():
            return [_encoded(each, numbers) for each in value]
        case tuple():
            return {"tuple": _encoded(list(value), numbers)}
        case torch.device():
            return {"device": str(value)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"setting": str(value)}
    raise TypeError(f"A {type(value).__name__} cannot be kept.")


def _decoded(value: Any, nodes: list[Node]) -> Any:
    match value:
        case list():
            return [_decoded(each, nodes) for each in value]
        case {"node": number}:
            return nodes[number]
        case {"tuple": items}:
            return tuple(_decoded(items, nodes))
        case {"device": name}:
            return torch.device(name)
        case dict():
            return _SETTINGS[value["setting"]]
    return value
