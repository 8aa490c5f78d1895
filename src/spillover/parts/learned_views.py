"""L2T (CVPR 2024): each image learns which pairs of operations to take its gradients through."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import rotate

from spillover.core.attack import MAX_COPIES, Batch, Gradient, Transform
from spillover.core.errors import require, require_in
from spillover.core.numerics import where_supported
from spillover.core.streams import chance
from spillover.core.tensors import beside
from spillover.parts.block_scaling import resized
from spillover.parts.block_transforms import ShuffleBlocks
from spillover.parts.linked_views import pulled_back
from spillover.parts.spectra import JitterSpectrum
from spillover.parts.transforms import DiverseInput, MixIn

_COPIES, _MIXED_SCALES = 5, 3
# In tenths. TransferAttack lists the first four rates twice.
_DROP_RATES = (
    *((1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), (1, 2, 3, 4, 5)),
    *((2, 3, 4, 5), (1, 3, 4, 5), (1, 2, 4, 5), (1, 2, 3, 5), (1, 2, 3, 4)),
)


class _Operation(NamedTuple):
    """A `Transform`, made of a function of a setting, one image, the copy and that image's batch."""

    change: Callable[..., Tensor]
    setting: object
    copies: int = _COPIES

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        return self.change(self.setting, images, copy, batch)


def _turn(angle: float, image: Tensor, copy: int, batch: Batch) -> Tensor:
    return where_supported("grid_sampler_2d_backward", partial(rotate, angle=angle / 2**copy), image)


def _darken(setting: None, image: Tensor, copy: int, batch: Batch) -> Tensor:
    return image / 2**copy


def _mix(strength: float, image: Tensor, copy: int, batch: Batch) -> Tensor:
    return MixIn(strength=strength)(image, copy, batch) / 2 ** (copy % _MIXED_SCALES)


def _drop(tenths: tuple[int, ...], image: Tensor, copy: int, batch: Batch) -> Tensor:
    return image * chance(batch.streams.bits(image.shape[1:]), 1 - tenths[copy] / 10, image.dtype)


def _blank(cells: int, image: Tensor, copy: int, batch: Batch) -> Tensor:
    kept, corner = torch.ones_like(image[:, :1]), batch.streams.host[0].integers(cells, size=2)
    (top, left), (bottom, right) = (np.array([corner, corner + 1]) * image.shape[2:] / cells).round()
    kept[..., int(top) : int(bottom), int(left) : int(right)] = 0
    return image * kept


def _jitter(spread: float, image: Tensor, copy: int, batch: Batch) -> Tensor:
    return JitterSpectrum(spread=spread).apply(image, batch.streams)


