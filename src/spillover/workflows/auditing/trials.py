"""The attacks of an audit, on surrogates that know the user's classes where that can be had."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.errors import require
from spillover.core.files import short_hash
from spillover.core.progress import Progress
from spillover.data.dataset import Item
from spillover.data.imagenet import IMAGENET_CLASSES
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches, read_ahead
from spillover.engine.craft import adapted
from spillover.engine.predictor import Predictor
from spillover.evaluation.statistics import skill
from spillover.models.classifier import Classifier
from spillover.models.stand_ins import SMALL_NETWORKS, headless, small_network, suited_to, with_head
from spillover.parts.auto import SMALL_SIDE
from spillover.workflows.auditing.selection import is_enough, labels_of
from spillover.workflows.auditing.settings import BUDGETS, Settings

LABEL_FREE, NOISE = "auto+fda", "noise"
# Skill is the share of the way from chance to perfect accuracy.
_USEFUL_SKILL = 0.4
_LEAST_FOR_SMALL, _BATCH = 100, 16
# A head gains little from more images than these.
_FOR_A_HEAD, _FOR_A_CLASS = 600, 40


class Trial(NamedTuple):
    """One attack on one surrogate or ensemble. `accuracy` is the surrogate's on the audited images."""

    spec: str
    surrogates: tuple[Classifier, ...]
    accuracy: float | None = None

    @property
    def name(self) -> str:
        on = self.surrogates[0].name if len(self.surrogates) == 1 else "all of them together"
        return "Random noise" if self.spec == NOISE else f"{self.spec} on {on}"

    def attack(self, settings: Settings, framing: Framing, device: torch.device) -> tuple[Attack, list[str]]:
        """As it will run, at the default budget, with notes on the recipes that it was given."""
        return adapted(settings.build(self.spec, BUDGETS[-1]), self.surrogates, framing.shape, device)


def recipe_hashes(
    trials: Sequence[Trial], settings: Settings, framing: Framing, device: torch.device
) -> dict[str, str]:
    """A spec does not settle these attacks: their recipes change with a release, or with `tune`."""
    attacks = {trial.name: trial.attack(settings, framing, device) for trial in trials}
    return {name: short_hash(attack.describe()) for name, (attack, recipes) in attacks.items() if recipes}


def predictions(predict: Predictor, items: Sequence[Item], framing: Framing) -> Tensor:
    batches = in_batches([item.path for item in items], 2 * _BATCH)
    return torch.cat([predict(images) for images in read_ahead(framing.read_all, batches)])


def knows_classes(
    backbone: Classifier, items: Sequence[Item], labels: Tensor, framing: Framing, device: torch.device
) -> bool:
    """Whether the labels are ImageNet's. Another head may be untrained, and sort a few images by luck."""
    predict, count = Predictor(backbone, framing.shape, 0, device), 2 * _BATCH
    if predict.classes != IMAGENET_CLASSES:
        return False
    return skill(predictions(predict, items[:count], framing), labels[:count])[0] >= _USEFUL_SKILL


@dataclass
class Workshop:
    """Makes surrogates from the `spare` images, and tries them on the `audited` ones."""

    audited: Sequence[Item]
    labels: Tensor
    spare: Sequence[Item]
    classes: int
    framing: Framing
    device: torch.device
    seed: int
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def trials(
        self, own: Sequence[Classifier], backbones: Sequence[Classifier], specs: Sequence[str], together: bool
    ) -> list[Trial]:
        found = [
            *map(self._own, own),
            *(self._small() if backbones else ()),
            *map(self._from_backbone, backbones),
        ]
        useful = [(model, accuracy) for model, accuracy in found if accuracy is not None]
        trials = [Trial(spec, (model,), accuracy) for model, accuracy in useful for spec in specs]
        trials += [Trial(LABEL_FREE, (model,)) for model, accuracy in found if accuracy is None]
        if (
            together
            and len(useful) > 1
            and len({model.profile(self._like).classes for model, _ in useful}) == 1
        ):
            trials.append(Trial(specs[0], tuple(model for model, _ in useful)))
        return [*trials, Trial(NOISE, trials[0].surrogates)]

    @property
    def _like(self) -> Tensor:
        return torch.empty(0, *self.framing.shape, device=self.device)

    def _own(self, model: Classifier) -> tuple[Classifier, float | None]:
        classes = model.require_surrogate(self._like).classes
        require(
            classes >= self.classes, f"{model.name} has {classes} classes, but the model has {self.classes}."
        )
        accuracy = self._accuracy(model)
        require(
            accuracy is not None,
            f"The audit is invalid: the surrogate {model.name} gets too few clean images right to be of use. "
            "Check its classes and preprocessing, or give it as --backbone.",
        )
        return model, accuracy

    def _small(self) -> Iterator[tuple[Classifier, float | None]]:
        if max(self.framing.size) <= SMALL_SIDE and len(self.spare) >= _LEAST_FOR_SMALL:
            images = self.framing.read_all([item.path for item in self.spare])
            for kind in SMALL_NETWORKS:
                self.progress.start(f"Training a small {kind} CNN")
                model = small_network(kind, images, labels_of(self.spare), self.classes, self.seed)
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
        is_useful = skill(predicted, self.labels)[0] >= _USEFUL_SKILL
        return float((predicted == self.labels).numpy().mean()) if is_useful else None
