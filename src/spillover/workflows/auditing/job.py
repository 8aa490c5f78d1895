"""Attack a checked model, and write the audit's folder."""

import shutil
import time
from collections.abc import Sequence
from typing import Any

import torch

from spillover.core.attack import Attack
from spillover.core.progress import Progress
from spillover.core.tensors import to_levels
from spillover.data.images import Framing, save_image
from spillover.data.run_folder import Prediction, RunFolder, Sample
from spillover.engine.craft import Crafter
from spillover.engine.loop import passes_per_member
from spillover.evaluation.statistics import Score, wilson
from spillover.workflows.auditing.settings import Settings
from spillover.workflows.auditing.subject import Subject
from spillover.workflows.auditing.sweep import Sweep
from spillover.workflows.auditing.trials import Trial
from spillover.workflows.scoring import summary_entry


def attack_and_record(
    folder: RunFolder,
    subject: Subject,
    trials: Sequence[Trial],
    settings: Settings,
    *,
    framing: Framing,
    batch_size: int | None,
    progress: Progress,
) -> None:
    """The folder becomes a run whose adversarial images are the worst cases. The summary is written last."""
    start, pairs = time.perf_counter(), zip(subject.audited, subject.labels.tolist(), strict=True)
    samples = [Sample.numbered(row, item.source, label, None) for row, (item, label) in enumerate(pairs)]
    for item, sample in zip(subject.audited, samples, strict=True):
        save_image(to_levels(framing.read(item.path)), folder.path / sample.clean)
    folder.write_samples(samples)

    def crafter_for(trial: Trial, eps: float) -> Crafter:
        return Crafter(
            settings.build(trial.spec, eps),
            trial.surrogates,
            framing.shape,
            len(samples) * len(settings.budgets),
            seed=settings.seed,
            device=subject.predict.network.device,
            precision=settings.precision,
            compile=None,
            batch_size=batch_size,
        )

    clean = subject.answers.tolist()
    sweep = Sweep(folder, samples, clean, settings.budgets, framing, subject.predict, crafter_for, progress)
    counts = [sweep.run(number, trial) for number, trial in enumerate(trials)]
    adversarial = sweep.keep_worst()
    score = Score.of(subject.answers, torch.tensor(adversarial), subject.labels)
    hits = {row: attempt for row, attempt in sweep.worst.items() if attempt.eps < torch.inf}
    worst = [sum(attempt.eps <= eps for attempt in hits.values()) for eps in settings.budgets]
    described_trials, gradients = [], 0.0
    for trial, fooled in zip(trials, counts, strict=True):
        attack, recipes = trial.attack(settings, framing, subject.predict.network.device)
        facts = {"name": trial.name, "attack": trial.spec, "accuracy": trial.accuracy}
        described_trials.append({**facts, "recipes": recipes, "fooled": fooled})
        gradients += _gradients(trial, attack, fooled, score)
    folder.write_audit(
        {
            "model": subject.model.name,
            "checks": subject.checks,
            "budgets": [
                {"eps": eps, **_rate(fooled, score), "noise": _rate(by_noise, score)}
                for eps, fooled, by_noise in zip(settings.budgets, worst, counts[-1], strict=True)
            ],
            "trials": described_trials,
            "fooled_at": {samples[row].source: [hit.eps, hit.trial] for row, hit in sorted(hits.items())},
        }
    )
    folder.write_predictions(
        Prediction(sample.source, subject.model.name, "", sample.label, *answers)
        for sample, *answers in zip(samples, clean, adversarial, strict=True)
    )
    victim = {**subject.model.describe(), "defense": None, "defense_hash": None}
    folder.write_summary(
        {
            "gradients_per_image": round(gradients),
            "seconds_per_image": (time.perf_counter() - start) / len(samples),
            "victims": [summary_entry(victim, score, folder.read_record())],
        }
    )
    shutil.rmtree(sweep.scratch, ignore_errors=True)


def _rate(fooled: int, score: Score) -> dict[str, Any]:
    low, high = wilson(fooled, score.clean_correct)
    return {
        "fooled": fooled,
        "success": fooled / score.clean_correct,
        "success_low": low,
        "success_high": high,
    }


def _gradients(trial: Trial, attack: Attack, fooled: Sequence[int], score: Score) -> float:
    """The mean over the images. Each budget attacks those that the trial has not yet fooled."""
    members = len(trial.surrogates)
    attacked = sum(score.clean_correct - before for before in (0, *fooled[:-1]))
    return members * passes_per_member(attack, members, 3) * attacked / score.images
