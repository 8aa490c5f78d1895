"""Open the data for a model, and check that its labels make sense before any long work."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import SpilloverError
from spillover.core.progress import Progress
from spillover.data.dataset import Dataset
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches, io_workers, read_ahead
from spillover.engine.predictor import Predictor
from spillover.models.classifier import Classifier

DEFAULT_SIZE = 224
_MOST_CHECKED, _CHECKED_AT_ONCE = 64, 4
# "Near chance" is less than this share of the way from chance to perfect.
_LEAST_SKILL = 0.2


def framing_for(classifier: Classifier, size: int | None = None, resize: str = "squash") -> Framing:
    sides = (size, size) if size is not None else classifier.size or (DEFAULT_SIZE, DEFAULT_SIZE)
    return Framing(sides, classifier.channels or 3, resize)


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    framing: Framing
    device: torch.device

    def check(self, classifier: Classifier) -> int:
        """Refuse labels that this model cannot have been trained on, and return its number of classes."""
        predict = Predictor(classifier, self.framing.shape, 0, self.device)
        if self.dataset.label_file:
            self._check_range(classifier.name, predict.classes)
            self._check_accuracy(classifier.name, predict)
        return predict.classes

    def labels(self, classifier: Classifier, progress: Progress) -> list[int]:
        """The data's labels, or where it has none the model's own predictions."""
        items = self.dataset.items
        if self.dataset.label_file:
            return [item.label for item in items if item.label is not None]
        progress.start(f"Labelling with {classifier.name}", len(items))
        predict = Predictor(classifier, self.framing.shape, len(items), self.device)
        return predict_files(predict, self.framing, [item.path for item in items], progress).tolist()

    def _check_range(self, model: str, classes: int) -> None:
        base = self.dataset.label_base
        for item in self.dataset.items:
            for value in (item.label, item.target):
                if value is not None and not 0 <= value < classes:
                    fits_other_base = value == (-1 if base else classes)
                    raise SpilloverError(
                        f"{self.dataset.label_file} gives {item.source} the class {value + base}, but "
                        f"{model} has classes {base} to {classes - 1 + base}."
                        + (f" Try --label-base {1 - base}." if fits_other_base else "")
                    )

    def _check_accuracy(self, model: str, predict: Predictor) -> None:
        items, chance = self.dataset.items, 1 / predict.classes
        sample = [items[index] for index in np.random.default_rng(0).permutation(len(items))[:_MOST_CHECKED]]
        offsets: list[int] = []
        for batch in in_batches(sample, _CHECKED_AT_ONCE):
            predicted = predict(self.framing.read_all([item.path for item in batch]))
            offsets += (predicted - torch.tensor([item.label for item in batch])).tolist()
            enough = len(offsets) * (chance + _LEAST_SKILL * (1 - chance))
            if offsets.count(0) >= enough and _luck(offsets.count(0), len(offsets), chance) < 1e-3:
                return
        if offsets.count(0) >= enough:
            return
        # Reading the labels from the other base would move them by one.
        base = self.dataset.label_base
        shifted = offsets.count(1 if base else -1)
        advice = (
            "Check that the labels are this model's classes, and that it is trained and takes [0, 1] images."
        )
        if shifted >= enough:
            advice = f"With --label-base {1 - base} it would get {shifted} right."
        elif len(offsets) < _CHECKED_AT_ONCE:
            return  # A good model can miss a few images.
        raise SpilloverError(
            f"{model} gets {offsets.count(0)} of {len(offsets)} clean images right, which is near chance. "
            + advice
        )


def _luck(hits: int, trials: int, chance: float) -> float:
    """The probability of at least this many hits by guessing."""
    guesses = torch.distributions.Binomial(trials, torch.tensor(chance, dtype=torch.float64))
    return float(guesses.log_prob(torch.arange(hits, trials + 1, dtype=torch.float64)).exp().sum())


def predict_files(predict: Predictor, framing: Framing, paths: list[Path], progress: Progress) -> Tensor:
    predicted = []
    batches = in_batches(paths, predict.batching.size)
    for images in read_ahead(framing.read_all, batches, io_workers(predict.network.device)):
        predicted += predict(images).tolist()
        progress.advance(len(images))
    return torch.tensor(predicted)
