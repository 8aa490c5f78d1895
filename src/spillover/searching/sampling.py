"""Search by sampling: the paper's Bayesian search with Hyperband, and random sampling as its control."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from spillover.data.pipeline import in_batches
from spillover.searching.driver import Task
from spillover.searching.neighbourhoods import EVERYWHERE, WIDENING, Neighbourhood, Round, published_paths
from spillover.searching.objective import Tally

# It is part of a search's settings, so that one begun by other rules is not resumed.
REVISION = 2
_BEST = 3
# A path that is never dropped may cost this share of the budget.
_SHARE_OF_A_TRIAL = 0.009


class TpeSearch:
    """Rounds of TPE, each on other images and around the last one's best paths.

    Hyperband's resource is the number of images: a path that trails on the first batches is dropped.
    """

    default_evaluations = 4_000
    sampler: ClassVar[Any] = staticmethod(partial(optuna.samplers.TPESampler, n_startup_trials=8))
    rounds: ClassVar[Sequence[Round]] = WIDENING

    def __init__(self, task: Task) -> None:
        self.task, self.team = task, task.team
        budget = task.evaluations or self.default_evaluations
        batches = max(round(budget * _SHARE_OF_A_TRIAL / task.batch_size), 2)
        self.images = min(batches * task.batch_size, len(task.rows))
        self.round = -1
        self.team.wait()
        self.storage = JournalStorage(JournalFileBackend(str(task.journal))) if task.journal else None

    def step(self, done: float) -> int:
        if self.round < 0:
            return self._start()
        if done >= self.rounds[self.round].until:
            self._enter(self.round + 1, self.team.of_leader(self._consensus()))
        spent = self._trial()
        # Pruned trials are short, so a process runs several before it waits for the others.
        while self.team.size > 1 and spent < self.images:
            spent += self._trial()
        return sum(self.team.gather(spent))

    def _start(self) -> int:
        starts, batches = self._starts(), self._batches(0)

        def loss(path: list[float]) -> float:
            tallies = (self.task.objective.tally(torch.tensor(path), rows, keep=True) for rows in batches)
            return float(np.nan_to_num(reduce(Tally.plus, tallies).loss))

        self._enter(0, self.team.of_leader(max(starts, key=loss) if len(starts) > 1 else starts[0]))
        return len(starts) * self.images if len(starts) > 1 else 0

    def _starts(self) -> list[list[float]]:
        return published_paths(self.task.objective.network.sites, self.task.knobs)

    def _batches(self, number: int) -> list[Sequence[int]]:
        rows = np.roll(self.task.rows, -number * self.images)[: self.images].tolist()
        return list(in_batches(rows, self.task.batch_size))

    def _enter(self, number: int, centre: list[float]) -> None:
        objective, self.round, self.batches = self.task.objective, number, self._batches(number)
        objective.keep_only(self.batches)
        self.near = Neighbourhood(objective.network.sites, self.task.knobs, centre, self.rounds[number])
        self.space: dict[str, Any] = {
            group: optuna.distributions.FloatDistribution(*ends) for group, ends in self.near.bounds.items()
        }
        self.hyperband = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=len(self.batches))
        with _quiet_optuna():
            # Hyperband deals trials into brackets by the study's name, so it must not be random.
            self.study = optuna.create_study(
                storage=self.storage, study_name=f"round {number}", direction="maximize", load_if_exists=True
            )

    def _trial(self) -> int:
        # A sampler seeded by the trial's number lets a resumed search draw what an unbroken one would.
        key = self.task.seed, self.round, len(self._trials()), self.team.rank
        self.study.sampler = self.sampler(seed=int(np.random.SeedSequence(key).generate_state(1)[0]))
        with _quiet_optuna():
            # With Hyperband in place, the sampler would learn from one bracket's trials alone.
            self.study.pruner = optuna.pruners.NopPruner()
            trial = self.study.ask(self.space)
            self.study.pruner = self.hyperband
            weights, tally = torch.tensor(self.near.path(trial.params)), Tally()
            for number, rows in enumerate(self.batches, 1):
                tally = tally.plus(self.task.objective.tally(weights, rows, keep=True))
                score = float(np.nan_to_num(tally.loss / tally.images))
                trial.report(score, number)
                if number < len(self.batches) and trial.should_prune():
                    self.study.tell(trial, state=TrialState.PRUNED)
                    break
            else:
                self.study.tell(trial, score)
        return tally.images

    def _trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False)

    def _best(self) -> list[list[float]]:
        complete = [trial for trial in self._trials() if trial.state == TrialState.COMPLETE]
        complete.sort(key=lambda trial: -(trial.value or 0))
        return [self.near.path(trial.params) for trial in complete[:_BEST]] or [list(self.near.centre)]

    def _consensus(self) -> list[float]:
        """The mean of the best paths, in which the moves that they do not share cancel."""
        return list(np.mean(self._best(), 0).tolist())

    def leaders(self) -> list[list[float]]:
        return [self._consensus()]

    def state(self) -> dict[str, Any]:
        fields = ("state", "value", "params", "intermediate_values", "system_attrs")
        finished = (trial for trial in self._trials() if trial.state.is_finished())
        trials = [{name: getattr(trial, name) for name in fields} for trial in finished]
        return {"round": self.round, "centre": self.near.centre, "trials": trials}

    def restore(self, state: dict[str, Any]) -> None:
        self._enter(state["round"], state["centre"])
        for saved in state["trials"] if self.team.leads else ():
            reports = {int(step): value for step, value in saved["intermediate_values"].items()}
            fields = {**saved, "state": TrialState(saved["state"]), "intermediate_values": reports}
            self.study.add_trial(optuna.trial.create_trial(**fields, distributions=self.space))
        self.team.wait()


class RandomSearch(TpeSearch):
    """Uniform draws from the whole space, with the same pruning."""

    sampler = optuna.samplers.RandomSampler
    rounds = EVERYWHERE

    def _starts(self) -> list[list[float]]:
        return [[0.0] * len(self.task.knobs)]

    def leaders(self) -> list[list[float]]:
        return self._best()[:1]


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
