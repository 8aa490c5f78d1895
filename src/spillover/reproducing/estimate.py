"""What a grid would cost, without running it."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from spillover.comparing.shelf import Shelved
from spillover.engine.loop import passes_per_member
from spillover.jobs.inputs import DEFAULT_SIZE
from spillover.reproducing.attacks import attack_of, needs_search
from spillover.reproducing.grid import Row
from spillover.reproducing.runner import Runner
from spillover.searching.paths import ALGORITHMS
from spillover.store.reproductions import RowResult
from spillover.store.run_folder import RunFolder

# A whole network reaches about this share of the rate of one large product.
_EFFICIENCY, _SIDE = 0.75, 1024
# Forward passes that cost as much as a gradient, and as one evaluation of a search.
_GRADIENT, _SEARCH = 2, {"gradient": 4, "tpe": 1.5, "random": 1.5}


def estimate(runner: Runner, rows: list[Row]) -> list[RowResult]:
    """Work that is finished, or that an earlier row will do, costs nothing."""
    rate, tally, plans = _rate(runner.job.device), _Tally(runner), list[RowResult]()
    for row in rows:
        is_possible = all(list(map(runner.models.model, runner.needed(row))))
        gradients = sum(_passes(runner, row, spec) for spec in row.attacks) * len(row.surrogates)
        seconds = tally.new_flops(row) / rate if is_possible else None
        plans.append({"images": runner.images_of(row), "gradients": round(gradients), "seconds": seconds})
    return plans


@dataclass
class _Tally:
    runner: Runner
    _counted: set[Hashable] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._flops = cache(_flops)

    def new_flops(self, row: Row) -> float:
        runner, per_image = self.runner, 0.0
        for spec in row.attacks:
            folder = RunFolder(runner.run_folder(row, spec))
            if self._is_new(folder.path) and not folder.has("summary.json"):
                per_image += _GRADIENT * _passes(runner, row, spec) * self._forward(row.surrogates)
            per_image += self._scoring(row, folder)
        return runner.images_of(row) * per_image + self._search(row)

    def _is_new(self, *work: Hashable) -> bool:
        is_new = work not in self._counted
        self._counted.add(work)
        return is_new

    def _forward(self, names: Sequence[str]) -> int:
        return sum(self._flops(model) for name in names if (model := self.runner.models.model(name)))

    def _scoring(self, row: Row, folder: RunFolder) -> int:
        """The clean images are scored for the first run alone."""
        entries = folder.read_summary()["victims"] if folder.has("summary.json") else ()
        held, flops = {(entry["name"], entry["defense"]) for entry in entries}, 0
        for model, specs in self.runner.models.scorings(row).items():
            for name in (None, *(self.runner.defense(spec).name for spec in specs)):
                sets = sum(self._is_new(of, model.name, name) for of in (folder.path, "clean"))
                flops += 0 if (model.name, name) in held else sets * self._flops(model)
        return flops

    def _search(self, row: Row) -> float:
        if not needs_search(row) or (file := self.runner.path_file(row)).exists() or not self._is_new(file):
            return 0
        search = self.runner.search_of(row)
        evaluations = search.evaluations or ALGORITHMS[search.algorithm].default_evaluations
        return evaluations * _SEARCH[search.algorithm] * self._forward(self.runner.needed(row))


def _passes(runner: Runner, row: Row, spec: str) -> float:
    return passes_per_member(attack_of(runner.grid, row, spec), len(row.surrogates), 3)


def _flops(shelved: Shelved) -> int:
    model = shelved.load()
    return model.profile(torch.empty(0, 3, *model.size or DEFAULT_SIZE)).flops


def _rate(device: torch.device) -> float:
    matrix, seconds = torch.ones(_SIDE, _SIDE, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return _EFFICIENCY * 2 * _SIDE**3 / min(seconds)
