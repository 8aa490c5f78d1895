"""Views that cut an image into blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import lru_cache
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import MAX_COPIES, Batch
from spillover.core.errors import require, require_in
from spillover.core.tensors import beside
from spillover.parts.spectra import cosine_basis
from spillover.parts.warps import painted, sample

_NOISE, _DROP_RATE, _SHRINK, _DROPPED_FREQUENCIES = 16 / 255, 0.1, 0.8, 0.4


class Operation(IntEnum):
    ROLL_ROWS = auto()
    ROLL_COLUMNS = auto()
    FLIP_ROWS = auto()
    FLIP_COLUMNS = auto()
    TURN = auto()
    DARKEN = auto()
    NOISE = auto()
    SHRINK = auto()
    LOW_PASS = auto()
    DROP_CHANNELS = auto()


@dataclass(frozen=True, kw_only=True)
class BlockOperations:
    """SIA: cut at random, and change each block in place by one of the first `operations` of `Operation`."""

    copies: int = 20
    blocks: int = 3
    operations: int = 10

    def __post_init__(self) -> None:
        require_in("SIA's copies", self.copies, f"[1, {MAX_COPIES}]")
        require_in("SIA's blocks", self.blocks, "[1, 16]")
        require_in("SIA's operations", self.operations, f"[1, {len(Operation)}]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        require(min(images.shape[2:]) >= self.blocks, f"SIA cannot cut these images {self.blocks} ways.")
        boxes = np.array([list(self.draw(stream, images.shape[1:])) for stream in batch.streams.host])
        return self.apply(images, boxes, batch.streams.uniform(images))

    def draw(self, stream: np.random.Generator, shape: Sequence[int]) -> Iterator[list[float]]:
        """For each block: top, left, height, width, operation, roll, and a gain for each channel."""
        channels, *sides = shape
        cuts = (
            [0, *np.sort(stream.choice(side - 1, self.blocks - 1, replace=False) + 1), side] for side in sides
        )
        for (top, bottom), (left, right) in product(*map(pairwise, cuts)):
            operation, amount = int(stream.integers(self.operations)) + 1, stream.random()
            roll = int(amount * (bottom - top if operation == Operation.ROLL_ROWS else right - left))
            gains = np.full(channels, amount if operation == Operation.DARKEN else 1.0)
            if operation == Operation.DROP_CHANNELS:
                gains = (stream.random(channels) >= _DROP_RATE) / (1 - _DROP_RATE)
            yield [top, left, bottom - top, right - left, operation, roll, *gains]

    def apply(self, images: Tensor, boxes: np.ndarray, noise: Tensor) -> Tensor:
        kind, roll = boxes[:, :, [4]], boxes[:, :, [5]]
        # A flip or roll reads place (sign * place + shift) modulo the block's side.
        row_flip = 1.0 * np.isin(kind, (Operation.FLIP_ROWS, Operation.TURN))
        column_flip = 1.0 * np.isin(kind, (Operation.FLIP_COLUMNS, Operation.TURN))
        moves = [
            *(1 - 2 * row_flip, -row_flip - roll * (kind == Operation.ROLL_ROWS)),
            *(1 - 2 * column_flip, -column_flip - roll * (kind == Operation.ROLL_COLUMNS)),
        ]
        fields = np.concatenate([boxes[:, :, :4], boxes[:, :, :2], *moves, kind, boxes[:, :, 6:]], 2)
        y, x, height, width, top, left, y_sign, y_shift, x_sign, x_shift, operation, *gains = painted(
            images, fields
        )
        rows, columns = top + (y_sign * y + y_shift) % height, left + (x_sign * x + x_shift) % width
        index = (rows.long() * images.shape[3] + columns.long()).flatten(1)[:, None]
        result = images.flatten(2).gather(2, index.expand(-1, len(gains), -1)).view_as(images) * torch.stack(
            gains, 1
        )
        operation = operation[:, None]
        result = torch.where(
            operation == Operation.NOISE, images.add(noise, alpha=_NOISE).clamp(0, 1), result
        )
        heights, widths = boxes[:, :: self.blocks, 2].astype(int), boxes[:, : self.blocks, 3].astype(int)
        for name, matrix in ((Operation.SHRINK, _shrinking), (Operation.LOW_PASS, _low_pass)):
            if name <= self.operations:
                # Both act on each axis alone, so two block-diagonal products do every block at once.
                down, across = (
                    beside(images, np.stack([_diagonal(*map(matrix, row)) for row in sides.tolist()]))
                    for sides in (heights, widths)
                )
                result = torch.where(operation == name, down[:, None] @ images @ across[:, None].mT, result)
        return result


def _diagonal(*blocks: np.ndarray) -> np.ndarray:
    ends = np.cumsum([len(block) for block in blocks])
    matrix = np.zeros((ends[-1], ends[-1]))
    for block, end in zip(blocks, ends, strict=True):
        matrix[end - len(block) : end, end - len(block) : end] = block
    return matrix


@lru_cache(256)
def _shrinking(side: int) -> np.ndarray:
    small = int(_SHRINK * side) + 1
    return _resizing(small, side) @ _resizing(side, small)


def _resizing(source: int, target: int) -> np.ndarray:
    """Linear interpolation between pixel centres, as a matrix."""
    places = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    return (1 - np.abs(places[:, None] - np.arange(source))).clip(0)


@lru_cache(256)
def _low_pass(side: int) -> np.ndarray:
    waves = cosine_basis(side)[: side - int(_DROPPED_FREQUENCIES * side)]
    return waves.T @ waves


@dataclass(frozen=True, kw_only=True)
class ShuffleBlocks:
    """BSR: cut at random, shuffle the rows and the columns, and turn each block by up to `angle` degrees.

    With `strips`, a random axis is cut first, and each strip is then cut and shuffled on its own.
    """

    copies: int = 20
    blocks: int = 2
    angle: float = 24.0
    strips: bool = False

    def __post_init__(self) -> None:
        require_in("BSR's copies", self.copies, f"[1, {MAX_COPIES}]")
        require_in("BSR's blocks", self.blocks, "[2, 16]")
        require_in("BSR's angle", self.angle, "[0, 180]")

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        boxes = [list(self.draw(stream, images.shape[2:])) for stream in batch.streams.host]
        return self.apply(images, np.array(boxes))

    def draw(self, stream: np.random.Generator, sides: Sequence[int]) -> Iterator[list[float]]:
        """For each block: top, left, height, width, where its top and left came from, and its angle."""
        first = int(stream.integers(2))
        shared = self._pieces(stream, sides[1 - first])
        for strip in self._pieces(stream, sides[first]):
            for piece in self._pieces(stream, sides[1 - first]) if self.strips else shared:
                box = np.stack([piece, strip] if first else [strip, piece], 1).ravel()
                yield [*box, math.radians(stream.uniform(-self.angle, self.angle))]

    def _pieces(self, stream: np.random.Generator, side: int) -> np.ndarray:
        """Each piece's new start, length and old start."""
        weights = stream.random(self.blocks)
        lengths = (side * weights / weights.sum()).round().astype(int)
        lengths[lengths.argmax()] += side - lengths.sum()
        lengths = np.diff(np.maximum.accumulate(lengths.cumsum().clip(0, side)), prepend=0)
        order = stream.permutation(self.blocks)
        starts = lengths[order].cumsum() - lengths[order]
        return np.stack([starts, lengths[order], (lengths.cumsum() - lengths)[order]], 1)

    def apply(self, images: Tensor, boxes: np.ndarray) -> Tensor:
        angles = boxes[:, :, 6:]
        fields = np.concatenate([boxes[:, :, :6], np.cos(angles), np.sin(angles)], 2)
        y, x, height, width, top, left, cosine, sine = painted(images, fields)
        half_height, half_width = (height - 1) / 2, (width - 1) / 2
        y, x = y - half_height, x - half_width
        y, x = cosine * y + sine * x, cosine * x - sine * y
        # Reading at the block's edge and fading over one pixel is bilinear sampling with black around it.
        cover = (half_height + 1 - y.abs()).clamp(0, 1) * (half_width + 1 - x.abs()).clamp(0, 1)
        rows = top + half_height + y.clamp(-half_height, half_height)
        columns = left + half_width + x.clamp(-half_width, half_width)
        return sample(images, rows, columns, "bilinear" if self.angle else "nearest") * cover[:, None]
