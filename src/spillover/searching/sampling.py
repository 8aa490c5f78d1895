"""Search by sampling: the paper's Bayesian search with Hyperband, and random sampling as its control."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from spillover.data.pipeline import in_batches
from spillover.searching.driver import Task
from spillover.searching.objective import Tally
from spillover.searching.selection import differ

_MOST_LEADERS = 3


class TpeSearch:
    """Hyperband's resource is the number of images: a path that trails on the first batches is dropped."""

    default_evaluations = 20_000
    sampler: ClassVar[Any] = optuna.samplers.TPESampler

    def __init__(self, task: Task) -> None:
        self.objective, knobs, rows, batch_size, self.seed, self.team, journal = task
        self.images, self.batches = len(rows), in_batches(rows, batch_size)
        self.space: dict[str, Any] = {
            f"{knob.site.name}/{knob.rule}": optuna.distributions.FloatDistribution(0, 1) for knob in knobs
        }
        pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=len(self.batches))
        self.team.wait()
        storage = JournalStorage(JournalFileBackend(str(journal))) if journal else None
        with _quiet_optuna():
            # Hyperband deals trials into brackets by the study's name, so it must not be random.
            self.study = optuna.create_study(
                storage=storage, study_name="path", direction="maximize", pruner=pruner, load_if_exists=True
            )

    def step(self, done: float) -> int:
        spent = self._trial()
        # Pruned trials are short, so a process runs several before it waits for the others.
        while self.team.size > 1 and spent < self.images:
            spent += self._trial()
        return sum(self.team.gather(spent))

    def _trial(self) -> int:
        # A sampler seeded by the trial's number lets a resumed search draw what an unbroken one would.
        number = len(self._trials()) * self.team.size + self.team.rank
        self.study.sampler = self.sampler(seed=(self.seed * 1_000_003 + number) % 2**32)
        with _quiet_optuna():
            trial = self.study.ask(self.space)
            weights, tally = torch.tensor([trial.params[name] for name in self.space]), Tally()
            for number, rows in enumerate(self.batches, 1):
                tally = tally.plus(self.objective.tally(weights, rows, keep=True))
                trial.report(tally.success, number)
                if number < len(self.batches) and trial.should_prune():
                    self.study.tell(trial, state=TrialState.PRUNED)
                    break
            else:
                self.study.tell(trial, tally.success)
        return tally.images

    def _trials(self) -> list[optuna.trial.FrozenTrial]:
        return self.study.get_trials(deepcopy=False)

    def leaders(self) -> list[list[float]]:
        """The best paths, as far as the search images cannot tell them apart."""
        scored = [
            (trial.value, trial.params)
            for trial in self._trials()
            if trial.state == TrialState.COMPLETE and trial.value is not None
        ]
        scored.sort(key=lambda pair: -pair[0])
        tied = [params for value, params in scored if not differ(value, scored[0][0], self.images)]
        return [[params[name] for name in self.space] for params in tied[:_MOST_LEADERS]]

    def state(self) -> dict[str, Any]:
        fields = ("state", "value", "params", "intermediate_values", "system_attrs")
        finished = (trial for trial in self._trials() if trial.state.is_finished())
        return {"trials": [{name: getattr(trial, name) for name in fields} for trial in finished]}

    def restore(self, state: dict[str, Any]) -> None:
        for saved in state["trials"] if self.team.leads else ():
            reports = {int(step): value for step, value in saved["intermediate_values"].items()}
            fields = {**saved, "state": TrialState(saved["state"]), "intermediate_values": reports}
            self.study.add_trial(optuna.trial.create_trial(**fields, distributions=self.space))
        self.team.wait()


class RandomSearch(TpeSearch):
    """Uniform draws, with the same pruning."""

    sampler = optuna.samplers.RandomSampler


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
