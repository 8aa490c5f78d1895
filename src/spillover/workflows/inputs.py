"""Open the data for some models, and check all that is cheap to check before any long work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spillover.core.errors import Problems, ServerError, SpilloverError
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.data.class_names import Classes, resolve
from spillover.data.dataset import Dataset
from spillover.data.images import Framing, Size, Stored, open_picture
from spillover.data.pipeline import in_batches, io_workers, read_ahead
from spillover.engine.predictor import Predictor
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import Models, as_list, load_model
from spillover.workflows.label_checks import check_labels

DEFAULT_SIZE = (224, 224)
_IMAGES_FOR_SIZE = 16


def framing_for(
    classifier: Classifier,
    size: Size | None,
    resize: str,
    device: torch.device,
    images: Sequence[Stored] = (),
) -> Framing:
    """A model that states no size gets the smaller of 224 and the images' own, if it can run on that."""
    sizes = [(size, size) if isinstance(size, int) else size or classifier.size or DEFAULT_SIZE]
    if size is None and classifier.size is None:
        own = {open_picture(image).size[::-1] for image in images[:_IMAGES_FOR_SIZE]}
        if len(own) == 1:
            sizes = sorted([*own, DEFAULT_SIZE], key=max)
    for sides in sizes:
        try:
            classifier.profile(torch.empty(0, *Framing(sides, 3, resize).shape, device=device))
            return Framing(sides, classifier.channels or 3, resize)
        except ServerError:
            raise
        except SpilloverError as error:
            is_guess = size is None and classifier.size is None
            failure = f"{error} Give its size with --size." if is_guess else str(error)
    raise SpilloverError(failure)


@dataclass(frozen=True)
class Inputs:
    """Data whose labels are indices of the surrogates' `classes`, if it has labels."""

    dataset: Dataset
    framing: Framing
    device: torch.device
    classes: int
    class_names: Sequence[str] | None

    def labels(self, classifier: Classifier, progress: Progress, team: Team) -> list[int]:
        """The data's labels, or where it has none the model's own predictions."""
        items = self.dataset.items
        if self.dataset.labels_from:
            return [item.label for item in items]  # type: ignore[misc]
        predict = Predictor(classifier, self.framing.shape, len(items), self.device)
        batches = team.share(in_batches([item.path for item in items], predict.batching.size))
        progress.start(f"Labelling with {classifier.name}", sum(map(len, batches)))
        predicted: list[Tensor] = []
        for images in read_ahead(self.framing.read_all, batches, io_workers(self.device)):
            predicted.append(predict(images))
            progress.advance(len(images))
        return [
            label for batch in team.gather_shares([each.tolist() for each in predicted]) for label in batch
        ]


def checked_inputs(
    open_data: Callable[[], Dataset],
    kept: Models,
    others: Models,
    *,
    size: Size | None,
    resize: str,
    device: torch.device,
    problems: Problems,
    progress: Progress,
) -> tuple[Inputs, list[Classifier]]:
    """Raise every problem together, with those already in `problems`. The first `kept` model is the
    surrogate that decides the size and the classes. `others` are loaded one at a time, and let go."""
    dataset, inputs, classifiers, labels_fit = None, None, [], False
    with problems:
        dataset = open_data()
    progress.start("Checking models")
    for index, model in enumerate([*as_list(kept), *as_list(others)]):
        with problems:
            classifier = load_model(model)
            if index < len(as_list(kept)):
                classifiers.append(classifier)
            if index == 0 and dataset:
                inputs = _inputs_for(classifier, dataset, size, resize, device)
            if inputs:
                classifier.offer_names(inputs.class_names)
                predict = Predictor(classifier, inputs.framing.shape, 0, device)
                require_same_classes(classifier.name, predict.classes, inputs.classes)
                # Labels that the surrogate refuses would be refused again by every other model.
                if inputs.dataset.labels_from and (index == 0 or labels_fit):
                    check_labels(inputs.dataset, inputs.framing, classifier.name, predict, inputs.classes)
                    labels_fit = True
    problems.raise_any()
    if inputs is None or not classifiers:
        raise SpilloverError("Give at least one surrogate.")
    return inputs, classifiers


def _inputs_for(
    classifier: Classifier, dataset: Dataset, size: Size | None, resize: str, device: torch.device
) -> Inputs:
    framing = framing_for(classifier, size, resize, device, [item.path for item in dataset.items])
    classes = classifier.require_surrogate(torch.empty(0, *framing.shape, device=device)).classes
    named = Classes(classifier.name, classes, classifier.class_names)
    return Inputs(resolve(dataset, named), framing, device, classes, named.shown(dataset))
