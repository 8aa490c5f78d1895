"""Score images that another tool made, as a run folder of their own."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from spillover.core.errors import Problems, require, some
from spillover.core.keywords import spelled, with_keywords
from spillover.core.options import Data, EvaluateImagesOptions, FramingOptions, Models
from spillover.core.team import ALONE
from spillover.core.tensors import to_levels
from spillover.data.images import Framing, save_image, to_tensor
from spillover.data.pipeline import read_ahead
from spillover.data.sources import shown_as
from spillover.defenses.stages import Defenses
from spillover.jobs.attempt import measured
from spillover.jobs.crafting import copies_among, samples_of, versions
from spillover.jobs.inputs import Inputs, framing_for
from spillover.jobs.job import Job, started
from spillover.jobs.pairs import AsSeen, Pairs
from spillover.jobs.scoring import load_defenses, score_victims
from spillover.methods.compose import budget_of
from spillover.models.class_order import in_order_of
from spillover.models.loaders import as_list, load_model
from spillover.store.records import Caution, RunRecord, RunSettings, Sample, Summary
from spillover.store.results import shown_budget
from spillover.store.run_folder import RunFolder

# A thousandth of a level, for budgets that were written as decimals.
_SLACK = 1e-3 / 255


@with_keywords
def evaluate_images(
    adversarial: Data,
    clean: Data,
    victim: Models,
    *,
    out: str | Path,
    defense: Defenses = (),
    options: EvaluateImagesOptions,
) -> Summary:
    """Score images that another tool made, write them as a run folder, and return its summary.

    Its `measured_eps` is the largest change found, and `over_budget` lists the images that exceed `eps`.

    Args:
        adversarial: A folder of images, named as the clean ones are but for their extensions.
        clean: The images that they were made from, with their labels.
        victim: The models to score.
        out: The run folder.
        defense: Each victim is also scored behind each of these.

    Example:
        >>> _ = spillover.run("images", "model.py:build", "mi", out="theirs", limit=4)
        >>> summary = spillover.evaluate_images(
        ...     "theirs/adversarial", "theirs/clean", "other.py:build", out="scored", eps="8/255"
        ... )
        >>> round(255 * summary["measured_eps"]), len(summary["over_budget"])
        (16, 4)
    """
    folder, problems, budget = RunFolder(out), Problems(), budget_of(options.norm, options.eps)
    require(as_list(victim), "Give at least one victim.")
    with started(options) as job:
        folder.require_usable()
        defenses = load_defenses(defense, victim, problems)
        pairs = Pairs.open(job, adversarial, clean, budget, options, problems)
        inputs = _checked(job, pairs, victim, problems)
        settings: RunSettings = {
            "attack": {
                "name": Path(shown_as(adversarial)).resolve().name,
                "budget": {"part": type(budget).__name__, "eps": budget.eps},
                "targeted": options.targeted,
            },
            "seed": 0,
            "surrogates": [
                load_model(each).describe(inputs.framing.shape, job.device)
                for each in as_list(options.surrogate)
            ],
            "data": inputs.dataset.describe(inputs.framing),
            "imported": {"hash": pairs.made.hash, "resized": pairs.resized, "clipped": options.clip},
        }
        folder.matching_record(settings)
        if job.team.leads and not folder.has("summary.json"):
            record: RunRecord = {
                **settings,
                "precision": "unknown",
                "prepared": [],
                "device": str(job.device),
                "notes": list(pairs.notes(inputs.framing)),
                "versions": versions(),
                "classes": inputs.classes,
                "class_names": inputs.class_names,
                "given": {
                    "data": shown_as(clean),
                    "adversarial": shown_as(adversarial),
                    "limit": str(options.limit) if options.limit else None,
                },
            }
            _write(replace(job, team=ALONE), folder, record, pairs, inputs)
        job.team.wait()
        del inputs
        return score_victims(job, [folder], victim, defenses)


def _checked(job: Job, pairs: Pairs, victims: Models, problems: Problems) -> Inputs:
    """The first victim decides the classes."""
    inputs = None
    job.progress.start("Checking models")
    for victim in as_list(victims):
        with problems:
            model = in_order_of(inputs.class_names if inputs else None, load_model(victim))
            if inputs is None:
                framing = Framing(min(pairs.sizes), pairs.channels)
                if len(pairs.sizes) > 1:
                    paths = [item.path for item in pairs.made.items]
                    framing = replace(
                        framing_for(model, FramingOptions(), job.device, paths), channels=pairs.channels
                    )
                classes = model.profile(torch.empty(0, *framing.shape, device=job.device)).classes
                inputs = Inputs.of(pairs.clean, framing, classes, [model])
            inputs.check(job, model)
    problems.raise_any()
    assert inputs
    return inputs


def _write(job: Job, folder: RunFolder, record: RunRecord, pairs: Pairs, inputs: Inputs) -> None:
    framing, rows = inputs.framing, range(len(inputs.dataset.items))
    job.progress.start("Measuring the changes", len(rows))
    changes = []
    for pair in read_ahead(pairs.aligned, rows):
        changes.append(measured(*map(np.asarray, pair)))
        job.progress.advance()
    require(
        any(change.linf for change in changes),
        "Every image is the same as its clean one, so the victims would look robust. Check the two folders.",
    )
    sizes = list(map(pairs.size_of, changes))
    over = [row for row in rows if sizes[row] > pairs.budget.eps + _SLACK]
    clipped, is_targeted = set(over if pairs.clip else ()), record["attack"]["targeted"]
    # Without labels, the first victim's answers on the clean images as the tool saw them take their place.
    items = [item._replace(path=AsSeen(pairs, row)) for row, item in enumerate(inputs.dataset.items)]
    labels = replace(inputs, dataset=replace(inputs.dataset, items=items)).labels(job)
    samples = samples_of(items, labels, (inputs.classes or sys.maxsize) * is_targeted, 0)
    with folder.locked():
        if clipped:
            record["notes"].append(f"{_outside(record, samples, over, sizes)} They were clipped to it.")
        folder.write_record(record)
        folder.write_samples(samples)
        job.progress.start("Saving the images", len(rows))
        for row, (clean, made) in enumerate(read_ahead(pairs.aligned, rows)):
            if row in clipped:
                made = pairs.within_budget(clean, made)
                sizes[row] = pairs.size_of(measured(np.asarray(clean), np.asarray(made)))
            for picture, name in ((clean, samples[row].clean), (made, samples[row].adversarial)):
                save_image(to_levels(to_tensor(framing.framed(picture))), folder.path / name)
            job.progress.advance()
        over = [row for row in over if row not in clipped]
        repeats, conflicts = copies_among(samples, dict(enumerate(changes)))
        folder.write_summary(
            {
                "gradients_per_image": None,
                "seconds_per_image": None,
                "measured_eps": max(sizes),
                "over_budget": over,
                "victims": [],
                "warnings": list(_cautions(record, samples, over, sizes, pairs.missing)),
                "repeats": repeats,
                "conflicts": conflicts,
            }
        )


def _outside(
    record: RunRecord, samples: Sequence[Sample], over: Sequence[int], sizes: Sequence[float]
) -> str:
    budget = record["attack"]["budget"]
    worst = (samples[row].source for row in sorted(over, key=sizes.__getitem__, reverse=True))
    return (
        f"{len(over)} of {len(samples)} images lie outside the budget of {shown_budget(budget)}, with "
        f"changes of up to {shown_budget(budget, max(sizes))}: {some(worst)}."
    )


def _cautions(
    record: RunRecord,
    samples: Sequence[Sample],
    over: Sequence[int],
    sizes: Sequence[float],
    missing: list[str],
) -> Iterator[Caution]:
    if over:
        budget = record["attack"]["budget"]
        is_one_level = budget["part"] == "LInf" and max(sizes) <= budget["eps"] + 1 / 255 + _SLACK
        cause = " A tool that truncates to 8 bits, where it should round, gains such a level." * is_one_level
        yield {
            "kind": "over-budget",
            "text": f"{_outside(record, samples, over, sizes)}{cause} These rates are no fair result at that "
            f"budget. For one, pass {spelled('clip', True)} and a new folder.",
        }
    if unchanged := [sample.source for sample, size in zip(samples, sizes, strict=True) if not size]:
        yield {
            "kind": "unchanged",
            "text": f"{len(unchanged)} images were not changed at all: {some(unchanged)}.",
        }
    if missing:
        yield {
            "kind": "subset",
            "text": f"{len(missing)} clean images have no adversarial one, and are not counted: "
            f"{some(missing)}. If the tool left out its failures, these rates are too high.",
        }
