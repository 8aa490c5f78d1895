"""One random stream per image, so that no result depends on batching or on the global seed."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from spillover.core.tensors import to_levels


@dataclass(frozen=True)
class Streams:
    """Draws with one row per image. `host` serves small choices, such as sizes, without a device sync."""

    host: tuple[np.random.Generator, ...]
    on_device: tuple[torch.Generator, ...]
    device: torch.device
    seed: int = 0

    @classmethod
    def for_images(cls, images: Tensor, seed: int, device: torch.device) -> "Streams":
        """Seed by pixels, not position: an image then draws the same in any batch, order or subset."""
        keys = [
            int.from_bytes(hashlib.sha256(f"{seed}:".encode() + pixels.tobytes()).digest()[:8])
            for pixels in to_levels(images).cpu().numpy()
        ]
        host = tuple(np.random.Generator(np.random.SFC64(key)) for key in keys)
        if device.type == "cpu":
            return cls(host, (), device, seed)
        return cls(host, tuple(torch.Generator(device).manual_seed(key) for key in keys), device, seed)

    def __len__(self) -> int:
        return len(self.host)

    def of_rows(self, rows: Sequence[int]) -> "Streams":
        """Some images' streams. Drawing from them advances these too."""
        on_device = tuple(self.on_device[row] for row in rows) if self.on_device else ()
        return replace(self, host=tuple(self.host[row] for row in rows), on_device=on_device)

    def bits(self, shape: Sequence[int]) -> Tensor:
        """Uniform 16-bit values. They cost a tenth as much as floats; `centred` turns them into floats."""
        # A compiled loop that reads int16 is not vectorised.
        drawn = torch.empty((len(self), *shape), dtype=torch.int32, device=self.device)
        if self.on_device:
            for row, generator in zip(drawn, self.on_device, strict=True):
                row.random_(-(2**15), 2**15, generator=generator)
            return drawn
        count = math.prod(shape)
        for flat, stream in zip(drawn.view(len(self), count).numpy(), self.host, strict=True):
            flat[:] = stream.bit_generator.random_raw(-(-count // 4)).view(np.int16)[:count]
        return drawn

    def uniform(self, like: Tensor) -> Tensor:
        """Noise in (-1, 1)."""
        return centred(self.bits(like.shape[1:]), like.dtype)

    def normal(self, like: Tensor) -> Tensor:
        return math.sqrt(2) * self.uniform(like).erfinv_()

    def fractions(self, *shape: int) -> np.ndarray:
        """A few values in [0, 1) for each image, on the host."""
        return np.stack([stream.random(shape) for stream in self.host])

    def fork(self) -> "Streams":
        """Streams that will repeat the next draws of these."""
        on_device = tuple(generator.clone_state() for generator in self.on_device)
        return replace(self, host=copy.deepcopy(self.host), on_device=on_device)


def chance(bits: Tensor, probability: float, dtype: torch.dtype) -> Tensor:
    """Ones with the given probability, and zeros otherwise."""
    return (bits < round(probability * 2**16) - 2**15).to(dtype)


def centred(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Map 16-bit values evenly onto (-1, 1), never onto zero."""
    return (bits.to(dtype) + 0.5) / 2**15
