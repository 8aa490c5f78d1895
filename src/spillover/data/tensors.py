"""Checks on the tensors that callers hand to the Python API."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.errors import require
from spillover.core.goal import Goal

Labels = Tensor | Sequence[int]
_ROUNDING = 1e-4


def checked_images(images: Tensor, what: str = "images") -> Tensor:
    require(isinstance(images, Tensor), f"{what} must be a tensor; got {type(images).__name__}.")
    require(
        images.ndim == 4 and images.shape[1] in (1, 3) and images.numel(),
        f"{what} must be shaped (batch, 1 or 3 channels, height, width); got {tuple(images.shape)}.",
    )
    require(
        images.is_floating_point(), f"{what} must be floats in [0, 1]; got {images.dtype}. Divide by 255."
    )
    low, high = (bound.item() for bound in images.detach().aminmax())
    require(
        low >= -_ROUNDING and high <= 1 + _ROUNDING,
        f"{what} must lie in [0, 1], but span {low:.3g} to {high:.3g}. "
        "Pass them unnormalised, and give mean= and std= to load_model.",
    )
    images = images.detach().clamp(0, 1) if low < 0 or high > 1 else images.detach()
    if images.dtype.itemsize >= 4:
        return images
    # Half precision cannot hold an 8-bit level exactly, and the slip would cost a level of the budget.
    levels = (255 * images.float()).round() / 255
    return torch.where(levels.to(images.dtype) == images, levels, images.float())


def checked_labels(labels: Labels, count: int, classes: int, what: str = "labels") -> Tensor:
    values = torch.as_tensor(labels).cpu()
    require(
        values.shape == (count,) and not values.is_floating_point(),
        f"{what} must be {count} whole numbers; got {values.dtype} shaped {tuple(values.shape)}.",
    )
    low, high = int(values.min()), int(values.max())
    require(
        low >= 0 and high < classes,
        f"{what} span {low} to {high}, but the model's classes are 0 to {classes - 1}.",
    )
    return values.long().clone()


def checked_goal(labels: Labels, targets: Labels | None, count: int, classes: int) -> Goal:
    """`classes` is 0 for a model that gives labels alone."""
    require(labels is not None, "Give labels: the images' classes, or the model's own predictions.")
    truth = checked_labels(labels, count, classes or sys.maxsize)
    aims = None if targets is None else checked_labels(targets, count, classes or sys.maxsize, "targets")
    require(
        aims is None or (aims != truth).all(),
        "Some targets are their images' own labels, which is no attack.",
    )
    return Goal.of(truth, aims)


def goal_of(attack: Attack, labels: Labels, targets: Labels | None, count: int, classes: int) -> Goal:
    require(
        attack.targeted == (targets is not None), "Give targets= for a targeted attack, and only for one."
    )
    return checked_goal(labels, targets, count, classes)
