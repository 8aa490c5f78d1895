"""The audited model with its images, once every check has passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.core.progress import Progress
from spillover.data.class_names import Classes
from spillover.data.dataset import Dataset, Item
from spillover.data.images import Framing
from spillover.engine.predictor import Predictor
from spillover.models.classifier import Classifier
from spillover.models.preprocessing import Preprocessing
from spillover.workflows.auditing import checks
from spillover.workflows.auditing.selection import audited_count, classes_of, labelled, labels_of, unseen
from spillover.workflows.auditing.trials import knows_classes, predictions


@dataclass(frozen=True)
class Subject:
    """`answers` are the model's for the `audited` images. They are also the `labels` where the data has none.

    `preprocessing` is what the checks found for a model that states none.
    """

    model: Classifier
    preprocessing: Preprocessing | None
    predict: Predictor
    dataset: Dataset
    classes: Classes
    class_names: list[str] | None
    audited: Sequence[Item]
    spare: Sequence[Item]
    labels: Tensor
    answers: Tensor
    checks: list[str]


def examine(
    model: Classifier,
    pool: Dataset,
    fit: Dataset | None,
    backbones: Sequence[Classifier],
    *,
    limit: int,
    framing: Framing,
    device: torch.device,
    batch_size: int | None,
    progress: Progress,
) -> Subject:
    """The audited images are the first of `pool`. The spare ones are `fit`, or else the rest."""
    progress.start(f"Checking {model.name}")
    predictor_of = partial(Predictor, shape=framing.shape, count=0, device=device, batch_size=batch_size)
    predict = predictor_of(model)
    passed = [checks.check_repeatable(predict, framing.read_all([item.path for item in pool.items[:16]]))]
    classes = classes_of(predict, pool, framing)
    dataset, names = labelled(pool, classes), classes.shown(pool)
    items, count, adopted = dataset.items, limit, None
    if dataset.labels_from:
        model, adopted, finding = checks.settle_preprocessing(model, predictor_of, items, framing)
        predict, passed = predictor_of(model), [*passed, finding]
        if (
            backbones
            and fit is None
            and not knows_classes(backbones[0], items, labels_of(items), framing, device)
        ):
            count = audited_count(items, limit)
    audited, spare = items[:count], items[count:] if dataset.labels_from else []
    if fit is not None:
        fit = labelled(fit, classes)
        require(fit.labels_from, "The images to fit on need labels.")
        spare = fit.items
    answers = predictions(predict, audited, framing)
    if dataset.labels_from:
        labels = labels_of(audited)
        passed.append(checks.check_class_order(model.name, answers, labels, partial(class_name, names)))
        passed.append(checks.check_accuracy(model.name, answers, labels))
    else:
        labels = answers
        passed.append(checks.check_varied(model.name, answers))
    spare = unseen(spare, audited, framing) if backbones else []
    return Subject(model, adopted, predict, dataset, classes, names, audited, spare, labels, answers, passed)


def class_name(names: Sequence[str] | None, index: int) -> str:
    return names[index] if names and index < len(names) else str(index)
