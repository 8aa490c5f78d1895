"""The NRP and HGD networks, run straight from their published checkpoints' tensors."""

from collections.abc import Iterator, Mapping
from itertools import count, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]


def _convolve(weights: Weights, name: str, values: Tensor, stride: int = 1) -> Tensor:
    kernel = weights[f"{name}.weight"]
    return F.conv2d(values, kernel, weights.get(f"{name}.bias"), stride, kernel.shape[-1] // 2)


def _numbered(weights: Weights, name: str) -> Iterator[str]:
    """The members of a sequence of modules. Asking for the first raises if there is none."""
    yield f"{name}.0"
    later = (f"{name}.{index}" for index in count(1))
    yield from takewhile(lambda member: any(key.startswith(f"{member}.") for key in weights), later)


def nrp(weights: Weights, images: Tensor) -> Tensor:
    """Either the dense purifier of `NRP.pth`, or the light one of `NRP_resG.pth`."""
    values = _convolve(weights, "conv_first", images)
    if "conv_last.weight" in weights:
        values = F.leaky_relu(values, 0.1)
        for block in _numbered(weights, "recon_trunk"):
            values = values + _convolve(
                weights, f"{block}.conv2", _convolve(weights, f"{block}.conv1", values).relu()
            )
        return _convolve(weights, "conv_last", values)
    for block in _numbered(weights, "RRDB_trunk"):
        inner = values
        for dense in (f"{block}.RDB1", f"{block}.RDB2", f"{block}.RDB3"):
            seen = inner
            for layer in range(1, 5):
                seen = torch.cat(
                    [seen, F.leaky_relu(_convolve(weights, f"{dense}.conv{layer}", seen), 0.2)], 1
                )
            inner = inner + 0.2 * _convolve(weights, f"{dense}.conv5", seen)
        values = values + 0.2 * inner
    return _convolve(weights, "trunk_conv", values)


def hgd(weights: Weights, images: Tensor) -> Tensor:
    """The U-Net in front of HGD's Inception-v3, which works in [-1, 1]."""

    def level(name: str, values: Tensor, stride: int = 1) -> Tensor:
        for unit in _numbered(weights, f"net.denoise.{name}"):
            norm = (weights[f"{unit}.bn.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
            mean, variance, scale, shift = norm
            values = F.batch_norm(
                _convolve(weights, f"{unit}.conv", values, stride), mean, variance, scale, shift
            )
            values, stride = values.relu(), 1
        return values

    encoded = [level("fwd.0", 2 * images - 1)]
    for depth in range(1, 5):
        encoded.append(level(f"fwd.{depth}", encoded[-1], 2))
    values = encoded.pop()
    for depth, skip in reversed(list(enumerate(encoded))):
        values = level(
            f"back.{depth}", torch.cat([F.interpolate(values, skip.shape[2:], mode="bilinear"), skip], 1)
        )
    return images + _convolve(weights, "net.denoise.final", values) / 2
