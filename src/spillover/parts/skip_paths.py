"""The backward rules of PAS (ICCV 2023). Each blends a site's true gradient with a skip path.

`weight` lies in [0, 1] and 0 is the unchanged model; it is one minus the paper's gamma. Every rule is a
differentiable function of its weight, which is what the gradient search relies on.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.compiled import computed_once
from spillover.core.rules import Flow
from spillover.core.sites import Site, Window
from spillover.core.tensors import divide, image_mean, image_norm

SKIP_KERNELS = ("ones", "printed", "summed", "centre")
# Below a layer norm the channels sum to zero, and rescaling must not blow up the rounding that is left.
_MOST_GAIN = 16


def blend(true: Tensor, other: Tensor, weight: Tensor, gain: Tensor | float = 1.0) -> Tensor:
    """From `true` at weight 0 to `gain * other` at 1. `lerp` is several times slower in bf16."""
    kept, share = true * (1 - weight), computed_once((weight * gain).to(true.dtype))
    return kept.addcmul_(other, share) if other.shape == true.shape else kept.add_(other * share)


def sampled(values: Tensor) -> Tensor:
    """Every fifth row or token of a large value: enough for an image's statistics, at a fifth of the cost."""
    is_large = values.ndim > 2 and values.shape[-2] > 10 and values[0].numel() > 50_000
    return values[..., 2::5, :] if is_large else values


def scatter(gradient: Tensor, window: Window, size: tuple[int, int], offset: tuple[int, int]) -> Tensor:
    """Put each output's gradient `offset` pixels into its window, on a grid of `size`."""
    if window.stride != (1, 1):
        rows, columns = window.stride
        cells = F.pad(
            gradient.permute(0, 2, 3, 1)[:, :, None, :, None], (0, 0, 0, columns - 1, 0, 0, 0, rows - 1)
        )
        gradient = cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    top, left = offset[0] - window.padding[0], offset[1] - window.padding[1]
    border = (left, size[1] - left - gradient.shape[3], top, size[0] - top - gradient.shape[2])
    return F.pad(gradient, border) if any(border) else gradient


@dataclass(frozen=True)
class SkipGrad:
    """Eq. 8: scale the gradient through a residual branch, or through any other value."""

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        return flow.input_gradient * (1 - weight)


@dataclass(frozen=True)
class LinearRelu:
    """Eq. 7, which as printed is plain ReLU. Here the linear path passes the gradient everywhere, scaled
    by the root of the active share, so that it keeps the masked gradient's expected norm."""

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        # Arithmetic in place of a comparison: the compiler's CPU code is slow on booleans.
        active = image_mean((sampled(flow.input) * 1e30).clamp(0, 1))
        return blend(flow.input_gradient, flow.output_gradient, weight, active.sqrt())


@dataclass(frozen=True, eq=False)
class SkipConv:
    """Eq. 6: a 1x1 skip kernel at the centre of the convolution's own.

    The printed all-ones kernel drowns the gradient, so every other kind is rescaled per image to the
    true gradient's norm. `mix` holds one row per input channel, or for all-ones one per group.
    """

    window: Window
    mix: Tensor
    rescales: bool

    @classmethod
    def at(cls, site: Site, kernel: str) -> "SkipConv":
        assert site.window is not None and site.weight is not None
        if kernel in ("ones", "printed"):
            mix = (torch.ones_like(site.weight[:, 0, 0, 0]) if site.gain is None else site.gain)[:, None]
        elif kernel == "summed":
            mix = site.weight.sum((2, 3))
        else:
            mix = site.weight[:, :, site.window.kernel[0] // 2, site.window.kernel[1] // 2]
        mix = mix.unflatten(0, (site.window.groups, -1)).mT.flatten(0, 1)
        return cls(site.window, mix[:, :, None, None].contiguous(), kernel != "printed")

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        true, window = flow.input_gradient, self.window
        mix = self.mix.to(true.dtype)
        if len(mix) == 1:
            pixels = flow.output_gradient.permute(0, 2, 3, 1)
            mixed = pixels.flatten(0, 2).mv(mix.flatten()).view(len(true), 1, *pixels.shape[1:3])
        else:
            mixed = F.conv2d(flow.output_gradient, mix, groups=window.groups)
        centre = window.dilation[0] * (window.kernel[0] // 2), window.dilation[1] * (window.kernel[1] // 2)
        skip = scatter(mixed, window, (true.shape[2], true.shape[3]), centre)
        repeats = true.shape[1] // skip.shape[1]
        gain = torch.ones_like(weight)
        if self.rescales:
            gain = divide(image_norm(true), image_norm(skip) * repeats**0.5).clamp(max=_MOST_GAIN)
        if 1 < repeats < true.shape[1]:
            skip = skip.repeat_interleave(repeats, 1)
        return blend(true, skip, weight, gain)
