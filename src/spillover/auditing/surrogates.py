"""The attacks of an audit, on surrogates that know the user's classes where that can be had."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.selection import USEFUL_SKILL, is_enough, knows_classes, labels_of
from spillover.auditing.settings import BUDGETS, NOISE
from spillover.core.attack import Attack
from spillover.core.errors import require
from spillover.core.keywords import spelled
from spillover.core.statistics import skill
from spillover.data.pipeline import in_batches, read_ahead
from spillover.engine.crafter import Adapted, adapted
from spillover.engine.predictor import Predictor
from spillover.jobs.inputs import predictions
from spillover.models.classifier import Classifier
from spillover.models.fitted import SMALL_NETWORKS, headless, small_network, suited_to, with_head
from spillover.parts.auto import SMALL_SIDE

LABEL_FREE = "auto+fda"
_LEAST_FOR_SMALL, _BATCH = 100, 16
# A head gains little from more images than these.
_FOR_A_HEAD, _FOR_A_CLASS = 600, 40


class Trial(NamedTuple):
    """One attack on one surrogate or ensemble. `accuracy` is the surrogate's on the audited images."""

    spec: str | Attack
    surrogates: tuple[Classifier, ...]
    accuracy: float | None = None

    @property
    def method(self) -> str:
        return self.spec if isinstance(self.spec, str) else self.spec.name

    @property
    def name(self) -> str:
        on = self.surrogates[0].name if len(self.surrogates) == 1 else "all of them together"
        return "Random noise" if self.spec == NOISE else f"{self.method} on {on}"

    def adapted(self, inputs: AuditInputs) -> Adapted:
        """As it will run, at the default budget."""
        attack = inputs.settings.build(self.spec, BUDGETS[-1])
        return adapted(attack, self.surrogates, inputs.framing.shape, inputs.job.device)


class SurrogateMaker:
    """Makes surrogates from the spare images, and tries them on the audited ones."""

    def __init__(self, inputs: AuditInputs, checked: CheckedModel) -> None:
        self.inputs, self.framing, self.device, self.progress = (
            inputs,
            inputs.framing,
            inputs.job.device,
            inputs.job.progress,
        )
        self.audited, self.labels, self.spare, self.classes = (
            checked.dataset.items,
            checked.labels,
            checked.spare,
            checked.classes,
        )
        self.notes: list[str] = []
        self._like = torch.empty(0, *self.framing.shape, device=self.device)

    def trials(self, backbones: Sequence[Classifier]) -> list[Trial]:
        small, specs = self._small() if backbones else (), self.inputs.settings.attacks
        found = [*map(self._own, self.inputs.surrogates), *small, *map(self._from_backbone, backbones)]
        useful = [(model, accuracy) for model, accuracy in found if accuracy is not None]
        trials = [Trial(spec, (model,), accuracy) for model, accuracy in useful for spec in specs]
        trials += [Trial(LABEL_FREE, (model,)) for model, accuracy in found if accuracy is None]
        are_alike = len({model.profile(self._like).classes for model, _ in useful}) == 1
        if self.inputs.settings.effort.together and len(useful) > 1 and are_alike:
            trials.append(Trial(specs[0], tuple(model for model, _ in useful)))
        return [*trials, Trial(NOISE, trials[0].surrogates)]

    def _own(self, model: Classifier) -> tuple[Classifier, float | None]:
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
                model = small_network(
                    kind, images, labels_of(self.spare), self.classes, self.inputs.settings.options.seed
                )
                if accuracy := self._accuracy(model):
                    yield model, accuracy

    def _from_backbone(self, backbone: Classifier) -> tuple[Classifier, float | None]:
        """Without an accuracy, it is good for a label-free attack alone."""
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
                f"{backbone.name} ran a label-free attack, because {reason}. "
                "That attack is weaker, so the model may be easier to fool than it looks."
            )
            return backbone, None
        return model, accuracy

    def _fitted(self, backbone: Classifier) -> Classifier:
        trunk, features = headless(backbone, self.device), []
        spare = self.spare[: max(_FOR_A_HEAD, _FOR_A_CLASS * self.classes)]
        self.progress.start(f"Fitting a head on {backbone.name}", len(spare))
        for images in read_ahead(self.framing.read_all, in_batches([item.path for item in spare], _BATCH)):
            with torch.no_grad():
                features.append(trunk.body(trunk.preprocess(images.to(self.device))).float().cpu())
            self.progress.advance(len(images))
        return with_head(trunk, torch.cat(features), labels_of(spare), self.classes)

    def _accuracy(self, model: Classifier) -> float | None:
        predict = Predictor(model, self.framing.shape, 0, self.device)
        predicted = predictions(predict, self.audited, self.framing)
        is_useful = skill(predicted, self.labels)[0] >= USEFUL_SKILL
        return float((predicted == self.labels).numpy().mean()) if is_useful else None
