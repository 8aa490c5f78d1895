"""How many images are kept spare, and what their classes are."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from spillover.core.class_names import Classes
from spillover.core.errors import SpilloverError, require, some
from spillover.core.files import MAX_BYTES, require_exists
from spillover.core.imagenet import IMAGENET_CLASSES
from spillover.core.keywords import spelled
from spillover.core.statistics import skill
from spillover.data.class_names import resolve
from spillover.data.dataset import Dataset, Item
from spillover.data.images import Framing
from spillover.engine.predictor import Predictor
from spillover.jobs.inputs import predictions
from spillover.jobs.label_checks import check_range
from spillover.models.classifier import Classifier

# Skill is the share of the way from chance to perfect accuracy.
USEFUL_SKILL = 0.4
# Images per class: what a head would like, and the fewest that it is fitted on.
_WANTED_PER_CLASS, _LEAST_PER_CLASS, _LEAST_SPARE = 25, 3, 12


def audited_count(items: Sequence[Item], limit: int) -> int:
    """As many as leave enough to fit heads on; or, where no split could, as many as there are."""
    classes = len({item.label for item in items})
    spare = min(len(items) // 2, _WANTED_PER_CLASS * classes)
    return min(limit, len(items) - (spare if is_enough(spare, classes) else 0))


def is_enough(spare: int, classes: int) -> bool:
    return spare >= max(_LEAST_SPARE, _LEAST_PER_CLASS * classes)


def labels_of(items: Sequence[Item]) -> Tensor:
    return torch.tensor([item.label for item in items])


def knows_classes(
    backbone: Classifier, items: Sequence[Item], labels: Tensor, framing: Framing, device: torch.device
) -> bool:
    """Whether the labels are ImageNet's. Another head may be untrained, and sort a few images by luck."""
    predict, count = Predictor(backbone, framing.shape, 0, device), 32
    if predict.classes != IMAGENET_CLASSES:
        return False
    return skill(predictions(predict, items[:count], framing), labels[:count])[0] >= USEFUL_SKILL


def read_class_names(classes: str | Path | Sequence[str] | None) -> list[str] | None:
    if not isinstance(classes, str | Path):
        return None if classes is None else list(map(str, classes))
    path = Path(classes)
    require_exists(path)
    require(path.stat().st_size <= MAX_BYTES, f"{path} is too large to be a list of class names.")
    try:
        names = [" ".join(line.split()) for line in path.read_text("utf-8-sig").strip().splitlines()]
    except UnicodeError:
        raise SpilloverError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    require(len(names) > 1 and all(names), f"{path} must hold one class name on each line, with no gaps.")
    return names


def classes_of(predict: Predictor, dataset: Dataset, framing: Framing) -> Classes:
    """For a model that gives labels alone, the data and its answers say how many classes there are."""
    model = predict.network.classifier
    names, order, count = model.class_names, dataset.class_order, predict.classes
    require(
        not (names and count) or len(names or ()) in (count, count + (count == IMAGENET_CLASSES)),
        f"{len(names or ())} class names are given, but {model.name} has {count} classes.",
    )
    if not count and not names:
        answers = predict(framing.read_all([item.path for item in dataset.items[:32]])).tolist()
        count = max(
            len(order),
            1 + max(answers + [item.label for item in dataset.items if isinstance(item.label, int)]),
        )
        imagenet = Classes(model.name, IMAGENET_CLASSES, None)
        count = (
            IMAGENET_CLASSES
            if len(order) < count <= IMAGENET_CLASSES and order and all(map(imagenet.matches, order))
            else count
        )
    return Classes(model.name, count or len(names or ()), names)


def labelled(dataset: Dataset, classes: Classes) -> Dataset:
    """With every class as an index. An audit never drops labels that it cannot place."""
    if classes.names and all(name.isdecimal() for name in classes.names):
        # Numbers that are names, as where ImageFolder has put the folder 10 before the folder 2.
        names = {int(name) - dataset.label_base: name for name in classes.names}
        items = [item._replace(label=names.get(item.label, item.label)) for item in dataset.items]  # type: ignore[arg-type]
        dataset = replace(dataset, items=items)
    resolved = resolve(dataset, classes)
    require(
        resolved.labels_from or len(dataset.class_order) < 2,
        f"The audit is invalid: the {len(dataset.class_order)} folders "
        f"({some(dataset.class_order)}) cannot be "
        f"matched with the {classes.count} classes of {classes.model}. List its classes in order "
        f"with {spelled('classes')}, or pass {spelled('ignore_labels', True)} if they are not classes.",
    )
    check_range(resolved, classes.model, classes.count)
    return resolved
