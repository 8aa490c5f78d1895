"""Open the data for some models, and check all that is cheap to check before any long work."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.core.class_names import Classes
from spillover.core.errors import Problems, SpilloverError
from spillover.core.keywords import spelled
from spillover.core.options import Data, DataOptions, FramingOptions, Models
from spillover.data.class_names import resolve
from spillover.data.dataset import Dataset, Item
from spillover.data.images import Framing, Stored, open_picture
from spillover.data.pipeline import in_batches, read_ahead
from spillover.data.sources import open_dataset
from spillover.engine.predictor import Predictor
from spillover.jobs.job import Job
from spillover.jobs.label_checks import check_labels
from spillover.models.class_order import in_order_of
from spillover.models.classifier import CannotRunError, Classifier, require_same_classes
from spillover.models.loaders import as_list, load_model

DEFAULT_SIZE = (224, 224)
_IMAGES_FOR_SIZE, _READ_AT_ONCE = 33, 32
Choose = Callable[[Dataset], Dataset]


def framing_for(
    classifier: Classifier, options: FramingOptions, device: torch.device, images: Sequence[Stored] = ()
) -> Framing:
    """A model that states no size gets the smaller of 224 and the images' usual one, if it runs on that."""
    size, is_guess = options.size, options.size is None and classifier.size is None
    sizes = [(size, size) if isinstance(size, int) else size or classifier.size or DEFAULT_SIZE]
    if is_guess and images:
        # Enlarging small images would average most of an attack away, so a few odd sizes must not decide.
        own = sorted(
            (open_picture(image).size[::-1] for image in images[:_IMAGES_FOR_SIZE]),
            key=lambda sides: (math.prod(sides), sides),
        )
        sizes = sorted([own[(len(own) - 1) // 2], DEFAULT_SIZE], key=max)
    for sides in sizes:
        try:
            classifier.profile(torch.empty(0, *Framing(sides, 3, options.resize).shape, device=device))
            return Framing(sides, classifier.channels or 3, options.resize)
        except CannotRunError as error:
            failure = f"{error} Give its size with {spelled('size')}." if is_guess else str(error)
    raise SpilloverError(failure)


def opened(
    job: Job,
    data: Data | Dataset,
    options: DataOptions,
    problems: Problems,
    choose: Choose = lambda whole: whole,
) -> Dataset:
    """The images that `choose` picks from the data, once each is known to decode."""
    return choose(open_dataset(data, options)).verified(options.skip_bad, problems, job.progress, job.team)


def predictions(predict: Callable[[Tensor], Tensor], items: Sequence[Item], framing: Framing) -> Tensor:
    batches = in_batches([item.path for item in items], _READ_AT_ONCE)
    return torch.cat([predict(images) for images in read_ahead(framing.read_all, batches)])


@dataclass(frozen=True)
class Inputs:
    """Data whose labels are indices of the `classes` of the first of the `models`, if it has labels."""

    dataset: Dataset
    framing: Framing
    classes: int
    class_names: list[str] | None
    models: list[Classifier]

    @classmethod
    def of(cls, dataset: Dataset, framing: Framing, classes: int, models: list[Classifier]) -> "Inputs":
        named = Classes(models[0].name, classes, models[0].class_names)
        return cls(resolve(dataset, named), framing, classes, named.shown(dataset.class_order), models)

    def check(self, job: Job, model: Classifier, with_labels: bool = True) -> None:
        """A model, with its classes in this order, runs on these images and knows their labels."""
        predict = Predictor(model, self.framing.shape, 0, job.device)
        require_same_classes(model.name, predict.classes, self.classes or predict.classes)
        if self.dataset.labels_from and with_labels:
            check_labels(self.dataset, self.framing, model.name, predict, self.classes or sys.maxsize)

    def labels(self, job: Job) -> list[int]:
        """The data's labels, or where it has none the first model's predictions."""
        items = self.dataset.items
        if self.dataset.labels_from:
            return [item.label for item in items]  # type: ignore[misc]
        predict = Predictor(self.models[0], self.framing.shape, len(items), job.device)
        batches, found = job.team.share(in_batches(items, 8 * _READ_AT_ONCE)), []
        job.progress.start(f"Labelling with {self.models[0].name}", sum(map(len, batches)))
        for batch in batches:
            found.append(predictions(predict, batch, self.framing).tolist())
            job.progress.advance(len(batch))
        return [label for batch in job.team.gather_shares(found) for label in batch]


def checked_inputs(
    job: Job,
    data: Data,
    kept: Models,
    others: Models,
    options: DataOptions,
    problems: Problems,
    choose: Choose = lambda whole: whole,
) -> Inputs:
    """Raise every problem together, with those already in `problems`. The first `kept` model is the
    surrogate that decides the size and the classes. `others` are loaded one at a time, and let go."""
    dataset = None
    with problems:
        dataset = opened(job, data, options, problems, choose)
    inputs = with_models(job, dataset, kept, others, options, problems)
    problems.raise_any()
    if inputs is None:
        raise SpilloverError("Give at least one surrogate.")
    return inputs


def with_models(
    job: Job,
    dataset: Dataset | None,
    kept: Models,
    others: Models,
    options: FramingOptions,
    problems: Problems,
) -> Inputs | None:
    """As `checked_inputs`, for data that is open, or failed to. What is wrong is left in `problems`."""
    inputs, models, labels_fit = None, [], False
    job.progress.start("Checking models")
    for index, model in enumerate([*as_list(kept), *as_list(others)]):
        with problems:
            classifier = in_order_of(inputs.class_names if inputs else None, load_model(model))
            if index < len(as_list(kept)):
                models.append(classifier)
            if index == 0 and dataset:
                framing = framing_for(classifier, options, job.device, [item.path for item in dataset.items])
                classes = classifier.require_surrogate(
                    torch.empty(0, *framing.shape, device=job.device)
                ).classes
                inputs = Inputs.of(dataset, framing, classes, models)
            if inputs:
                # Labels that the surrogate refuses would be refused again by every other model.
                inputs.check(job, classifier, with_labels=index == 0 or labels_fit)
                labels_fit = True
    return inputs
