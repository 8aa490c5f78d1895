"""An audit's surrogates, which know the user's classes where that can be had."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.selection import USEFUL_SKILL, is_enough, knows_classes, labels_of
from spillover.core.errors import require
from spillover.core.files import short_hash
from spillover.core.imagenet import IMAGENET_CLASSES
from spillover.core.keywords import spelled
from spillover.core.statistics import skill
from spillover.data.pipeline import in_batches, read_ahead
from spillover.engine.predictor import Predictor
from spillover.jobs.inputs import predictions
from spillover.models.class_order import in_order_of
from spillover.models.classifier import Classifier
from spillover.models.fitted import (
    SMALL_NETWORKS,
    as_small_surrogate,
    features_of,
    fitted_head,
    headless,
    small_network,
    suited_to,
    trained_small_network,
    with_head,
)
from spillover.parts.auto import SMALL_SIDE
from spillover.store.fitted import read_fitted, write_fitted
from spillover.store.run_folder import ATTEMPTS, RunFolder

_LEAST_FOR_SMALL, _BATCH = 100, 16
# A head gains little from more images than these.
_FOR_A_HEAD, _FOR_A_CLASS = 600, 40


class Candidate(NamedTuple):
    """Without an `accuracy` on the audited images, it is good for a label-free attack alone."""

    model: Classifier
    accuracy: float | None


class SurrogateMaker:
    """Makes surrogates from the spare images, and tries them on the audited ones.

    `lack` says what is missing, if they are weaker than an attacker's would be.
    """

    def __init__(self, inputs: AuditInputs, checked: CheckedModel, folder: RunFolder) -> None:
        self.inputs, self.framing = inputs, inputs.framing
        self.device, self.progress = inputs.job.device, inputs.job.progress
        self.audited, self.labels, self.spare = checked.dataset.items, checked.labels, checked.spare
        self.classes, self.folder, self.lack = checked.classes, folder, ""
        self.class_names = checked.class_names
        self.notes: list[str] = []
        self._unsaved: dict[Path, dict[str, np.ndarray]] = {}
        self._like = torch.empty(0, *self.framing.shape, device=self.device)

    def candidates(self, backbones: Sequence[Classifier]) -> list[Candidate]:
        own, small = [*map(self._own, self.inputs.surrogates)], [*self._small()] if backbones else []
        found = [Candidate(*each) for each in (*own, *small, *map(self._from_backbone, backbones))]
        has_small_images = self.inputs.settings.has_small_images and self.classes != IMAGENET_CLASSES
        if not any(each.accuracy for each in found) or (has_small_images and not own and not small):
            self.lack = (
                f"too few labelled images are spare to fit surrogates on. Give more, or {spelled('fit')}."
            )
        return found

    def save(self) -> None:
        for file, weights in self._unsaved.items():
            write_fitted(file, weights)

    def _kept(self, name: object, module: nn.Module, fit: Callable[[], nn.Module]) -> nn.Module:
        """`module` with the weights that this folder holds for it, or else what `fit` gives."""
        file = self.folder.path / ATTEMPTS / f"{short_hash(name)}.safetensors"
        if (saved := read_fitted(file)).keys() == module.state_dict().keys():
            module.load_state_dict({key: torch.tensor(value) for key, value in saved.items()})
            return module
        fitted = fit()
        self._unsaved[file] = {key: value.contiguous().numpy() for key, value in fitted.state_dict().items()}
        return fitted

    def _own(self, model: Classifier) -> tuple[Classifier, float | None]:
        model = in_order_of(self.class_names, model)
        classes = model.require_surrogate(self._like).classes
        require(
            classes >= self.classes, f"{model.name} has {classes} classes, but the model has {self.classes}."
        )
        accuracy = self._accuracy(model)
        require(
            accuracy is not None,
            f"The audit is invalid: the surrogate {model.name} gets too few clean images right to be of use. "
            f"Check its classes and preprocessing, or give it as {spelled('backbone')}.",
        )
        return model, accuracy

    def _small(self) -> Iterator[tuple[Classifier, float | None]]:
        if max(self.framing.size) <= SMALL_SIDE and len(self.spare) >= _LEAST_FOR_SMALL:
            images = self.framing.read_all([item.path for item in self.spare])
            for kind in SMALL_NETWORKS:
                self.progress.start(f"Training a small {kind} CNN")
                seed, labels = self.inputs.settings.options.seed, labels_of(self.spare)
                fit = partial(trained_small_network, kind, images, labels, self.classes, seed)
                model = as_small_surrogate(
                    kind, self._kept(kind, small_network(kind, images, self.classes), fit), images
                )
                if accuracy := self._accuracy(model):
                    yield model, accuracy

    def _from_backbone(self, backbone: Classifier) -> tuple[Classifier, float | None]:
        self.progress.start(f"Trying {backbone.name}")
        backbone = suited_to(backbone, self._like)
        fits = self.labels.max() < backbone.require_surrogate(self._like).classes
        if fits and knows_classes(backbone, self.audited, self.labels, self.framing, self.device):
            accuracy, reason = self._accuracy(backbone), "it gets too few of the images right"
            model = backbone
        elif is_enough(len(self.spare), len({item.label for item in self.spare})):
            model = self._fitted(backbone)
            accuracy, reason = self._accuracy(model), "a head fitted on it gets too few of the images right"
        else:
            accuracy, reason = None, "there are too few labelled images to fit it a head"
        if accuracy is None:
            self.notes.append(
                f"{backbone.name} serves only a label-free attack, which is weaker, because {reason}."
            )
            return backbone, None
        return model, accuracy

    def _fitted(self, backbone: Classifier) -> Classifier:
        trunk, spare = (
            headless(backbone, self.device),
            self.spare[: max(_FOR_A_HEAD, _FOR_A_CLASS * self.classes)],
        )

        def fit() -> nn.Module:
            self.progress.start(f"Fitting a head on {backbone.name}", len(spare))
            features = []
            for images in read_ahead(
                self.framing.read_all, in_batches([item.path for item in spare], _BATCH)
            ):
                features.append(features_of(trunk, images))
                self.progress.advance(len(images))
            return fitted_head(torch.cat(features), labels_of(spare), self.classes)

        width = features_of(trunk, self.framing.read_all([spare[0].path])).shape[1]
        empty = nn.utils.skip_init(nn.Linear, width, self.classes).requires_grad_(False)
        return with_head(trunk, self._kept(backbone.describe(self.framing.shape, self.device), empty, fit))

    def _accuracy(self, model: Classifier) -> float | None:
        predict = Predictor(model, self.framing.shape, 0, self.device)
        predicted = predictions(predict, self.audited, self.framing)
        is_useful = skill(predicted, self.labels)[0] >= USEFUL_SKILL
        return float((predicted == self.labels).numpy().mean()) if is_useful else None
