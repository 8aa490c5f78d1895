"""Geometry that differs from image to image, applied to a whole batch at once."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.numerics import where_supported
from spillover.core.tensors import beside


def sample(images: Tensor, rows: Tensor, columns: Tensor, mode: str, outside: str = "border") -> Tensor:
    """Read the images at pixel coordinates that broadcast to (batch, height, width)."""
    axes = ((2 * at + 1) / size - 1 for at, size in ((columns, images.shape[3]), (rows, images.shape[2])))
    grid = torch.stack(torch.broadcast_tensors(*axes), 3)
    read = partial(F.grid_sample, mode=mode, padding_mode=outside, align_corners=False)
    return where_supported("grid_sampler_2d_backward", read, images, grid)


def stretched(images: Tensor, rows: np.ndarray, columns: np.ndarray, mode: str) -> Tensor:
    """As `sample` on a grid of (batch, height) rows and (batch, width) columns, and black outside the image.

    Blending whole lines, one axis at a time, takes half as long. The result has its channels last.
    """
    count, channels, _, width = images.shape
    tall = _lines_at(images.permute(0, 2, 3, 1).flatten(2), rows, mode)
    wide = _lines_at(tall.mT.reshape(count, width, -1), columns, mode)
    pixels = wide.view(count, -1, rows.shape[1]).mT.contiguous()
    return pixels.unflatten(2, (-1, channels)).permute(0, 3, 1, 2)


def _lines_at(lines: Tensor, at: np.ndarray, mode: str) -> Tensor:
    count, length, _ = lines.shape
    inside, at = (at > -0.5) & (at < length - 0.5), at.clip(0, length - 1)
    at = np.rint(at) if mode == "nearest" else at
    taps = np.stack([np.floor(at), np.ceil(at)], 2).astype(int) + length * np.arange(count)[:, None, None]
    shares = np.stack([1 - at % 1, at % 1], 2) * inside[:, :, None]

    def blend(table: Tensor) -> Tensor:
        places, weights = (beside(table, each.reshape(-1, 2)) for each in (taps, shares))
        return F.embedding_bag(places, table, mode="sum", per_sample_weights=weights)

    return where_supported("_embedding_bag_dense_backward", blend, lines.flatten(0, 1)).unflatten(0, at.shape)


def placed(
    images: Tensor, draws: np.ndarray, least: np.ndarray, canvas: np.ndarray, mode: str, fill: float
) -> Tensor:
    """Put each image on a canvas. Its draws, in [0, 1), decide its size from `least` up, its top and left."""
    sizes = least + (draws[:, :1] * (canvas - least)).astype(int)
    corners = (draws[:, 1:] * (canvas - sizes + 1)).astype(int)

    def along(axis: int) -> tuple[Tensor, Tensor]:
        inner, size = np.arange(canvas[axis]) - corners[:, [axis]], sizes[:, [axis]]
        length = images.shape[2 + axis]
        source = inner * length // size * 1.0 if mode == "nearest" else (inner + 0.5) * length / size - 0.5
        return beside(images, source), beside(images, (inner >= 0) & (inner < size))

    (rows, in_rows), (columns, in_columns) = along(0), along(1)
    resized = sample(images, rows[:, :, None], columns[:, None], mode)
    return torch.where(in_rows[:, None, :, None] & in_columns[:, None, None], resized, fill)


def painted(images: Tensor, boxes: np.ndarray) -> tuple[Tensor, ...]:
    """Spread values from boxes that tile each image to their pixels.

    `boxes` is (batch, box, field), and its first fields are top, left, height and width. The result has one
    (batch, height, width) tensor per field, where the first two hold each pixel's place within its box.
    """
    rows, columns = (np.arange(size) for size in images.shape[2:])
    top, left, height, width = (boxes[:, :, [field]] for field in range(4))
    in_rows = beside(images, 1.0 * ((rows >= top) & (rows < top + height)))
    in_columns = beside(images, 1.0 * ((columns >= left) & (columns < left + width)))
    fields = torch.einsum(
        "bkfh,bkw->fbhw", beside(images, 1.0 * boxes)[..., None] * in_rows[:, :, None], in_columns
    )
    return beside(images, rows)[:, None] - fields[0], beside(images, columns) - fields[1], *fields[2:]
