"""From models and images to a path file."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import require, some
from spillover.core.files import differences, require_writable
from spillover.core.progress import SILENT, Progress
from spillover.core.tensors import to_levels
from spillover.data.dataset import open_dataset
from spillover.data.tensors import Labels, checked_images, checked_labels
from spillover.graph.hardware import choose_device
from spillover.methods.spec import parse_number
from spillover.models.classifier import require_same_classes
from spillover.models.loaders import ModelLike, Models, load_model, load_models
from spillover.parts.path import BackwardPath
from spillover.searching.driver import Checkpoint
from spillover.searching.search import LEAST_IMAGES, MOST_IMAGES, Settings, search_path
from spillover.workflows.inputs import Inputs, framing_for


def search(
    surrogate: ModelLike,
    validator: Models,
    data: str | Path | tuple[Tensor, Labels],
    *,
    out: str | Path | None = None,
    algorithm: str = "gradient",
    space: str = "full",
    skip_kernel: str = "ones",
    evaluations: int | None = None,
    seconds: float | None = None,
    memory_gb: float = 2.0,
    eps: float | str | None = None,
    seed: int = 0,
    limit: int | None = None,
    size: int | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    skip_bad: bool = False,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    progress: Progress = SILENT,
) -> BackwardPath:
    """Search a backward path for `surrogate` whose one-step examples fool the validators.

    `data` is a folder or label file, or a pair of images and labels. With `out`, the path is saved there,
    and the same call again resumes an interrupted search.
    """
    settings = Settings(
        algorithm=algorithm,
        space=space,
        skip_kernel=skip_kernel,
        evaluations=evaluations,
        seconds=seconds,
        eps=16 / 255 if eps is None else parse_number(str(eps), "eps"),
        seed=seed,
        batch_size=6 if batch_size is None else batch_size,
        precision=precision,
    )
    require(0 <= memory_gb < 1e6, f"The memory budget cannot be {memory_gb} GB.")
    file, where = None if out is None else Path(out), choose_device(device)
    if file:
        require_writable(file)
    finished = BackwardPath.load(file) if file and file.exists() else None
    dataset = open_dataset(data, label_base=label_base, limit=limit) if isinstance(data, str | Path) else None
    progress.start("Loading models")
    classifier, validators = load_model(surrogate), load_models(validator)
    if dataset:
        dataset = replace(dataset, items=[dataset.items[row] for row in _sample(len(dataset.items), seed)])
        inputs = Inputs(dataset.verified(skip_bad, progress), framing_for(classifier, size, resize), where)
        classes = inputs.check(classifier)
        for model in validators:
            require_same_classes(model.name, inputs.check(model), classes)
        names = [item.source for item in inputs.dataset.items]
        levels = torch.stack([to_levels(inputs.framing.read(item.path)) for item in inputs.dataset.items])
        labels = torch.tensor(inputs.labels(classifier, progress))
    else:
        require(
            isinstance(data, tuple | list) and len(data) == 2,
            "data must be a folder, or a pair of images and labels.",
        )
        images = checked_images(data[0])  # type: ignore[index, arg-type]
        example = images[:1].to(where)
        classes = classifier.profile(example).classes
        for model in validators:
            require_same_classes(model.name, model.profile(example).classes, classes)
        rows = _sample(len(images[:limit]), seed)
        names, levels = [f"image {row}" for row in rows], to_levels(images[rows]).cpu()
        labels = checked_labels(data[1], len(images), classes)[rows]  # type: ignore[index, arg-type]
    require(
        len(levels) >= LEAST_IMAGES,
        f"A search needs at least {LEAST_IMAGES} images, and does best with 200 or more.",
    )

    record = {
        "surrogate": classifier.describe(),
        "validators": [model.describe() for model in validators],
        "search": settings.describe(levels, labels),
    }
    if finished:
        changes = list(differences({key: asdict(finished)[key] for key in record}, record))
        require(
            not changes,
            f"{file} holds a path from another search: {some(changes, 3, '; ')}. Choose a new file.",
        )
        return finished
    checkpoint = Checkpoint(file and file.with_name(f"{file.name}.unfinished"), record)
    path = search_path(
        classifier,
        validators,
        (levels, labels, names),
        settings,
        device=where,
        memory=memory_gb * 1e9,
        checkpoint=checkpoint,
        progress=progress,
    )
    if file and checkpoint.file:
        path.save(file)
        checkpoint.file.unlink(missing_ok=True)
    return path


def _sample(count: int, seed: int) -> list[int]:
    return sorted(np.random.default_rng(seed).permutation(count)[:MOST_IMAGES].tolist())
