"""oneDNN convolutions with weights packed once, in floating point or int8. Linear layers use them too."""

import weakref
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.compiled import computed_once
from spillover.core.sites import Window

# Only unsigned int8 inputs have fast kernels, and oneDNN's own zero point costs up to half the speed.
# So values are shifted, padding included, and the shift is taken out again through the bias.
_SHIFT = 128

# Packed weights are opaque to the compiler, so compiled code reaches them through a handle.
_packed: weakref.WeakValueDictionary[int, "_Packed"] = weakref.WeakValueDictionary()
_library = torch.library.Library("spillover", "FRAGMENT")
_library.define(
    "convolve(Tensor values, Tensor? bias, Tensor handle, SymInt[] shape, ScalarType dtype) -> Tensor"
)


def _convolve(
    values: Tensor, bias: Tensor | None, handle: Tensor, shape: list[int], dtype: torch.dtype
) -> Tensor:
    return _packed[int(handle)](values, bias, dtype)


_library.impl("convolve", _convolve, "CPU")


@torch.library.register_fake("spillover::convolve", lib=_library)
def _convolve_shape(
    values: Tensor, bias: Tensor | None, handle: Tensor, shape: list[int], dtype: torch.dtype
) -> Tensor:
    return values.new_empty(shape, dtype=dtype)


class _Packed:
    """Convolves (batch, height, width, channel) tensors. Packing waits for the first, to suit its shape."""

    def __init__(self, weight: Tensor, window: Window, scales: Tensor | None, as_product: bool) -> None:
        self.weight, self.window, self.scales, self.as_product = weight, window, scales, as_product
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.handle = torch.tensor(id(self))
        _packed[id(self)] = self

    def __call__(self, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self.as_product:
            return self._int8_product(values.contiguous(), bias, dtype)
        values = values.contiguous().permute(0, 3, 1, 2)
        convolve = self._float if self.scales is None else self._int8
        return convolve(values, bias, dtype).permute(0, 2, 3, 1).contiguous()

    def _float(self, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        geometry = self.window.padding, self.window.stride, self.window.dilation, self.window.groups
        if not self.weight.is_mkldnn:
            self.weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, values.shape)
        return torch.ops.mkldnn._convolution_pointwise.default(
            values, self.weight, bias, *geometry, "none", [], ""
        )

    def _int8_product(self, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """A 1x1 convolution wants other layouts at some sizes, and then repacks its weights on every call."""
        rows = values.flatten(0, 2)
        if not self.weight.is_mkldnn:
            self.weight = torch.ops.onednn.qlinear_prepack(self.weight.flatten(1), rows.shape)
        weights = self.weight, self.scales, self.zero_points, bias
        result = torch.ops.onednn.qlinear_pointwise.default(
            rows, 1.0, 0, *weights, 1.0, 0, dtype, "none", [], ""
        )
        return result.view(*values.shape[:3], -1)

    def _int8(self, values: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows, columns = self.window.padding
        if rows or columns:
            values = F.pad(values, (columns, columns, rows, rows), value=_SHIFT)
        geometry = self.window.stride, (0, 0), self.window.dilation, self.window.groups
        if not self.weight.is_mkldnn:
            self.weight = torch.ops.onednn.qconv_prepack(
                self.weight, self.scales, 1.0, 0, *geometry, values.shape
            )
        weights = self.weight, self.scales, self.zero_points, bias
        return torch.ops.onednn.qconv_pointwise.default(
            values, 1.0, 0, *weights, *geometry, 1.0, 0, dtype, "none", [], ""
        )


class Kernel:
    """A floating-point convolution from and to (batch, height, width, channel)."""

    def __init__(
        self, weight: Tensor, window: Window, scales: Tensor | None = None, as_product: bool = False
    ) -> None:
        self.window, self.channels = window, len(weight)
        self._packed = _Packed(weight.contiguous(), window, scales, as_product)
        self.handle = self._packed.handle

    def __call__(
        self, values: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = [len(values), *self.window.output_size(values.shape[1], values.shape[2]), self.channels]
        return torch.ops.spillover.convolve.default(values, bias, self.handle, shape, dtype or values.dtype)


@cache
def _largest_weight() -> int:
    """Without VNNI, two products share a 16-bit sum that saturates silently. Half the range always fits."""
    weight = torch.full((64, 64, 1, 1), 127, dtype=torch.int8)
    values = torch.full((1, 8, 8, 64), 255, dtype=torch.uint8)
    sums = Kernel(weight, Window((1, 1)), torch.ones(64))(values, None, torch.float32)
    return 127 if (sums == 64 * 127 * 255).all() else 64


class Int8Kernel:
    """As `Kernel`, with weights scaled per output channel, and values per pixel or token where the
    kernel is 1x1 and per image otherwise. No scale spans images, so batch mates stay independent."""

    def __init__(self, weight: Tensor, window: Window) -> None:
        scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-30) / _largest_weight()
        levels = (weight / scales.view(-1, 1, 1, 1)).round_()
        self.unshift = -_SHIFT * levels.sum((1, 2, 3)) * scales
        self.axes = (3,) if window == Window((1, 1)) else (1, 2, 3)
        # Without VNNI, only convolutions have a fast int8 kernel.
        as_product = window == Window((1, 1)) and _largest_weight() == 127
        self.kernel = Kernel(levels.to(torch.int8), window, scales, as_product)

    def __call__(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        # All in one dtype, since mixing them costs a copy. 126 leaves room for bf16's rounding.
        gain = computed_once(126 / _largest(values.abs(), self.axes).clamp(min=1e-35))
        levels = _shifted((values * gain).round_())
        result = self.kernel(levels, self.unshift, values.dtype)
        if torch.compiler.is_compiling():
            # Compiled code multiplies faster than it divides, and has the digits for a reciprocal.
            scaled = result * computed_once(gain.float().reciprocal())
            return (scaled if bias is None else scaled + bias).to(values.dtype)
        return result.div_(gain) if bias is None else torch.addcdiv(bias, result, gain)


def _largest(magnitudes: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Magnitudes are in the order of their bits, and torch compares integers far faster than bf16."""
    if magnitudes.dtype != torch.bfloat16 or torch.compiler.is_compiling():
        return magnitudes.amax(axes, keepdim=True)
    return magnitudes.view(torch.int16).amax(axes, keepdim=True).view(torch.bfloat16)


def _shifted(levels: Tensor) -> Tensor:
    """Torch's own conversion to unsigned bytes is ten times slower than to signed ones."""
    if torch.compiler.is_compiling():
        return (levels + _SHIFT).to(torch.uint8)
    return levels.to(torch.int8).view(torch.uint8).add_(_SHIFT)
