"""Every trial at every budget, keeping the worst case for each image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.trials import Trial
from spillover.core.files import short_hash
from spillover.jobs.attempt import Attempt
from spillover.store.ledger import Ledger, Spent
from spillover.store.records import Sample
from spillover.store.run_folder import ATTEMPTS, RunFolder


class Case(NamedTuple):
    """One trial's result on one image at one budget."""

    eps: float
    trial: int
    row: int
    answer: int
    file: str
    spent: Spent


@dataclass
class Sweep:
    """An image that is fooled at one budget is fooled at every larger one. Attempts are kept in the folder,
    so another budget or level of access costs only what is new."""

    folder: RunFolder
    inputs: AuditInputs
    checked: CheckedModel
    samples: Sequence[Sample]
    trials: Sequence[Trial]
    cases: list[Case] = field(default_factory=list)
    _has_asked_again: bool = False

    @property
    def correct(self) -> set[int]:
        return set((self.checked.answers == self.checked.labels).nonzero()[:, 0].tolist())

    def hits(self, eps: float = math.inf, *levels: str) -> list[Case]:
        """The cases within a budget that met their goal, from trials at these levels, or else at any."""
        return [
            case
            for case in self.cases
            if case.eps <= eps
            and (not levels or self.trials[case.trial].access in levels)
            and self.samples[case.row].goal.is_met_by(case.answer)
        ]

    def fooled(self, eps: float, *levels: str) -> set[int]:
        return {case.row for case in self.hits(eps, *levels)}

    def run(self) -> None:
        budgets = self.inputs.settings.budgets
        for number, trial in enumerate(self.trials):
            left = self.correct
            if trial.access == "transfer":
                for eps in budgets:
                    self._attempt(number, eps, left)
                    left -= {case.row for case in self.hits(eps) if case.trial == number}
                continue
            # Here failure costs most, so go down the budgets: each image then fails at most once. The weights
            # also take the images that others have fooled, which shows whether they do as well as those.
            for eps in reversed(budgets):
                self._attempt(number, eps, left if trial.access == "weights" else left - self.fooled(eps))
                left &= self.fooled(eps)

    def _attempt(self, number: int, eps: float, rows: set[int]) -> None:
        trial, folder, victim = self.trials[number], self.folder, self.checked.victim
        place = f"{ATTEMPTS}/{short_hash((trial.identity, eps))}"
        costs, answers = (Ledger(folder.path / place / name) for name in ("costs", "answers"))
        files, known = {row: f"{place}/{row}.png" for row in sorted(rows)}, answers.read()

        def is_kept(row: int) -> bool:
            # An image that nothing fools is shown with the first trial's last try.
            return number == 0 or self.samples[row].goal.is_met_by(known[row][0])

        left = {
            row: file
            for row, file in files.items()
            if row not in known or (is_kept(row) and not folder.has_image(file))
        }
        samples = {row: self.samples[row]._replace(adversarial=file) for row, file in left.items()}
        attempt, task = (
            Attempt(self.inputs.job, folder, self.inputs.framing, samples),
            f"{trial.name}, at {self.inputs.settings.shown(eps)}",
        )
        if len(left) < len(files) and not self._has_asked_again:
            attempt.require_same_answers(
                victim, {files[row]: int(known[row][0]) for row in files.keys() - left.keys()}
            )
            self._has_asked_again = True
        if left:
            answers.forget(left)
            if not all(map(attempt.is_made, left)):
                attempt.craft(
                    task, trial.attacker(eps), [folder.path / each.clean for each in self.samples], costs
                )
            attempt.answers(f"Scoring: {task}", victim, left, answers)
        known, spent = answers.read(), costs.read()
        for row, file in files.items():
            self.cases.append(Case(eps, number, row, int(known[row][0]), file, Spent(*spent.get(row, ()))))
            if not is_kept(row):
                (folder.path / file).unlink(missing_ok=True)
