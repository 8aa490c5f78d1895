"""From a model and images to a verdict."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import Problems, require
from spillover.core.progress import SILENT, Progress
from spillover.core.spec import parse_number
from spillover.core.team import ALONE
from spillover.data.dataset import Dataset
from spillover.data.images import Framing, Size
from spillover.data.run_folder import RunFolder
from spillover.data.sources import Data, open_dataset, shown_as
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier
from spillover.models.loaders import ModelLike, Models, as_list, load_backbone, load_model
from spillover.models.preprocessing import Preprocessing
from spillover.parts.auto import SMALL_SIDE
from spillover.workflows.auditing import gate
from spillover.workflows.auditing.job import attack_and_record
from spillover.workflows.auditing.selection import read_class_names, sampled
from spillover.workflows.auditing.settings import BUDGETS, Settings, effort_of
from spillover.workflows.auditing.subject import Subject, examine
from spillover.workflows.auditing.trials import Trial, Workshop, recipe_hashes
from spillover.workflows.inputs import framing_for
from spillover.workflows.reporting.page import write_page
from spillover.workflows.reporting.results import Results
from spillover.workflows.run import versions
from spillover.workflows.scoring import require_same_answers


@torch.inference_mode(False)
def audit(
    data: Data,
    model: ModelLike,
    *,
    out: str | Path,
    max_success: float | str | None = None,
    baseline: str | Path | None = None,
    eps: float | str | None = None,
    thorough: bool = False,
    classes: str | Path | Sequence[str] | None = None,
    backbone: Models = (),
    surrogate: Models = (),
    fit: Data | None = None,
    attack: str | Sequence[str] = (),
    steps: int | None = None,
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
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """How easily is `model` fooled by someone who does not have it? Returns the contents of audit.json.

    Its `passed` is false if the gate, `max_success` or `baseline`, is not met. An invalid audit raises.
    The same call again resumes, and may change the gate.
    """
    effort, folder, where, problems = effort_of(thorough), RunFolder(out), choose_device(device), Problems()
    settings = Settings(
        eps=BUDGETS[-1] if eps is None else parse_number(str(eps), "eps"),
        thorough=thorough,
        limit=effort.images if limit is None else limit,
        attack=[attack] if isinstance(attack, str) else list(attack or effort.attacks),
        steps=steps,
        seed=seed,
        precision=precision,
    )
    most = None if max_success is None else gate.parse_rate(max_success)
    folder.require_usable()
    names = read_class_names(classes)

    opening = partial(open_dataset, label_base=label_base, ignore_labels=ignore_labels)

    def drawn(whole: Dataset, count: int) -> Dataset:
        return sampled(whole, count, seed).verified(skip_bad, problems, progress, ALONE)

    with problems:
        whole, to_fit = opening(data), None if fit is None else opening(fit)
        pool = drawn(whole, settings.limit)
    progress.start("Loading models")
    with problems:
        victim = load_model(model)
        victim = victim.variant(class_names=names) if names else victim
        own, named = [*map(load_model, as_list(surrogate))], [*map(load_backbone, as_list(backbone))]
    problems.raise_any()
    victim.forget()
    victim.offer_names(pool.class_order)
    framing = framing_for(victim, size, resize, where, [item.path for item in pool.items])
    if max(framing.size) <= SMALL_SIDE:
        effort = effort.for_small_images()
        settings = replace(settings, limit=limit or effort.images)
    pool, spare = (
        drawn(whole, settings.limit + (0 if to_fit else effort.spare)),
        to_fit and drawn(to_fit, effort.spare),
    )
    problems.raise_any()
    record: dict[str, Any] = {
        "attack": {"name": "audit", "budget": {"part": "LInf", "eps": settings.eps}, "targeted": False},
        "audit": {
            **asdict(settings),
            "model": victim.describe(),
            "images": [pool.hash, spare and spare.hash, pool.label_base],
            "framing": [*framing.shape, resize],
            "classes": names,
            "surrogate": [each.describe() for each in own],
            "backbone": [each.name for each in named],
        },
    }
    earlier = folder.matching_record(record)
    before = None if baseline is None else gate.open_baseline(baseline, folder.path, record)

    subject = None
    if not folder.has("summary.json"):
        backbones = named + [
            load_backbone(name)
            for name in effort.backbones
            if not own and name not in record["audit"]["backbone"]
        ]
        shared: dict[str, Any] = {"framing": framing, "batch_size": batch_size, "progress": progress}
        subject = examine(victim, pool, spare, backbones, limit=settings.limit, device=where, **shared)
        workshop = Workshop(
            subject.audited,
            subject.labels,
            subject.spare,
            subject.classes.count,
            framing,
            where,
            seed,
            progress,
        )
        trials = workshop.trials(own, backbones, settings.attack, effort.together)
        record["outline"] = {
            "trials": [trial.name for trial in trials],
            "recipes": recipe_hashes(trials, settings, framing, where),
            "answers": subject.answers.tolist(),
            "preprocessing": subject.preprocessing,
        }
        folder.matching_record(record)
    if before:
        gate.require_same_recipes(before, record if subject else folder.read_record())
    with folder.locked():
        if subject:
            given = {
                "data": shown_as(data),
                "fit": None if fit is None else shown_as(fit),
                "classes": classes and shown_as(classes),
            }
            folder.write_record(
                record | _as_a_run(subject, trials, framing, settings, workshop) | {"given": given}
            )
            attack_and_record(folder, subject, trials, settings, **shared)
        results = Results.open(folder.path)
        if earlier and not subject and victim.is_opaque:
            _require_unchanged(results, victim, framing, where)
        return _judged(results, most, before, settings.eps)


def _as_a_run(
    subject: Subject, trials: Sequence[Trial], framing: Framing, settings: Settings, workshop: Workshop
) -> dict[str, Any]:
    surrogates = dict.fromkeys(each for trial in trials for each in trial.surrogates)
    described = replace(subject.dataset, items=list(subject.audited)).describe()
    return {
        "seed": settings.seed,
        "surrogates": [each.describe() for each in surrogates],
        "data": {**described, "shape": framing.shape, "resize": framing.resize, "spare": len(subject.spare)},
        "classes": subject.classes.count,
        "class_names": subject.class_names,
        "precision": settings.precision,
        "prepared": [],
        "device": str(workshop.device),
        "notes": workshop.notes,
        "versions": versions(),
    }


def _require_unchanged(results: Results, victim: Classifier, framing: Framing, device: torch.device) -> None:
    """A finished audit must not vouch for whatever answers at the same address today."""
    if adopted := results.record["outline"]["preprocessing"]:
        victim = victim.variant(Preprocessing(*adopted))
    victim.offer_names(results.record["class_names"])
    answers = (row.adversarial_prediction for row in results.rows(results.summary["victims"][0]))
    files = (results.folder.path / sample.adversarial for sample in results.samples)
    predict = Predictor(victim, framing.shape, 0, device)
    require_same_answers(predict, framing, dict(zip(files, answers, strict=True)), results.folder)


def _judged(results: Results, most: float | None, baseline: Results | None, eps: float) -> dict[str, Any]:
    require(results.audit, f"{results.folder.path} has lost its audit.json. Choose a new folder.")
    findings = [] if most is None else [gate.judge_limit(results.summary["victims"][0], most, eps)]
    findings += [gate.judge_baseline(results, baseline, eps)] if baseline else []
    passed = all(finding["outcome"] == "pass" for finding in findings)
    results.folder.write_audit({**(results.audit or {}), "gate": findings, "passed": passed})
    judged = results.folder.read_audit()
    write_page([replace(results, audit=judged)], results.folder.report)
    return judged
