"""Backward rules beyond PAS's paper, in the same form: a weight in [0, 1], where 0 changes nothing."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.compiled import computed_once, is_compiling_coarsely, rational_sigmoid
from spillover.core.rules import Flow
from spillover.core.shortcuts import Shortcuts
from spillover.core.sites import Site, Window
from spillover.core.tensors import divide, image_axes, image_mean, image_norm
from spillover.parts.skip_paths import blend, sampled, scatter

# How far from zero each activation's own derivative takes to switch on, as a sigmoid's scale.
_WIDTHS = {"silu": 0.5, "mish": 0.5, "hardswish": 0.75, "gelu": 0.3}
_MOST_PREFIX_TOKENS = 8


def _deviation(values: Tensor) -> Tensor:
    # Two plain reductions are several times faster than `std` on a CPU, and a bf16 `mean` makes a copy.
    count = values[0].numel()
    mean = values.sum(image_axes(values), keepdim=True) / count
    return (image_norm(values) ** 2 / count - mean**2).clamp(min=0).sqrt()


def _widened(values: Tensor) -> Tensor:
    return values.float() if is_compiling_coarsely(values) else values


@dataclass(frozen=True)
class SmoothActivation:
    """Replace the derivative by `sigmoid(z / (weight * std(z)))`, with the deviation taken per image.

    That is ReLU's own derivative at weight 0. Other activations blend from theirs towards it, with the
    sigmoid widened by their own softness.
    """

    operator: str

    @property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(replaces_gradient=self.operator == "relu", keeps_to_tokens=math.inf)

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        return self.gated(flow, weight, _widened(flow.input) * self.steepness(flow.input, weight))

    def steepness(self, values: Tensor, weight: Tensor) -> Tensor:
        width = weight * _deviation(sampled(values)) + _WIDTHS.get(self.operator, 1e-10)
        return computed_once(width.reciprocal())

    def gated(self, flow: Flow, weight: Tensor, odds: Tensor) -> Tensor:
        gate = rational_sigmoid(odds) if is_compiling_coarsely(flow.input) else odds.sigmoid_()
        smooth = (flow.output_gradient * gate).to(flow.input.dtype)
        return smooth if self.operator == "relu" else blend(flow.input_gradient, smooth, weight)


@dataclass(frozen=True)
class ShapeGate:
    """`SmoothActivation`, with twice `shift + lean * sign(gradient)` added inside its sigmoid.

    A finite step can switch on a unit that is off, but cannot lower it. So with a `lean` above 0, the gate
    opens further for the units that the attack wants to raise.
    """

    smooth: SmoothActivation

    @property
    def shortcuts(self) -> Shortcuts:
        return self.smooth.shortcuts

    def __call__(self, flow: Flow, weights: Tensor) -> Tensor:
        weight, shift, lean = weights
        odds = (_widened(flow.input) * self.smooth.steepness(flow.input, weight)).add_(2 * shift)
        # Copying the sign bit takes a sixth of the time of `sign`.
        signs = torch.copysign(odds.new_ones(()), flow.output_gradient.detach())
        return self.smooth.gated(flow, weight, odds.addcmul_(signs, 2 * lean))


def _blur(grid: Tensor, weight: Tensor) -> Tensor:
    """Blending the kernels is cheaper than blending their results."""
    centre = (torch.arange(3, device=grid.device) == 1).to(weight.dtype)
    taps = (1 + centre) / 4
    kernel = torch.outer(centre, centre).lerp(torch.outer(taps, taps), weight)
    return F.conv2d(
        grid, kernel.to(grid.dtype).repeat(grid.shape[1], 1, 1, 1), padding=1, groups=grid.shape[1]
    )


@dataclass(frozen=True)
class BlurGradient:
    """Blend a convolution's input gradient with a 3x3 binomial blur of it."""

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        return _blur(flow.input_gradient, weight)


@dataclass(frozen=True)
class SoftPool:
    """Blend a max-pool's routing with an even spread over each window."""

    window: Window

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        true, window = flow.input_gradient, self.window
        reach = window.dilation[0] * (window.kernel[0] - 1), window.dilation[1] * (window.kernel[1] - 1)
        corners = scatter(
            flow.output_gradient, window, (true.shape[2] + reach[0], true.shape[3] + reach[1]), reach
        )
        box = true.new_full((true.shape[1], 1, *window.kernel), 1 / (window.kernel[0] * window.kernel[1]))
        return blend(true, F.conv2d(corners, box, dilation=window.dilation, groups=true.shape[1]), weight)


@dataclass(frozen=True)
class BlurTokens:
    """Blur the gradient over the grid of patches. The `prefix` tokens, such as the class token, stay."""

    channels_first: bool
    prefix: int
    grid: tuple[int, int]

    @classmethod
    def at(cls, site: Site) -> "BlurTokens | None":
        """None where the tokens form no grid that can be recognised."""
        if len(site.shape) == 3:
            grid = site.shape[1:] if site.channels_first else site.shape[:2]
            return cls(site.channels_first, 0, (grid[0], grid[1]))
        side = math.isqrt(site.shape[0])
        prefix = site.shape[0] - side**2
        return (
            cls(False, prefix, (side, side))
            if len(site.shape) == 2 and side > 1 and prefix <= _MOST_PREFIX_TOKENS
            else None
        )

    @property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(keeps_to_tokens=self.prefix, reads_all_tokens=False)

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        true = flow.input_gradient
        if self.channels_first:
            return _blur(true, weight)
        tokens = true.flatten(1, -2)
        patches = _blur(tokens[:, self.prefix :].unflatten(1, self.grid).permute(0, 3, 1, 2), weight)
        if not self.prefix:
            return patches.permute(0, 2, 3, 1).reshape(true.shape)
        return torch.cat([tokens[:, : self.prefix], patches.flatten(2).mT], 1)


@dataclass(frozen=True)
class ClipTokens:
    """Shrink the gradient of tokens whose norm is above the image's mean, down to that mean."""

    channels_first: bool
    shortcuts = Shortcuts(keeps_to_tokens=math.inf, reads_all_tokens=False)

    def __call__(self, flow: Flow, weight: Tensor) -> Tensor:
        true = flow.input_gradient
        norms = torch.linalg.vector_norm(true, dim=1 if self.channels_first else -1, keepdim=True)
        kept = divide(image_mean(norms), norms).clamp(max=1).to(weight.dtype)
        return true * computed_once((1 - weight + weight * kept).to(true.dtype))
