"""Each batched transform against a version that handles one image, and one block, at a time."""

import math

import numpy as np
import pytest
import scipy.fft
import tiny
import torch
import torch.nn.functional as F
from helpers import batch_of, pool_like
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import InterpolationMode, rotate

from spillover import parts
from spillover.parts.block_transforms import Operation

SHAPES = st.tuples(st.sampled_from([1, 3]), st.integers(5, 24), st.integers(5, 24))
SEEDS = st.integers(0, 999)


def pictures(shape, seed):
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@given(SHAPES, SEEDS, st.sampled_from(["bilinear", "nearest"]))
def test_di(shape, seed, mode):
    images, draws = pictures(shape, seed), np.random.default_rng(seed).random((3, 4))
    ours = parts.DiverseInput(probability=1, ratio=2, interpolation=mode, fill=0.5).apply(images, draws)
    for image, view, (_, scale, down, across) in zip(images, ours, draws, strict=True):
        height, width = (side + int(scale * side) for side in shape[1:])
        top, left = int(down * (2 * shape[1] - height + 1)), int(across * (2 * shape[2] - width + 1))
        canvas = torch.full((1, shape[0], 2 * shape[1], 2 * shape[2]), 0.5, dtype=torch.float64)
        rows, columns = (
            torch.arange(new) * old // new for new, old in zip((height, width), shape[1:], strict=True)
        )
        nearest = image[:, rows][:, :, columns]
        enlarged = nearest if mode == "nearest" else F.interpolate(image[None], (height, width), mode=mode)
        canvas[:, :, top : top + height, left : left + width] = enlarged
        torch.testing.assert_close(view, F.interpolate(canvas, shape[1:], mode=mode)[0])


def low_pass(block):
    waves = scipy.fft.dctn(block.numpy(), axes=(1, 2))
    waves[:, block.shape[1] - int(0.4 * block.shape[1]) :] = 0
    waves[:, :, block.shape[2] - int(0.4 * block.shape[2]) :] = 0
    return torch.tensor(scipy.fft.idctn(waves, axes=(1, 2)))


def shrunk(block):
    small = F.interpolate(block[None], [int(0.8 * side) + 1 for side in block.shape[1:]], mode="bilinear")
    return F.interpolate(small, block.shape[1:], mode="bilinear")[0]


@given(SHAPES, SEEDS)
def test_sia(shape, seed):
    images, noise, sia = pictures(shape, seed), 2 * pictures(shape, seed + 1) - 1, parts.BlockOperations()
    stream = np.random.default_rng(seed)
    boxes = np.array([list(sia.draw(stream, shape)) for _ in images])
    literal = torch.full_like(images, torch.nan)
    for index, blocks in enumerate(boxes):
        for box in blocks:
            top, left, height, width, operation, roll = box[:6].astype(int).tolist()
            place = index, slice(None), slice(top, top + height), slice(left, left + width)
            block, gains = images[place], torch.tensor(box[6:]).view(-1, 1, 1)
            literal[place] = {
                Operation.ROLL_ROWS: block.roll(roll, 1),
                Operation.ROLL_COLUMNS: block.roll(roll, 2),
                Operation.FLIP_ROWS: block.flip(1),
                Operation.FLIP_COLUMNS: block.flip(2),
                Operation.TURN: block.rot90(2, (1, 2)),
                Operation.DARKEN: block * gains[0],
                Operation.NOISE: (block + 16 / 255 * noise[place]).clamp(0, 1),
                Operation.SHRINK: shrunk(block),
                Operation.LOW_PASS: low_pass(block),
                Operation.DROP_CHANNELS: block * gains,
            }[operation]
    torch.testing.assert_close(sia.apply(images, boxes, noise), literal)


@pytest.mark.parametrize("count", [7, 10])
def test_sia_draws_each_of_its_operations(count):
    stream, sia = np.random.default_rng(0), parts.BlockOperations(operations=count)
    assert {box[4] for _ in range(20) for box in sia.draw(stream, (3, 9, 9))} == set(range(1, count + 1))


@given(SHAPES, SEEDS, st.integers(2, 6), st.booleans())
def test_bsr(shape, seed, blocks, strips):
    images, bsr = pictures(shape, seed), parts.ShuffleBlocks(blocks=blocks, strips=strips)
    stream = np.random.default_rng(seed)
    boxes = np.array([list(bsr.draw(stream, shape[1:])) for _ in images])
    literal = torch.full_like(images, torch.nan)
    for index, pieces in enumerate(boxes):
        for box in pieces[(pieces[:, 2:4] > 0).all(1)]:
            top, left, height, width, source_top, source_left = box[:6].astype(int).tolist()
            block = images[index, :, source_top : source_top + height, source_left : source_left + width]
            turned = rotate(block, math.degrees(box[6]), InterpolationMode.BILINEAR)
            literal[index, :, top : top + height, left : left + width] = turned
    torch.testing.assert_close(bsr.apply(images, boxes), literal)


@given(SHAPES, SEEDS, st.integers(2, 16))
def test_bsr_without_rotation_only_moves_pixels(shape, seed, blocks):
    images = pictures(shape, seed)
    views = parts.ShuffleBlocks(blocks=blocks, angle=0, strips=True)(images, 0, batch_of(images))
    assert torch.equal(views.flatten(2).sort().values, images.flatten(2).sort().values)


def test_admix_adds_a_pool_image_of_another_class():
    images = tiny.pictures(40)
    labels = torch.arange(40) % 4
    added = (parts.MixIn()(images, 0, batch_of(images, labels)) - images) / 0.2
    distances, partners = torch.cdist(added.flatten(1), pool_like(images).images.flatten(1)).min(1)
    assert distances.max() < 0.1 and (partners != labels).all() and len(partners.unique()) == 4


def test_patchout_shows_the_perturbation_on_130_of_196_patches():
    clean = tiny.pictures(2, size=224)
    shown = parts.PatchOut()(clean + 1, 0, batch_of(clean)) - clean
    patches = F.avg_pool2d(shown.mean(1), 16).round(decimals=4)
    assert patches.unique().tolist() == [0, 1] and patches.sum((1, 2)).tolist() == [130, 130]
    assert not torch.equal(patches[0], patches[1])
