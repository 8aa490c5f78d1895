"""From images to a run folder: craft, then score."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spillover.core.attack import Attack
from spillover.core.errors import Problems, require, some
from spillover.core.files import differences
from spillover.core.progress import SILENT, Progress
from spillover.core.team import joined
from spillover.data.images import Size
from spillover.data.run_folder import RunFolder, Sample
from spillover.data.sources import Data, open_dataset, shown_as
from spillover.engine.craft import Crafter, adapted
from spillover.engine.plan import Plan, check_precision
from spillover.graph.hardware import choose_device
from spillover.methods import compose
from spillover.models.loaders import Models, as_list
from spillover.workflows.crafting import craft_missing
from spillover.workflows.evaluate import Defenses, load_defenses
from spillover.workflows.inputs import Inputs, checked_inputs
from spillover.workflows.scoring import Scorer, Summary

DEFAULT_SURROGATE = "resnet50.a1_in1k"


def run(
    data: Data,
    surrogate: Models = (),
    attack: Attack | None = None,
    victim: Models = (),
    *,
    out: str | Path,
    defense: Defenses = (),
    limit: int | None = None,
    size: Size | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    ignore_labels: bool = False,
    skip_bad: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool | None = None,
    distributed: bool = False,
    progress: Progress = SILENT,
) -> Summary:
    """Craft adversarial images for `data` into the folder `out`, score any victims, and return the summary.

    The default is `auto` on ResNet-50. Each victim is scored as it is, and behind each `defense`. The same
    call again resumes. Nothing is written until every check has passed.
    With `distributed`, every process of a torchrun job makes this call.
    """
    surrogate, attack = as_list(surrogate) or DEFAULT_SURROGATE, attack or compose.attack("auto")
    require(isinstance(attack, Attack), "Build the attack first, as in spillover.attack('fpr').")
    with joined(distributed) as team:
        folder, where, problems = (
            RunFolder(out),
            choose_device(device, local_rank=team.local_rank),
            Problems(),
        )
        with problems:
            folder.require_usable()
        with problems:
            check_precision(precision)
        defenses = load_defenses(defense, victim, problems)
        labelling: dict[str, Any] = {"label_base": label_base, "ignore_labels": ignore_labels}
        inputs, classifiers = checked_inputs(
            lambda: open_dataset(data, limit=limit, **labelling).verified(skip_bad, problems, progress, team),
            surrogate,
            victim,
            size=size,
            resize=resize,
            device=where,
            problems=problems,
            progress=progress,
        )
        attack, notes = adapted(attack, classifiers, inputs.framing.shape, where)
        record = {
            "attack": attack.describe(),
            "seed": seed,
            "requested_precision": precision,
            "surrogates": [classifier.describe() for classifier in classifiers],
            "data": {**inputs.dataset.describe(), "shape": inputs.framing.shape, "resize": resize},
        }
        require(team.of_leader(record) == record, "The processes of this job see different data or models.")
        earlier = folder.matching_record(record)
        samples = folder.read_samples() if earlier and folder.has("samples.csv") else None

        def prepared(choices: dict[str, Any] | None) -> Crafter:
            return Crafter(
                attack,
                classifiers,
                inputs.framing.shape,
                len(inputs.dataset.items),
                seed=seed,
                device=where,
                precision=precision,
                compile=compile,
                batch_size=choices["batch_size"] if choices and batch_size is None else batch_size,
                plans=[Plan(**plan) for plan in _plans(choices)] if choices else (),
            )

        crafter = None
        if not team.of_leader(
            bool(samples and folder.has("summary.json") and all(map(folder.has_images, samples)))
        ):
            progress.start("Preparing the surrogate")
            crafter = prepared(earlier)
            leaders = team.of_leader(_choices(crafter))
            if _plans(leaders) != _plans(_choices(crafter)):
                crafter = prepared(leaders)
            samples = samples or _samples(inputs, inputs.labels(classifiers[0], progress, team), attack, seed)
        with folder.locked(team):
            if crafter and samples:
                if team.leads:
                    extras = {
                        "class_names": inputs.class_names,
                        "given": {"data": shown_as(data)},
                        "notes": notes,
                    }
                    _record_choices(folder, {**record, "classes": inputs.classes}, extras, crafter)
                    folder.write_samples(samples)
                craft_missing(folder, crafter, inputs, samples, progress, team)
            # Victims run one at a time, with the surrogate's memory free.
            crafter = None
            classifiers.clear()
            return Scorer(folder, where, batch_size, progress, team).score(as_list(victim), defenses)


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("spillover", "torch", "torchvision", "timm", "pillow")}


def _record_choices(
    folder: RunFolder, record: dict[str, Any], extras: dict[str, Any], crafter: Crafter
) -> None:
    choices = _choices(crafter)
    earlier = folder.matching_record(record)
    if earlier is None:
        folder.write_record(record | extras | choices | {"notes": extras["notes"] + choices["notes"]})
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
        "versions": versions(),
    }


def _samples(inputs: Inputs, labels: Sequence[int], attack: Attack, seed: int) -> list[Sample]:
    samples = []
    for index, (item, label) in enumerate(zip(inputs.dataset.items, labels, strict=True)):
        target = item.target if attack.targeted and isinstance(item.target, int) else None
        if attack.targeted and target is None:
            stream = np.random.default_rng(list(f"{seed}:{item.source}".encode(errors="replace")))
            target = (label + int(stream.integers(1, inputs.classes))) % inputs.classes
        require(target != label, f"The target class of {item.source} is its own label.")
        samples.append(Sample.numbered(index, item.source, label, target))
    return samples
