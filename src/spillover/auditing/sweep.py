"""Every trial at every budget, keeping the worst case for each image."""

import shutil
from collections.abc import Sequence
from typing import NamedTuple

import torch

from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.surrogates import Trial
from spillover.core.statistics import wilson
from spillover.core.tensors import to_levels
from spillover.data.images import save_image
from spillover.engine.crafter import Crafter
from spillover.jobs.attempt import Attempt
from spillover.store.ledger import Ledger
from spillover.store.records import Audit, Caution, Rate, TrialResult
from spillover.store.run_folder import RunFolder, numbered_sample

_SCRATCH = ".scoring-sweep"


class Case(NamedTuple):
    """`eps` is infinite for one that fooled nothing."""

    eps: float
    trial: int
    answer: int
    file: str


class Sweep:
    """An image that a trial fools at one budget is fooled at every larger one, so it is left out there."""

    def __init__(self, folder: RunFolder, inputs: AuditInputs, checked: CheckedModel) -> None:
        self.folder, self.inputs, self.checked, self.budgets = (
            folder,
            inputs,
            checked,
            inputs.settings.budgets,
        )
        pairs = zip(checked.dataset.items, checked.labels.tolist(), strict=True)
        self.samples = [
            numbered_sample(row, item.source, label, None) for row, (item, label) in enumerate(pairs)
        ]
        self.correct = (checked.answers == checked.labels).nonzero()[:, 0].tolist()
        self.worst: dict[int, Case] = {}
        self.gradients = self.seconds = 0.0

    def run(self, trials: Sequence[Trial], warnings: list[Caution]) -> None:
        """The folder becomes a run of the worst cases. The summary is written last."""
        folder, model, framing = self.folder, self.checked.model, self.inputs.framing
        for item, sample in zip(self.checked.dataset.items, self.samples, strict=True):
            save_image(to_levels(framing.read(item.path)), folder.path / sample.clean)
        folder.write_samples(self.samples)
        folder.write_audit(self._audit([self._sweep(number, trial) for number, trial in enumerate(trials)]))
        (folder.path / "adversarial").mkdir(exist_ok=True)
        clean = self.checked.answers.tolist()
        kept = [
            self.worst.get(row) or Case(0, 0, clean[row], each.clean) for row, each in enumerate(self.samples)
        ]
        for sample, case in zip(self.samples, kept, strict=True):
            shutil.copyfile(folder.path / case.file, folder.path / sample.adversarial)
        gradients, seconds = round(self.gradients / len(kept)), self.seconds / len(kept)
        folder.add_victim(
            {
                "gradients_per_image": gradients,
                "seconds_per_image": seconds,
                "victims": [],
                "warnings": warnings,
            },
            {**model.describe(framing.shape, self.inputs.job.device), "defense": None, "defense_hash": None},
            clean,
            [case.answer for case in kept],
        )
        shutil.rmtree(folder.path / _SCRATCH, ignore_errors=True)

    def _sweep(self, number: int, trial: Trial) -> TrialResult:
        left, counts = self.correct, []
        for level, eps in enumerate(self.budgets):
            for row, (answer, file) in self._attempt(
                trial, eps, left, f"{_SCRATCH}/{number}-{level}"
            ).items():
                fooled = self.samples[row].goal.is_met_by(answer)
                # An image that nothing fools is shown with the first trial's last try.
                if fooled or (number == 0 and eps == self.budgets[-1]):
                    case = Case(eps if fooled else torch.inf, number, answer, file)
                    self.worst[row] = min(case, self.worst.get(row, case))
                left = [each for each in left if each != row or not fooled]
            counts.append(len(self.correct) - len(left))
        notes = trial.adapted(self.inputs).notes
        return {
            "name": trial.name,
            "attack": trial.method,
            "accuracy": trial.accuracy,
            "recipes": notes,
            "fooled": counts,
        }

    def _attempt(
        self, trial: Trial, eps: float, rows: Sequence[int], place: str
    ) -> dict[int, tuple[int, str]]:
        """Each row's answer and file."""
        job, settings, framing, path = (
            self.inputs.job,
            self.inputs.settings,
            self.inputs.framing,
            self.folder.path,
        )
        files, task = {row: f"{place}/{row}.png" for row in rows}, f"{trial.name}, at {255 * eps:.3g}/255"
        samples = {row: self.samples[row]._replace(adversarial=files[row]) for row in rows}
        attempt, costs = Attempt(job, self.folder, framing, samples), Ledger(path / place / "costs")
        if not all(map(attempt.is_made, rows)):
            attack, count = settings.build(trial.spec, eps), len(self.samples) * len(self.budgets)
            crafter = Crafter(attack, trial.surrogates, framing.shape, count, job.device, settings.options)
            attempt.craft(task, crafter, [path / each.clean for each in self.samples], costs)
        for gradients, _, seconds in costs.read().values():
            self.gradients, self.seconds = self.gradients + gradients, self.seconds + seconds
        answers = attempt.answers(
            f"Scoring {task}", self.checked.predict, files, Ledger(path / place / "answers")
        )
        return {row: (answers[row], files[row]) for row in rows}

    def _audit(self, trials: list[TrialResult]) -> Audit:
        hits = {row: case for row, case in sorted(self.worst.items()) if case.eps < torch.inf}
        return {
            "model": self.checked.model.name,
            "checks": self.checked.checks,
            "budgets": [
                {
                    "eps": eps,
                    **self._rate(sum(hit.eps <= eps for hit in hits.values())),
                    "noise": self._rate(noise),
                }
                for eps, noise in zip(self.budgets, trials[-1]["fooled"], strict=True)
            ],
            "trials": trials,
            "fooled_at": {self.samples[row].source: [hit.eps, hit.trial] for row, hit in hits.items()},
        }

    def _rate(self, fooled: int) -> Rate:
        low, high = wilson(fooled, len(self.correct))
        return {
            "fooled": fooled,
            "success": fooled / len(self.correct),
            "success_low": low,
            "success_high": high,
        }
