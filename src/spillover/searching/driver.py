"""Run any search algorithm to its budget, scoring its leaders on held-out images along the way."""

import math
import time
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from spillover.core.progress import Progress
from spillover.core.team import ALONE, Team
from spillover.parts.path_rules import Knob
from spillover.searching.objective import Objective, Tally
from spillover.searching.selection import Finalist, choose
from spillover.store.resume import require_same
from spillover.store.searches import UNFINISHED, SearchRequest

_REVIEWS = 4
_SECONDS_BETWEEN_SAVES = 2.0
_DECIMALS = 4


class Task(NamedTuple):
    """What an algorithm is given. `rows` are the images that it may use, and `journal` is a shared file.

    `evaluations` is None where the search was given no such limit.
    """

    objective: Objective
    knobs: Sequence[Knob]
    rows: Sequence[int]
    batch_size: int
    seed: int
    team: Team = ALONE
    journal: Path | None = None
    evaluations: int | None = None


class Algorithm(Protocol):
    def step(self, done: float) -> int:
        """Search a little, with the share `done` of the budget spent. Returns the team's evaluations."""

    def leaders(self) -> list[list[float]]: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Checkpoint:
    """A search's state on disk, valid only for the same `request`. Without a file it keeps nothing."""

    def __init__(self, file: Path | None, request: SearchRequest) -> None:
        self.file, self.request, self.state = file, request, None
        if file and file.exists():
            saved, holds = UNFINISHED.read(file), f"{file} holds an unfinished search with other settings"
            require_same(saved["settings"], request, holds, "Delete it to start again.")
            self.state = saved["state"]

    def save(self, state: object) -> None:
        if self.file:
            UNFINISHED.write(self.file, {"settings": self.request, "state": state})

    def fresh_journal(self, team: Team) -> Path | None:
        """Where the processes of a team share their trials. It is rebuilt from the state on every start."""
        if team.leads:
            self._remove(".trials", ".trials.lock")
        return Path(f"{self.file}.trials") if team.size > 1 else None

    def remove(self) -> None:
        self._remove(".trials", ".trials.lock", "")

    def _remove(self, *endings: str) -> None:
        for ending in endings if self.file else ():
            Path(f"{self.file}{ending}").unlink(missing_ok=True)


class Driver:
    """Stops after `evaluations` image evaluations or `seconds`. Held-out scoring counts as neither."""

    def __init__(
        self,
        algorithm: Algorithm,
        objective: Objective,
        held_out: Sequence[Sequence[int]],
        evaluations: float,
        seconds: float,
        team: Team,
    ) -> None:
        self.algorithm, self.objective, self.held_out, self.team = algorithm, objective, held_out, team
        self.most_evaluations, self.most_seconds = evaluations, seconds
        self.evaluations, self.seconds = 0, 0.0
        self.finalists: list[Finalist] = []

    @property
    def done(self) -> float:
        return min(max(self.evaluations / self.most_evaluations, self.seconds / self.most_seconds), 1.0)

    def run(self, size: int, checkpoint: Checkpoint, progress: Progress) -> Finalist:
        if state := checkpoint.state:
            self.evaluations, self.seconds = state["evaluations"], state["seconds"]
            self.finalists = [
                Finalist(weights, Tally(*tally), *spent) for weights, tally, *spent in state["finalists"]
            ]
            self.algorithm.restore(state["algorithm"])
        else:
            progress.start("Scoring the unchanged model")
            self._review([0.0] * size)
        total = 100 if math.isinf(self.most_evaluations) else int(self.most_evaluations)
        progress.start("Searching", total, int(total * self.done))
        saved = -math.inf
        while (before := self.done) < 1:
            start = time.perf_counter()
            self.evaluations += self.algorithm.step(before)
            self.seconds += self.team.of_leader(time.perf_counter() - start)
            if int(self.done * _REVIEWS) > int(before * _REVIEWS):
                for weights in self.team.of_leader(self.algorithm.leaders()):
                    self._review([round(weight, _DECIMALS) for weight in weights])
            if self.team.leads and time.perf_counter() - saved > _SECONDS_BETWEEN_SAVES:
                spent = {"evaluations": self.evaluations, "seconds": self.seconds}
                checkpoint.save({**spent, "finalists": self.finalists, "algorithm": self.algorithm.state()})
                saved = time.perf_counter()
            best, unchanged = choose(self.finalists).tally.success, self.finalists[0].tally.success
            progress.advance(
                int(total * self.done) - int(total * before),
                f"held out: {best:.0%}, unchanged {unchanged:.0%}",
            )
        return choose(self.finalists)

    def _review(self, weights: list[float]) -> None:
        if all(weights != finalist.weights for finalist in self.finalists):
            mine = [
                self.objective.tally(torch.tensor(weights), rows) for rows in self.team.share(self.held_out)
            ]
            tallies = self.team.gather_shares(mine)
            self.finalists.append(
                Finalist(weights, reduce(Tally.plus, tallies), self.evaluations, self.seconds)
            )
