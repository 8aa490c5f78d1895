"""One cheap random change of viewpoint per step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Batch
from spillover.core.errors import require_in
from spillover.core.tensors import beside
from spillover.parts.warps import sample, stretched
from spillover.store.searches import ViewRecord


@dataclass(frozen=True, kw_only=True)
class Reframe(ViewRecord):
    """Scale each axis by its own factor, from 1 - `shrink` to 1 + `zoom`, and turn by up to `angle` degrees.

    A shrunk picture lands anywhere within the frame, padded with black; an enlarged one is cropped anywhere.
    """

    def __post_init__(self) -> None:
        require_in("The view's shrink", self.shrink, "[0, 0.9]")
        require_in("The view's zoom", self.zoom, "[0, 4]")
        require_in("The view's angle", self.angle, "[0, 180]")
        require_in("The view's copies", self.copies, f"[1, {MAX_COPIES}]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return self.apply(images, batch.streams.fractions(5))

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        """Each image's draws, in [0, 1), decide its two scales, its two offsets and its angle."""
        return self._sampled(images, draws, 1.0, "bilinear")

    def _sampled(self, images: Tensor, draws: np.ndarray, resolution: float, mode: str) -> Tensor:
        size = np.array(images.shape[2:])
        scales = 1 - self.shrink + draws[:, :2] * (self.shrink + self.zoom)
        centres = (size - 1) / 2 + (draws[:, 2:4] - 0.5) * (1 - scales) * size
        turns = np.radians(self.angle * (2 * draws[:, 4:] - 1))
        counts = [round(resolution * side) for side in images.shape[2:]]
        down, across = (
            (np.arange(count) + 0.5) * size[axis] / count - 0.5 - centres[:, [axis]]
            for axis, count in enumerate(counts)
        )
        if not self.angle:
            middle = (size - 1) / 2
            return stretched(
                images, down / scales[:, :1] + middle[0], across / scales[:, 1:] + middle[1], mode
            )

        def source(axis: int, of_down: np.ndarray, of_across: np.ndarray) -> Tensor:
            rows = of_down * down / scales[:, [axis]] + (size[axis] - 1) / 2
            columns = of_across * across / scales[:, [axis]]
            return beside(images, rows)[:, :, None] + beside(images, columns)[:, None]

        rows, columns = source(0, np.cos(turns), np.sin(turns)), source(1, -np.sin(turns), np.cos(turns))
        inside = (rows > -0.5) & (rows < size[0] - 0.5) & (columns > -0.5) & (columns < size[1] - 0.5)
        return torch.where(inside[:, None], sample(images, rows, columns, mode), 0)


@dataclass(frozen=True, kw_only=True)
class Resample(Reframe):
    """`Reframe`, onto `resolution` times as many rows and columns. The mode `nearest` blurs nothing."""

    resolution: float = 1.0
    mode: str = "bilinear"

    def apply(self, images: Tensor, draws: np.ndarray) -> Tensor:
        return self._sampled(images, draws, self.resolution, self.mode)


STILL = Reframe(shrink=0.0)