def _crop(least: float, image: Tensor, copy: int, batch: Batch) -> Tensor:
    sides, window = image.shape[2:], image
    for axis, side in enumerate(sides, 2):
        length = max(int(side * (least + (1 - least) * (copy + 1) / _COPIES)), 1)
        window = window.narrow(axis, (side - length) // 2, length)
    return resized(window, sides)


def _shift(most: float, image: Tensor, copy: int, batch: Batch) -> Tensor:
    pixels = round(most * (copy + 1) / _COPIES)
    return F.pad(image, (pixels, -pixels, pixels, -pixels))


def _family(change: Callable[..., Tensor], settings: Iterable[object]) -> Iterator[Transform]:
    return (_Operation(change, setting) for setting in settings)


OPERATIONS: tuple[Transform, ...] = (
    _Operation(_darken, None, 1),
    *_family(_turn, range(30, 301, 30)),
    *(_Operation(_darken, None, scales) for scales in range(1, 11)),
    *(DiverseInput(probability=1, ratio=percent / 100) for percent in range(110, 156, 5)),
    *(ShuffleBlocks(copies=10, blocks=blocks, angle=0, strips=True) for blocks in range(3, 13)),
    *(_Operation(_mix, share, partners * _MIXED_SCALES) for share in (0.2, 0.4) for partners in range(1, 6)),
    *(_Operation(_drop, tenths, len(tenths)) for tenths in _DROP_RATES),
    *_family(_blank, range(2, 12)),
    *(_Operation(_jitter, tenths / 10, 10) for tenths in range(1, 10)),
    *_family(_crop, (tenths / 10 for tenths in range(1, 10))),
    *_family(_shift, (percent / 100 for percent in range(50, 91, 5))),
)
_COUNTS = np.array([operation.copies for operation in OPERATIONS])


class Sample(NamedTuple):
    """One copy of a pair of operations. `weight` is its share of the step's gradient."""

    pair: tuple[int, int]
    copy: int
    weight: float

    def view(self, image: Tensor, batch: Batch) -> Tensor:
        first, second = (OPERATIONS[index] for index in self.pair)
        return second(first(image, self.copy % first.copies, batch), self.copy // first.copies, batch)


@dataclass(frozen=True, kw_only=True)
class LearnedOperations:
    """Each step draws `pairs` pairs, and shares `samples` gradients among them by their numbers of copies.

    The published method takes every copy once, 100 a step on average. A fixed number estimates the same mean,
    and gives every image of a batch the same number of passes.
    """

    pairs: int = 3
    samples: int = 100
    rate: float = 0.01

    def __post_init__(self) -> None:
        require_in("L2T's pairs", self.pairs, f"[1, {MAX_COPIES}]")
        require_in("L2T's samples", self.samples, f"[1, {MAX_COPIES}]")
        require(self.samples >= self.pairs, f"L2T needs a sample for each of its {self.pairs} pairs.")
        require_in("L2T's rate", self.rate, "[0, 1000]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, scores: np.ndarray | None, batch: Batch
    ) -> tuple[Tensor, np.ndarray]:
        scores = np.zeros((len(images), len(OPERATIONS))) if scores is None else scores
        chances = np.exp(scores - scores.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        plans = [list(self.draw(*pair)) for pair in zip(batch.streams.host, chances, strict=True)]
        alone = [
            replace(batch, labels=labels, streams=batch.streams.of_rows([row]))
            for row, labels in enumerate(batch.labels.split(1))
        ]
        total, losses = torch.zeros_like(images), []
        for samples in zip(*plans, strict=True):
            weights = beside(images, np.array([sample.weight for sample in samples])).view(-1, 1, 1, 1)
            total += weights * pulled_back(gradient_at, partial(_views, samples, alone), images)
            losses.append(gradient_at.losses)
        # A broken gradient is already on record, and must not stop the next draw.
        values = torch.stack(losses, 1).nan_to_num(0, 0, 0).tolist()
        return total, scores + self.rate * np.stack(list(map(_slope, chances, plans, values)))

    def draw(self, stream: np.random.Generator, chances: np.ndarray) -> Iterator[Sample]:
        pairs = stream.choice(len(OPERATIONS), (self.pairs, 2), p=chances)
        copies = _COUNTS[pairs].prod(1)
        ends = (copies.cumsum() * (self.samples - self.pairs) / copies.sum()).round().astype(int)
        for (first, second), count, share in zip(pairs, copies, 1 + np.diff(ends, prepend=0), strict=True):
            # Evenly spaced from a random start, so that every copy is as likely as any other.
            for copy in (np.arange(share) * count + stream.integers(count)) // share:
                yield Sample((int(first), int(second)), int(copy), 1 / (share * self.pairs))


def _views(samples: Iterable[Sample], alone: Iterable[Batch], images: Tensor) -> Tensor:
    return torch.cat(list(map(Sample.view, samples, images.split(1), alone)))


def _slope(chances: np.ndarray, samples: Iterable[Sample], losses: Iterable[float]) -> np.ndarray:
    """The gradient, with respect to the scores, of the mean over pairs of their chance times their loss."""
    slope = np.zeros_like(chances)
    for sample, loss in zip(samples, losses, strict=True):
        gain = sample.weight * loss * chances[list(sample.pair)].prod()
        slope += gain * (np.bincount(sample.pair, minlength=len(chances)) - 2 * chances)
    return slope
