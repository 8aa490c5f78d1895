"""Forms of arithmetic that compile to fast CPU code."""

import torch
from torch import Tensor

# Where the fraction below reaches 1.
_SATURATED = 4.9717868


def computed_once(values: Tensor) -> Tensor:
    """For a few numbers that scale many. The compiler would repeat their formula in its innermost loop."""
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
