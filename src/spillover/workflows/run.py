"""From a folder of images to a run folder: craft, then score."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.errors import require, some
from spillover.core.files import differences
from spillover.core.progress import SILENT, Progress
from spillover.core.tensors import to_levels
from spillover.data.dataset import open_dataset
from spillover.data.images import save_image
from spillover.data.pipeline import in_batches, io_workers, read_ahead, write_behind
from spillover.data.run_folder import RunFolder, Sample
from spillover.engine.craft import Crafter
from spillover.engine.plan import Plan, check_precision
from spillover.graph.hardware import choose_device
from spillover.models.classifier import require_same_classes
from spillover.models.loaders import Models, as_list, load_model, load_models
from spillover.workflows.inputs import Inputs, framing_for
from spillover.workflows.scoring import Summary, score_victims


def run(
    data: str | Path,
    surrogate: Models,
    attack: Attack,
    victim: Models = (),
    *,
    out: str | Path,
    limit: int | None = None,
    size: int | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    skip_bad: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool | None = None,
    progress: Progress = SILENT,
) -> Summary:
    """Craft adversarial images for `data` into the folder `out`, score any victims, and return the summary.

    The same call again resumes. Nothing is written until every check has passed.
    """
    folder, where = RunFolder(out), choose_device(device)
    folder.require_usable()
    check_precision(precision)
    dataset = open_dataset(data, label_base=label_base, limit=limit).verified(skip_bad, progress)
    progress.start("Checking models")
    classifiers = load_models(surrogate)
    inputs = Inputs(dataset, framing_for(classifiers[0], size, resize), where)
    record = {
        "attack": attack.describe(),
        "seed": seed,
        "requested_precision": precision,
        "surrogates": [classifier.describe() for classifier in classifiers],
        "data": {**dataset.describe(), "shape": inputs.framing.shape, "resize": resize},
    }
    earlier = _earlier_record(folder, record)
    classes = [inputs.check(classifier) for classifier in classifiers][0]  # noqa: RUF015
    for model in as_list(victim):
        loaded = load_model(model)
        require_same_classes(loaded.name, inputs.check(loaded), classes)
        del loaded

    samples = folder.read_samples() if earlier and folder.has("samples.csv") else None
    crafter = None
    if not (samples and folder.has("summary.json") and all(_is_saved(folder, sample) for sample in samples)):
        progress.start("Preparing the surrogate")
        crafter = Crafter(
            attack,
            classifiers,
            inputs.framing.shape,
            len(dataset.items),
            seed=seed,
            device=where,
            precision=precision,
            compile=compile,
            batch_size=batch_size if batch_size is not None or not earlier else earlier["batch_size"],
            plans=[Plan(**plan) for plan in _plans(earlier)] if earlier else (),
        )
        samples = samples or _samples(inputs, inputs.labels(classifiers[0], progress), attack, classes, seed)
    with folder.locked():
        if crafter and samples:
            _record_choices(folder, {**record, "classes": classes}, crafter)
            folder.write_samples(samples)
            _craft_missing(folder, crafter, inputs, samples, progress)
        # Victims run one at a time, with the surrogate's memory free.
        del crafter, classifiers
        return score_victims(folder, as_list(victim), where, batch_size, progress)


def _earlier_record(folder: RunFolder, record: dict[str, Any]) -> dict[str, Any] | None:
    if not folder.has("run.json"):
        return None
    earlier = folder.read_record()
    changes = list(differences({key: earlier.get(key) for key in record}, record))
    require(
        not changes,
        f"{folder.path} holds a run with other settings: {some(changes, 3, '; ')}. Choose a new folder.",
    )
    return earlier


def _record_choices(folder: RunFolder, record: dict[str, Any], crafter: Crafter) -> None:
    choices = _choices(crafter)
    earlier = _earlier_record(folder, record)
    if earlier is None:
        folder.write_record(record | choices)
    elif changes := list(differences(_plans(earlier), _plans(choices))):
        note = f"This run could not be resumed exactly as it began: {some(changes, 3, '; ')}."
        folder.write_record({**earlier, "notes": list(dict.fromkeys([*earlier["notes"], note]))})


def _plans(record: dict[str, Any]) -> list[dict[str, Any]]:
    return [prepared["plan"] for prepared in record["prepared"]]


def _choices(crafter: Crafter) -> dict[str, Any]:
    return {
        "precision": "+".join(dict.fromkeys(surrogate.plan.precision for surrogate in crafter.surrogates)),
        "prepared": [surrogate.describe() for surrogate in crafter.surrogates],
        "batch_size": crafter.batching.size,
        "device": str(crafter.device),
        "notes": list(dict.fromkeys(note for surrogate in crafter.surrogates for note in surrogate.notes)),
        "versions": {name: version(name) for name in ("spillover", "torch", "torchvision", "timm", "pillow")},
    }


def _samples(inputs: Inputs, labels: Sequence[int], attack: Attack, classes: int, seed: int) -> list[Sample]:
    samples = []
    for index, (item, label) in enumerate(zip(inputs.dataset.items, labels, strict=True)):
        target = item.target if attack.targeted else None
        if attack.targeted and target is None:
            stream = np.random.default_rng(list(f"{seed}:{item.source}".encode(errors="replace")))
            target = (label + int(stream.integers(1, classes))) % classes
        require(target != label, f"The target class of {item.source} is its own label.")
        samples.append(Sample.numbered(index, item.source, label, target))
    return samples


def _is_saved(folder: RunFolder, sample: Sample) -> bool:
    return folder.has(sample.clean) and folder.has(sample.adversarial)


def _craft_missing(
    folder: RunFolder, crafter: Crafter, inputs: Inputs, samples: list[Sample], progress: Progress
) -> None:
    items = inputs.dataset.items
    require(len(samples) == len(items), f"{folder.path / 'samples.csv'} no longer lists every image.")
    # Whole batches are redone, so that rounding is as in an unbroken run. One is always done, to time it.
    batches = in_batches(range(len(samples)), crafter.batching.size)
    batches = [
        rows for rows in batches if not all(_is_saved(folder, samples[row]) for row in rows)
    ] or batches[-1:]
    count = sum(map(len, batches))
    progress.start(f"Crafting {crafter.attack.name}", len(samples), len(samples) - count)

    def read(rows: Sequence[int]) -> Tensor:
        return inputs.framing.read_all([items[row].path for row in rows])

    def save(batch: list[Sample], clean: Tensor, adversarial: Tensor) -> None:
        for sample, before, after in zip(batch, clean, adversarial, strict=True):
            save_image(before, folder.path / sample.clean)
            save_image(after, folder.path / sample.adversarial)

    start = time.perf_counter()
    workers = io_workers(crafter.device)
    with write_behind(workers) as submit:
        for rows, clean in zip(batches, read_ahead(read, batches, workers), strict=True):
            batch = [samples[row] for row in rows]
            goals = torch.tensor(
                [sample.label if sample.target is None else sample.target for sample in batch]
            )
            adversarial = crafter(clean, goals, [sample.source for sample in batch])
            submit(save, batch, to_levels(clean), to_levels(adversarial))
            progress.advance(len(batch))
    seconds = (time.perf_counter() - start) / count
    if not folder.has("summary.json"):
        folder.write_summary(
            {"gradients_per_image": crafter.gradients_per_image, "seconds_per_image": seconds, "victims": []}
        )
