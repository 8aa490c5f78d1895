"""What sites a model should have, counted from an eager pass and its autograd graph, not from a capture."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

_SUMS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum"}
_FUSED = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_LAYERS = {"linear", "conv1d", "conv2d", "lstm", "multi_head_attention_forward"}
# A softmax over no more than this chooses among parallel paths, as in SKNet and ResNeSt.
_MOST_PATHS = 4


@dataclass
class Expected:
    """Each is counted by the module that it happens in."""

    attention: Counter[nn.Module]
    residual: Counter[nn.Module]


def expected_sites(model: nn.Module, side: int) -> Expected:
    """Attention is a softmax, a fused call, or else a module's call that multiplies two image-made matrices.

    A residual sum adds two values of one shape. Since they parted, one has been through more layers than the
    other, which has had one at most. Without layers, one has been normalised, or is its block's input pooled.
    """
    watch, hooks = _Watch(), []
    for module in model.requires_grad_(False).eval().modules():
        hooks += [module.register_forward_pre_hook(watch.enter), module.register_forward_hook(watch.leave)]
    # With frozen weights, needing a gradient means depending on the image.
    with watch:
        outputs = model(torch.rand(2, 3, side, side, requires_grad=True) * 1)
    for hook in hooks:
        hook.remove()
    used = _ancestors((outputs if isinstance(outputs, Tensor) else outputs[0]).grad_fn)
    attention, residual = (
        Counter(module for node, module in found.items() if node in used)
        for found in (watch.attention, watch.residual)
    )
    return Expected(attention, residual)


@dataclass
class _Call:
    module: nn.Module
    inputs: list[Node]
    products: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)
    has_softmax: bool = False


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.layers: set[Node] = set()
        self.attention: dict[Node, nn.Module] = {}
        self.residual: dict[Node, nn.Module] = {}

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self.calls.append(_Call(module, [each.grad_fn for each in inputs if _is_live(each)]))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        call = self.calls.pop()
        self.residual |= dict.fromkeys(call.sums, module)
        if call.products and not call.has_softmax:
            self.attention[call.products[-1]] = module
        if call.has_softmax and isinstance(module, nn.Softmax):
            self.calls[-1].has_softmax = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        live = [each for each in (*args, *(kwargs or {}).values()) if _is_live(each)]
        # Judged first, because a sum in place changes its operand's history.
        skips = name in _SUMS and len(live) == 2 and live[0].shape == live[1].shape and self._skips(*live)
        result = func(*args, **(kwargs or {}))
        made = result[0] if isinstance(result, tuple) and result else result
        if not (live and self.calls and _is_live(made)):
            return result
        call, node = self.calls[-1], made.grad_fn
        if name in _LAYERS:
            self.layers.add(node)
        if skips:
            call.sums.append(node)
        elif name in _PRODUCTS and len(live) > 1:
            call.products.append(node)
        elif name in _FUSED or (name == "softmax" and made.numel() > (_MOST_PATHS + 0.5) * made.sum()):
            # Sums on the way to a softmax add position terms to the scores.
            call.has_softmax, call.sums = True, []
            self.attention[node] = call.module
        return result

    def _skips(self, first: Tensor, second: Tensor) -> bool:
        one, other = _ancestors(first.grad_fn), _ancestors(second.grad_fn)
        short, long = sorted((one - other, other - one), key=lambda own: (len(own & self.layers), len(own)))
        if more := len(long & self.layers):
            return len(short & self.layers) < min(more, 2)
        steps = " ".join(node.name() for node in long)
        adds_input = first.grad_fn in self.calls[-1].inputs or second.grad_fn in self.calls[-1].inputs
        return "LayerNorm" in steps or "GroupNorm" in steps or ("Pool" in steps and adds_input)


def _is_live(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _ancestors(node: Node) -> set[Node]:
    found, waiting = {node}, [node]
    while waiting:
        fresh = {parent for parent, _ in waiting.pop().next_functions if parent} - found
        found |= fresh
        waiting += fresh
    return found
