"""From images to a run folder: craft, then score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from spillover.core.attack import Attack
from spillover.core.errors import Problems, require, some
from spillover.core.keywords import with_keywords
from spillover.core.options import DEFAULT_SURROGATE, CraftOptions, Data, Models, ProgressOptions, RunOptions
from spillover.data.dataset import Item
from spillover.data.images import PHOTOS
from spillover.data.sources import shown_as
from spillover.defenses.stages import Defenses
from spillover.engine.crafter import Crafter, adapted
from spillover.engine.plan import Plan, check_precision
from spillover.jobs.attempt import Attempt
from spillover.jobs.inputs import Inputs, checked_inputs
from spillover.jobs.job import Job, started
from spillover.jobs.scoring import Scorer, load_defenses
from spillover.methods.compose import as_attack
from spillover.methods.description import describe
from spillover.models.loaders import as_list
from spillover.store.ledger import Spent
from spillover.store.records import Choices, PlanEntry, RunRecord, RunSettings, Sample, Summary
from spillover.store.resume import differences
from spillover.store.run_folder import RunFolder, numbered_sample


@with_keywords
def run(
    data: Data,
    surrogate: Models = (),
    attack: str | Attack | None = None,
    victim: Models = (),
    *,
    out: str | Path,
    defense: Defenses = (),
    options: RunOptions,
) -> Summary:
    """Craft adversarial images into a folder, score any victims on them, and return the summary.

    The same call again resumes. Nothing is written until every check has passed.

    Args:
        data: A folder or file of images, a Dataset, a DataLoader or a pair of tensors.
        surrogate: The model to attack, ResNet-50 by default. Several make an ensemble.
        attack: A spec or an Attack, `auto` by default.
        victim: The models to score.
        out: The run folder.
        defense: Each victim is also scored behind each of these.

    Example:
        >>> summary = spillover.run("images", "model.py:build", "mi", "other.py:build", out="mi", limit=4)
        >>> summary["gradients_per_image"], summary["victims"][0]["images"]
        (10, 4)
    """
    attack, folder, problems = as_attack(attack or "auto", options), RunFolder(out), Problems()
    with started(options) as job:
        with problems:
            folder.require_usable()
        with problems:
            check_precision(options.precision)
        defenses = load_defenses(defense, victim, problems)
        inputs = checked_inputs(job, data, as_list(surrogate) or DEFAULT_SURROGATE, victim, options, problems)
        _craft(job, folder, inputs, attack, options, shown_as(data))
        # Victims run one at a time, with the surrogates' memory free.
        del inputs
        with folder.locked(job.team.leads):
            return Scorer(job, folder).score(victim, defenses)


@with_keywords
def demo(out: str | Path = "spillover-demo", *, options: ProgressOptions) -> Summary:
    """Run FPR from DeiT-T on four bundled photographs, against two CNNs. The weights are about 90 MB.

    Args:
        out: The run folder.

    Example:
        >>> len(spillover.demo()["victims"])
        2
    """
    victims = ["resnet18.a1_in1k", "efficientnet_b0.ra_in1k"]
    return run(PHOTOS, "deit_tiny_patch16_224.fb_in1k", "fpr", victims, out=out, progress=options.progress)


def _craft(
    job: Job, folder: RunFolder, inputs: Inputs, asked: Attack, options: RunOptions, given: str
) -> None:
    team, shape, items = job.team, inputs.framing.shape, inputs.dataset.items
    attack, notes, warnings = adapted(asked, inputs.models, shape, job.device)
    settings: RunSettings = {
        "attack": describe(attack),
        "seed": options.seed,
        "requested_precision": options.precision,
        "surrogates": [model.describe(shape, job.device) for model in inputs.models],
        "data": inputs.dataset.describe(inputs.framing),
    }
    require(team.of_leader(settings) == settings, "The processes of this job see different data or models.")
    earlier = folder.matching_record(settings)
    samples = folder.read_samples() if earlier and folder.has("samples.csv") else []
    attempt = Attempt(job, folder, inputs.framing, dict(enumerate(samples)))
    is_finished = team.of_leader(folder.has("summary.json"))
    if team.of_leader(bool(samples) and is_finished and all(map(attempt.is_made, attempt.samples))):
        return

    def prepared(choices: Choices | None) -> Crafter:
        size = choices.get("batch_size") if choices and options.batch_size is None else options.batch_size
        plans = [Plan(**plan) for plan in _plans(choices)] if choices else []
        return Crafter(
            attack, inputs.models, shape, len(items), job.device, replace(options, batch_size=size), plans
        )

    job.progress.start("Preparing the surrogate")
    crafter = prepared(earlier)
    if _plans(leaders := team.of_leader(_choices(crafter))) != _plans(_choices(crafter)):
        crafter = prepared(leaders)
    samples = samples or samples_of(items, inputs.labels(job), inputs.classes * attack.targeted, options.seed)
    require(len(samples) == len(items), f"{folder.path / 'samples.csv'} no longer lists every image.")
    with folder.locked(team.leads):
        if team.leads:
            record: RunRecord = {**settings, **_choices(crafter), "classes": inputs.classes}
            record |= {"class_names": inputs.class_names, "given": {"data": given, **given_speed(options)}}
            _record(folder, record | {"notes": notes + record["notes"]}, folder.matching_record(settings))
            folder.write_samples(samples)
        costs, sources = folder.ledger("costs"), [item.path for item in items]
        # One batch is always done, to count and time it.
        Attempt(job, folder, inputs.framing, dict(enumerate(samples))).craft(
            f"Crafting {attack.name}", crafter, sources, costs, at_least_once=True
        )
        if team.leads and not is_finished:
            spent = {row: Spent(*values) for row, values in sorted(costs.read().items())}
            summary = folder.new_summary([*spent.values()], len(spent), warnings)
            summary["repeats"], summary["conflicts"] = _copies(samples, spent)
            folder.write_summary(summary)
        if team.leads:
            costs.remove()


def _copies(samples: Sequence[Sample], spent: Mapping[int, Spent]) -> tuple[list[int], list[list[int]]]:
    """Copies of a picture are no new evidence, and would narrow the interval."""
    firsts: dict[object, int] = {}
    repeats, conflicts = [], []
    for row, each in spent.items():
        first = firsts.setdefault(each.picture, row)
        if firsts.setdefault((each.picture, samples[row].label, samples[row].target), row) != row:
            repeats.append(row)
        elif samples[first].label != samples[row].label:
            conflicts.append([first, row])
    return repeats, conflicts


def given_speed(options: CraftOptions) -> dict[str, str | None]:
    """These change the rounding, so the command that repeats a job needs them."""
    names = ("batch_size", "compile", "device")
    return {name: str(value) for name in names if (value := getattr(options, name)) not in (None, "auto")}


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("spillover", "torch", "torchvision", "timm", "pillow")}


def _record(folder: RunFolder, record: RunRecord, earlier: RunRecord | None) -> None:
    if earlier is None:
        folder.write_record(record)
    elif changes := list(differences(_plans(earlier), _plans(record))):
        note = f"This run could not be resumed exactly as it began: {some(changes, 3, '; ')}."
        folder.write_record({**earlier, "notes": list(dict.fromkeys([*earlier["notes"], note]))})


def _plans(choices: Choices) -> list[PlanEntry]:
    return [prepared["plan"] for prepared in choices["prepared"]]


def _choices(crafter: Crafter) -> Choices:
    return {
        "precision": "+".join(dict.fromkeys(surrogate.plan.precision for surrogate in crafter.surrogates)),
        "prepared": [surrogate.describe() for surrogate in crafter.surrogates],
        "batch_size": crafter.batch_size,
        "device": str(crafter.device),
        "notes": list(dict.fromkeys(note for surrogate in crafter.surrogates for note in surrogate.notes)),
        "versions": versions(),
    }


def samples_of(
    items: Sequence[Item],
    labels: Sequence[int],
    classes: int,
    seed: int,
    key: Callable[[Item], str] = lambda item: item.source,
) -> list[Sample]:
    """With targets among this many `classes`, or none for 0. Random ones follow from an image's `key`."""
    samples = []
    for index, (item, label) in enumerate(zip(items, labels, strict=True)):
        target = item.target if classes and isinstance(item.target, int) else None
        if classes and target is None:
            stream = np.random.default_rng(list(f"{seed}:{key(item)}".encode(errors="replace")))
            target = (label + int(stream.integers(1, classes))) % classes
        require(target != label, f"The target class of {item.source} is its own label.")
        samples.append(numbered_sample(index, item.source, label, target))
    return samples
