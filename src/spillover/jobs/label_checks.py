"""Refuse labels that a model cannot have been trained on."""

import numpy as np
import torch

from spillover.core.errors import SpilloverError
from spillover.core.keywords import spelled
from spillover.core.statistics import binomial_tail
from spillover.data.dataset import Dataset
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches
from spillover.engine.predictor import Predictor

_MOST_CHECKED, _CHECKED_AT_ONCE = 64, 4
# "Near chance" is less than this share of the way from chance to perfect.
_LEAST_SKILL = 0.2


def check_labels(dataset: Dataset, framing: Framing, model: str, predict: Predictor, classes: int) -> None:
    check_range(dataset, model, classes)
    _check_accuracy(dataset, framing, model, predict, 1 / classes)


def check_range(dataset: Dataset, model: str, classes: int) -> None:
    base = dataset.label_base
    for item in dataset.items:
        for value in (item.label, item.target):
            if isinstance(value, int) and not 0 <= value < classes:
                fits_other_base = value == (-1 if base else classes)
                others = f"other labels, or {spelled('ignore_labels', True)}"
                raise SpilloverError(
                    f"{item.source} has the class {value + base} in {dataset.labels_from}, but "
                    f"{model} has classes {base} to {classes - 1 + base}. "
                    f"Try {spelled('label_base', 1 - base) if fits_other_base else others}."
                )


def _check_accuracy(
    dataset: Dataset, framing: Framing, model: str, predict: Predictor, chance: float
) -> None:
    items = dataset.items
    sample = [items[index] for index in np.random.default_rng(0).permutation(len(items))[:_MOST_CHECKED]]
    offsets: list[int] = []
    for batch in in_batches(sample, _CHECKED_AT_ONCE):
        predicted = predict(framing.read_all([item.path for item in batch]))
        offsets += (predicted - torch.tensor([item.label for item in batch])).tolist()
        enough = len(offsets) * (chance + _LEAST_SKILL * (1 - chance))
        if offsets.count(0) >= enough and binomial_tail(offsets.count(0), len(offsets), chance) < 1e-3:
            return
    if offsets.count(0) >= enough:
        return
    # Reading the labels from the other base would move them by one.
    base = dataset.label_base
    shifted = offsets.count(1 if base else -1)
    height, width = framing.size
    advice = (
        f"Check that the labels in {dataset.labels_from} are this model's classes, "
        f"and that it is trained and takes [0, 1] images of {height}x{width}."
    )
    if not predict.network.classifier.states_input:
        advice += " If it takes other values, say so, as in model.onnx(input=0-255)."
    if shifted >= enough:
        advice = f"With {spelled('label_base', 1 - base)} it would get {shifted} right."
    elif len(offsets) < _CHECKED_AT_ONCE:
        return  # A good model can miss a few images.
    raise SpilloverError(
        f"{model} gets {offsets.count(0)} of {len(offsets)} clean images right, which is near chance. "
        + advice
    )
