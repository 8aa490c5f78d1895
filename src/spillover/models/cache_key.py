"""Everything besides its identity that decides a network's graph and gradient."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from spillover.core.errors import raise_resource_error
from spillover.core.files import short_hash
from spillover.models.tracing import seeded

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@torch.enable_grad()
def cache_key(network: nn.Module, inputs: Tensor) -> str | None:
    """None where code of its own may run in the backward pass. Only trying that shows what it does."""
    modules = dict(network.named_modules(remove_duplicate=False))
    everywhere = (getattr(nn.modules.module, f"_global{name}") for name in _HOOKS)
    if any(everywhere) or any(getattr(module, name) for module in modules.values() for name in _HOOKS):
        return None
    try:
        with seeded(0), _HookWatch() as watch:
            outputs = network(inputs.clone().requires_grad_())
    except Exception as error:
        raise_resource_error(error)
        return None
    if watch.saw_one or not (backward := _backward_pass(outputs)):
        return None
    classes = {base for module in modules.values() for base in type(module).__mro__}
    libraries = sorted({each.__module__.partition(".")[0] for each in classes})
    versions = [str(getattr(sys.modules.get(name), "__version__", "")) for name in libraries]
    settings = [
        (path, type(module).__qualname__, [item for item in vars(module).items() if _is_plain(item[1])])
        for path, module in modules.items()
    ]
    return short_hash((backward, settings, libraries, versions, sys.version, _own_source()))


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


class _HookWatch(torch.overrides.TorchFunctionMode):
    """A hook goes on a tensor, or on its `grad_fn`."""

    saw_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = {getattr(each, "__name__", "") for each in (func, getattr(func, "__self__", None))}
        self.saw_one |= not names.isdisjoint({"register_hook", "grad_fn"})
        return func(*args, **(kwargs or {}))


def _backward_pass(outputs: Tensor) -> list[object] | None:
    """Its steps, and which follow which. None if one of them is written in Python."""
    steps, numbers, found = [outputs.grad_fn], {outputs.grad_fn: 0}, list[object]()
    for step in steps:
        if isinstance(step, BackwardCFunction):
            return None
        following = [each for each, _ in step.next_functions] if step else []
        for each in following:
            if each not in numbers:
                numbers[each] = len(steps)
                steps.append(each)
        found.append((type(step).__name__, [numbers[each] for each in following]))
    return found


@cache
def _own_source() -> str:
    """An edited checkout keeps its version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
