"""The defences. Each acts per image, and keeps the image's size."""

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from spillover.core.errors import SpilloverError, first_line, require, require_in, unknown
from spillover.core.spec import parse_spec
from spillover.core.spec_options import call_with_options
from spillover.core.streams import Streams
from spillover.core.tensors import straight_through, to_levels
from spillover.data.images import to_picture, to_tensor
from spillover.defenses import purifiers
from spillover.models.checkpoints import read_checkpoint
from spillover.parts.warps import placed

Stage = Callable[[Tensor, Streams], Tensor]


@dataclass(frozen=True)
class Defense:
    """Made by `spillover.defense`. `weights_hash` covers the checkpoints that it loaded, if any."""

    name: str
    stages: tuple[Stage, ...]
    weights_hash: str | None = None

    @torch.no_grad()
    def __call__(self, images: Tensor, seed: int = 0) -> Tensor:
        """Random draws follow from the seed and each image's pixels."""
        return self.differentiably(images, Streams.for_images(images, seed, images.device))

    def differentiably(self, images: Tensor, streams: Streams) -> Tensor:
        """On the way back, rounding and JPEG count as the identity."""
        for stage in self.stages:
            images = stage(images, streams)
        return images


Defenses = str | Defense | Sequence[str | Defense]


def defense(spec: str | Defense) -> Defense:
    """Build a defence, which can be called on images.

    Args:
        spec: Such as `jpeg(quality=50)` or `bit-depth+resize-pad`.

    Example:
        >>> spillover.defense("bit-depth(bits=1)")(images).unique().tolist()
        [0.0, 1.0]
    """
    if isinstance(spec, Defense):
        return spec
    stages, checkpoints = [], []
    for name, options in parse_spec(spec):
        if name not in DEFENSES:
            raise unknown("defence", name, DEFENSES)
        stages.append(call_with_options(name, DEFENSES[name], options))
        if "checkpoint" in options:
            checkpoints.append(hashlib.sha256(Path(str(options["checkpoint"])).read_bytes()).hexdigest())
    return Defense(spec.strip(), tuple(stages), "+".join(checkpoints) or None)


def chained(specs: Defenses) -> Defense | None:
    """Several defences as one, in order."""
    parts = [defense(spec) for spec in ([specs] if isinstance(specs, str | Defense) else specs)]
    stages, hashes = (stage for part in parts for stage in part.stages), (part.weights_hash for part in parts)
    name = "+".join(part.name for part in parts)
    return Defense(name, tuple(stages), "+".join(filter(None, hashes)) or None) if parts else None


def jpeg(*, quality: int = 75) -> Stage:
    """Encode and decode as JPEG, with 4:2:0 chroma."""
    require_in("JPEG's quality", quality, "[1, 100]")

    def round_trip(levels: Tensor) -> Tensor:
        content = io.BytesIO()
        to_picture(levels).save(content, "JPEG", quality=quality, subsampling="4:2:0")
        return to_tensor(Image.open(content))

    return lambda images, streams: straight_through(
        torch.stack([*map(round_trip, to_levels(images).cpu())]).to(images), images
    )


def bit_depth(*, bits: int = 3) -> Stage:
    """Round each value to 2 to the `bits` evenly spaced levels."""
    require_in("The number of bits", bits, "[1, 7]")
    return lambda images, streams: straight_through((images * (2**bits - 1)).round() / (2**bits - 1), images)


def resize_pad() -> Stage:
    """Enlarge at random, pad with grey and resize back, in the published proportions of 299, 310 and 331."""

    def stage(images: Tensor, streams: Streams) -> Tensor:
        size, draws = np.array(images.shape[2:]), streams.fractions(3)
        least, canvas = size * 310 // 299, np.maximum(size * 331 // 299, size * 310 // 299 + 1)
        padded = placed(images, draws, least, canvas, "nearest", 0.5)
        return F.interpolate(padded, size.tolist(), mode="bilinear")

    return stage


def nrp(*, checkpoint: str, dynamic: bool = True) -> Stage:
    """The Neural Representation Purifier. `dynamic` first adds a little noise."""
    purify = _purifier("NRP", purifiers.nrp, Path(checkpoint))

    def with_noise(images: Tensor, streams: Streams) -> Tensor:
        noise = (0.05 * streams.normal(images)).clamp(-16 / 255, 16 / 255)
        return purify((images + noise).clamp(0, 1), streams)

    return with_noise if dynamic else purify


def hgd(*, checkpoint: str) -> Stage:
    """The High-level representation Guided Denoiser, without the classifier that is stored beside it."""
    return _purifier("HGD", purifiers.hgd, Path(checkpoint))


def _purifier(name: str, network: Callable[[purifiers.Weights, Tensor], Tensor], checkpoint: Path) -> Stage:
    stored = read_checkpoint(checkpoint)

    @cache
    def weights(device: torch.device) -> purifiers.Weights:
        return {key: value.to(device, torch.float32) for key, value in stored.items()}

    def stage(images: Tensor, streams: Streams) -> Tensor:
        colour = images.float().expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        purified = network(weights(images.device), colour)
        require(purified.isfinite().all(), f"{name} from {checkpoint} gave NaN or infinite pixels.")
        purified = purified.mean(1, keepdim=True) if images.shape[1] == 1 else purified
        return straight_through(to_levels(purified.clamp(0, 1)).to(images.dtype) / 255, purified)

    try:
        shape = network(weights(torch.device("cpu")), torch.zeros(1, 3, 16, 16)).shape
    except (KeyError, RuntimeError) as error:
        raise SpilloverError(
            f"{checkpoint} is not laid out as {name}'s weights ({first_line(error)})."
        ) from None
    require(shape == (1, 3, 16, 16), f"{checkpoint} is not laid out as {name}'s weights: it gives no image.")
    return stage


DEFENSES: dict[str, Callable[..., Stage]] = {
    build.__name__.replace("_", "-"): build for build in (jpeg, bit_depth, resize_pad, nrp, hgd)
}
