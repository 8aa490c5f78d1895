"""Frozen layers that run on packed kernels in both directions.

A frozen layer is a fixed linear map, so its backward pass needs nothing saved and is itself a convolution.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.compiled import computed_once, opaque
from spillover.core.sites import Window
from spillover.graph.layers import Layer

MakeKernel = Callable[[Tensor, Window], Callable[..., Tensor]]
_LANES = 16


def supports(layer: Layer) -> bool:
    window = layer.window
    if window is None:
        return layer.weight.ndim == 2
    return all(
        pad <= step * (size - 1)
        for pad, step, size in zip(window.padding, window.dilation, window.kernel, strict=True)
    )


class FastLayer:
    """Stands in for a `Layer`. Without `backward`, it only predicts, and holds half the weights."""

    def __init__(self, layer: Layer, make_kernel: MakeKernel, backward: bool) -> None:
        self.is_linear = layer.window is None
        weight = layer.weight[:, :, None, None] if layer.window is None else layer.weight
        window = layer.window or Window((1, 1))
        # A strided 1x1 convolution is a plain one on a subset of the pixels.
        self.subset = window.stride if window.kernel == (1, 1) and window.padding == (0, 0) else (1, 1)
        if self.subset != (1, 1):
            window = Window((1, 1), groups=window.groups)
        self.kernel = make_kernel(weight, window)
        self.adjoint = _Adjoint(weight, window, make_kernel) if backward else None
        self.bias = layer.bias

    def __call__(self, values: Tensor) -> Tensor:
        if self.is_linear:
            return self._apply(values.reshape(1, -1, 1, values.shape[-1])).reshape(*values.shape[:-1], -1)
        pixels = values.permute(0, 2, 3, 1)
        if self.subset != (1, 1):
            pixels = pixels[:, :: self.subset[0], :: self.subset[1]]
        return self._apply(pixels).permute(0, 3, 1, 2)

    def _apply(self, pixels: Tensor) -> Tensor:
        return _Forward.apply(pixels, self) if pixels.requires_grad else self.kernel(pixels, self.bias)


class _Adjoint:
    """The input gradient of a convolution, as a convolution of stride 1.

    With a stride, each offset within a stride's cell gets its own output channels, which are then
    interleaved. That also fills the vector lanes that a three-channel stem would leave idle. Grouped
    and dilated convolutions spread the gradient out with zeros instead.
    """

    def __init__(self, weight: Tensor, window: Window, make_kernel: MakeKernel) -> None:
        self.window = window
        (rows, columns), (height, width) = window.stride, window.kernel
        self.interleaves = window.stride != (1, 1) and window.groups == 1 and window.dilation == (1, 1)
        if not self.interleaves:
            flipped = weight.unflatten(0, (window.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
            reach = window.dilation[0] * (height - 1), window.dilation[1] * (width - 1)
            padding = reach[0] - window.padding[0], reach[1] - window.padding[1]
            self.kernel = make_kernel(
                flipped, Window(window.kernel, (1, 1), padding, window.dilation, window.groups)
            )
            return
        cells = (
            F.pad(weight, (0, -width % columns, 0, -height % rows))
            .unflatten(3, (-1, columns))
            .unflatten(2, (-1, rows))
        )
        flipped = cells.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
        taps = flipped.shape[2], flipped.shape[3]
        self.kernel = make_kernel(flipped, Window(taps, padding=(taps[0] - 1, taps[1] - 1)))

    def __call__(self, gradient: Tensor, height: int, width: int) -> Tensor:
        # An int8 kernel reads it twice, and a rule's formula costs more than a store.
        gradient = computed_once(gradient)
        if self.window.stride == (1, 1):
            return self.kernel(gradient)
        if not self.interleaves:
            size = replace(self.window, stride=(1, 1)).output_size(height, width)
            spread = gradient.new_zeros(len(gradient), *size, gradient.shape[3])
            spread[:, :: self.window.stride[0], :: self.window.stride[1]] = gradient
            return self.kernel(spread)
        cells = self.kernel(gradient)
        # Compiled code moves an image's few channels one pixel at a time.
        is_thin = torch.compiler.is_compiling() and cells.shape[3] < _LANES
        interleave = torch.ops.spillover.interleave if is_thin else _interleave
        return interleave(cells, [*self.window.stride], [*self.window.padding], height, width)


@opaque("interleave")
def _interleave(cells: Tensor, stride: list[int], padding: list[int], height: int, width: int) -> Tensor:
    pixels = cells.unflatten(3, (*stride, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    top, left = padding
    return F.pad(pixels, (0, 0, -left, left + width - pixels.shape[2], -top, top + height - pixels.shape[1]))


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pixels: Tensor, layer: FastLayer) -> Tensor:
        context.layer, context.size = layer, (pixels.shape[1], pixels.shape[2])
        # The GELU before a linear layer costs too much to compute for both of an int8 kernel's reads.
        return layer.kernel(computed_once(pixels) if layer.is_linear else pixels, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            return _Backward.apply(gradient, context.layer, *context.size), None
        return context.layer.adjoint(gradient, *context.size), None


class _Backward(torch.autograd.Function):
    """The backward pass as a differentiable step, for the gradient search."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, layer: Any, height: int, width: int) -> Tensor:
        context.layer = layer
        return layer.adjoint(gradient, height, width)

    @staticmethod
    def backward(context: Any, pixels: Tensor) -> tuple[Tensor | None, ...]:
        return context.layer.kernel(pixels), None, None, None
