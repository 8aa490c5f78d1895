"""Forms of arithmetic that compile to fast CPU code."""

from collections.abc import Callable

import torch
from torch import Tensor

# Where the fraction below reaches 1.
_SATURATED = 4.9717868
_library = torch.library.Library("spillover", "FRAGMENT")


def opaque[Function: Callable[..., object]](name: str) -> Callable[[Function], Function]:
    """Offer a function as `torch.ops.spillover.NAME`, which the compiler leaves to torch's own kernels."""

    def register(function: Function) -> Function:
        _library.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
        _library.impl(name, function, "CPU")
        torch.library.register_fake(f"spillover::{name}", function, lib=_library)
        return function

    return register


def computed_once(values: Tensor) -> Tensor:
    """Store them in their axes' order. The compiler would repeat their formula wherever they are read."""
    if not torch.compiler.is_compiling():
        return values
    # Asking for its strides in a backward pass would have every gradient copied out of channels-last.
    return values.contiguous().view(-1).as_strided((values.numel(),), (1,)).view(values.shape)


def is_compiling_coarsely(values: Tensor) -> bool:
    return torch.compiler.is_compiling() and values.dtype == torch.bfloat16 and values.is_cpu


def rational_sigmoid(values: Tensor) -> Tensor:
    """Lambert's continued fraction for tanh, in fp32. It is within 0.0001, and makes no call to `exp`."""
    half = (0.5 * values.float()).clamp(-_SATURATED, _SATURATED)
    square = half * half
    above = 135135 + square * (17325 + square * (378 + square))
    below = 270270 + square * (124740 + square * (6300 + square * 56))
    return 0.5 + half * above / below
