"""What a finished sweep adds up to, as an audit's files."""

import shutil
from collections import Counter
from collections.abc import Sequence

from spillover.attackers.access import masked
from spillover.auditing.sweep import Case, Sweep
from spillover.core.goal import Goal
from spillover.core.statistics import wilson
from spillover.store.records import (
    LEVELS,
    Audit,
    BudgetResult,
    Caution,
    ClassResult,
    Rate,
    TrialResult,
    VictimKey,
)

# A strong white-box attack misses a few images that others find. A random victim's answers wobble too.
_MISSED_SHARE, _MISSED_SHARE_IF_RANDOM = 0.02, 0.08


def audit_of(sweep: Sweep, warnings: Sequence[Caution]) -> Audit:
    checked, correct, budgets = sweep.checked, sweep.correct, sweep.inputs.settings.budgets
    return {
        "model": checked.victim.model.name,
        "access": sweep.trials[-1].access,
        "checks": checked.checks,
        "clean_accuracy": len(correct) / len(sweep.samples) if checked.dataset.labels_from else None,
        "budgets": [_at(sweep, eps) for eps in budgets],
        "classes": _by_class(sweep),
        "trials": [_of_trial(sweep, number) for number in range(len(sweep.trials))],
        "fooled_at": {
            sweep.samples[row].source: [case.eps, case.trial] for row, case in sorted(_worst(sweep).items())
        },
        "warnings": [*warnings, *_beaten_weights(sweep)],
    }


def save_worst_cases(sweep: Sweep, audit: Audit, victim: VictimKey) -> None:
    """Make the folder a run whose adversarial images are the worst cases. The summary is written last."""
    folder, samples, clean = sweep.folder, sweep.samples, sweep.checked.answers.tolist()
    shown = {case.row: case for case in sweep.cases if case.trial == 0} | _worst(sweep)
    (folder.path / "adversarial").mkdir(exist_ok=True)
    for row, sample in enumerate(samples):
        source = shown[row].file if row in shown else sample.clean
        shutil.copyfile(folder.path / source, folder.path / sample.adversarial)
    folder.write_audit(audit)
    summary = folder.new_summary([case.spent for case in sweep.cases], len(samples), audit["warnings"])
    folder.add_victim(
        summary,
        victim,
        clean,
        [shown[row].answer if row in shown else each for row, each in enumerate(clean)],
    )


def _worst(sweep: Sweep) -> dict[int, Case]:
    return {case.row: case for case in sorted(sweep.hits(), reverse=True)}


def _rate(fooled: int, correct: int) -> Rate:
    low, high = wilson(fooled, correct)
    return {"fooled": fooled, "success": fooled / correct, "success_low": low, "success_high": high}


def _at(sweep: Sweep, eps: float) -> BudgetResult:
    correct, samples, ran = (
        len(sweep.correct),
        sweep.samples,
        LEVELS[: LEVELS.index(sweep.trials[-1].access) + 1],
    )
    noise = {case.row for case in sweep.hits(eps) if sweep.trials[case.trial].method == "noise"}
    wrong = {
        case.row
        for case in sweep.cases
        if case.eps <= eps and Goal(samples[case.row].label).is_met_by(case.answer)
    }
    return {
        "eps": eps,
        **_rate(len(sweep.fooled(eps)), correct),
        "robust_accuracy": (correct - len(wrong)) / len(samples)
        if sweep.checked.dataset.labels_from
        else None,
        "noise": _rate(len(noise), correct),
        "by_access": {
            level: _rate(len(sweep.fooled(eps, *ran[: place + 1])), correct)
            for place, level in enumerate(ran)
        },
    }


def _of_trial(sweep: Sweep, number: int) -> TrialResult:
    trial, cases = sweep.trials[number], [case for case in sweep.cases if case.trial == number]
    budgets = sweep.inputs.settings.budgets
    return {
        "name": trial.name,
        "access": trial.access,
        "attack": trial.method,
        "accuracy": trial.accuracy,
        "recipes": list(trial.recipes),
        "fooled": [len({case.row for case in sweep.hits(eps) if case.trial == number}) for eps in budgets],
        "gradients": round(sum(case.spent.gradients for case in cases)),
        "queries": round(sum(case.spent.queries for case in cases)),
    }


def _by_class(sweep: Sweep) -> list[ClassResult]:
    groups = range(len(sweep.samples)), sweep.correct, sweep.fooled(sweep.inputs.settings.eps)
    images, correct, fooled = (Counter(sweep.samples[row].label for row in rows) for rows in groups)
    return [
        {"label": label, "images": images[label], "clean_correct": correct[label], "fooled": fooled[label]}
        for label in sorted(images)
    ]


def _beaten_weights(sweep: Sweep) -> list[Caution]:
    if sweep.trials[-1].access != "weights":
        return []
    settings, victim = sweep.inputs.settings, sweep.checked.victim
    missed, eps = max(
        (len(sweep.fooled(eps) - sweep.fooled(eps, "weights")), eps) for eps in settings.budgets
    )
    share = _MISSED_SHARE_IF_RANDOM if victim.is_random else _MISSED_SHARE
    sign = f"at {settings.shown(eps)}, attackers without them fool {missed} images that they do not"
    return [masked(victim.model.name, sign)] if missed > max(1, share * len(sweep.correct)) else []
