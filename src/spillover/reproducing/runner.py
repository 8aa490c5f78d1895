"""Fill a grid's cells. Each adversarial set and each path is made once, whichever cells or grids use it."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spillover.core.attack import Attack
from spillover.core.errors import SpilloverError
from spillover.core.options import ReproduceOptions, RunOptions, SearchOptions
from spillover.data.dataset import Dataset
from spillover.data.images import Framing
from spillover.jobs.job import Job
from spillover.jobs.run import run
from spillover.jobs.scoring import score_run
from spillover.methods.description import describe
from spillover.models.classifier import Classifier
from spillover.parts.path import BackwardPath
from spillover.reproducing.attacks import attack_of, attention_gradient, needs_search
from spillover.reproducing.cells import error_cell
from spillover.reproducing.grid import Column, Grid, Row, Search
from spillover.reproducing.models import GridModels
from spillover.searching.paths import ALGORITHMS, search
from spillover.store.reproductions import GAUGE, Cell
from spillover.store.results import Results
from spillover.store.run_folder import RunFolder

_GAUGED_IMAGES = 100


def _key(*settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class Runner:
    """`search_changes` override the grid's search. `options` go to every run and search."""

    job: Job
    grid: Grid
    models: GridModels
    data: Dataset
    search_data: Dataset | None
    search_changes: dict[str, Any]
    out: Path
    options: ReproduceOptions
    found_nothing: list[str] = field(default_factory=list)

    def search_of(self, row: Row) -> Search:
        """A row keeps what sets its search apart: its own algorithm, and its share of the evaluations."""
        own, usual, changes = self.grid.search_of(row), self.grid.search, dict(self.search_changes)
        if changes and (own.algorithm, own.evaluations) != (usual.algorithm, usual.evaluations):
            budget = changes["evaluations"] or ALGORITHMS[changes["algorithm"]].default_evaluations
            share = own.evaluations / usual.evaluations if own.evaluations and usual.evaluations else 1
            changes["evaluations"] = math.ceil(budget * share)
            if own.algorithm != usual.algorithm:
                changes["algorithm"] = own.algorithm
        return own.model_copy(update=changes)

    def needed(self, row: Row) -> list[str]:
        return [*row.surrogates, *(self.search_of(row).validators if needs_search(row) else ())]

    def images_of(self, row: Row) -> int:
        return min(row.limit or len(self.data.items), len(self.data.items))

    def _names(self, names: Sequence[str]) -> list[str | None]:
        return [model.name if model else None for model in map(self.models.model, names)]

    def path_file(self, row: Row) -> Path:
        settings = self.search_of(row).model_dump(exclude={"validators"})
        key = _key(self._names(self.needed(row)), settings, row.eps or self.grid.eps, self.options.seed)
        return self.out / "paths" / f"{key}.json"

    def run_folder(self, row: Row, spec: str) -> Path:
        attack, path = (
            describe(attack_of(self.grid, row, spec)),
            needs_search(row) and self.path_file(row).stem,
        )
        settings = attack, path, self.images_of(row), self.options.size, self.options.seed
        return self.out / "runs" / _key(self._names(row.surrogates), *settings)

    def cells(self, row: Row) -> list[Cell]:
        present = [model for name in self.needed(row) if (model := self.models.model(name))]
        if len(present) < len(self.needed(row)):
            return [{"measured": None} for _ in self.grid.columns]
        surrogates, validators = present[: len(row.surrogates)], present[len(row.surrogates) :]
        path = self._path(row, surrogates[0], validators) if needs_search(row) else None
        if path and not path.weights:
            self.found_nothing.append(row.label)
        runs = []
        for spec in row.attacks:
            attack, folder = attack_of(self.grid, row, spec, path), self.run_folder(row, spec)
            options = self.options.into(RunOptions, limit=self.images_of(row), precision="fp32")
            run(self.data, surrogates, attack, out=folder, **vars(options))
            runs.append((attack, self._score(row, RunFolder(folder))))
        stood_in = any(name in self.models.stand_ins for name in self.needed(row))
        return [
            self._gauge(column, surrogates, runs) | {"stand_in": stood_in}
            if column.attention_blocks
            else error_cell(self.models, row, column, [results for _, results in runs], stood_in)
            for column in self.grid.columns
        ]

    def _path(self, row: Row, surrogate: Classifier, validators: Sequence[Classifier]) -> BackwardPath:
        assert self.search_data
        settings = self.search_of(row).model_dump(exclude={"validators"})
        settings |= {"eps": row.eps or self.grid.eps, "limit": None, "batch_size": None, "precision": "fp32"}
        options = self.options.into(SearchOptions, **settings)
        return search(surrogate, validators, self.search_data, out=self.path_file(row), **vars(options))

    def _score(self, row: Row, folder: RunFolder) -> Results:
        alike: dict[tuple[str, ...], list[Classifier]] = {}
        for model, specs in self.models.scorings(row).items():
            alike.setdefault(specs, []).append(model)
        twins = [RunFolder(file.parent) for file in sorted(self.out.glob("runs/*/predictions.csv"))]
        for specs, victims in alike.items():
            score_run(self.job, folder, victims, specs, twins)
        return Results.open(folder.path)

    def _gauge(
        self, column: Column, surrogates: Sequence[Classifier], runs: Sequence[tuple[Attack, Results]]
    ) -> Cell:
        sizes = []
        for attack, results in runs:
            file = results.folder.path / f"gradient-{_key(column.attention_blocks)}.json"
            try:
                sizes.append(GAUGE.read(file)["gradient"])
            except SpilloverError:
                self.job.progress.start("Measuring the gradient at the attention maps")
                samples, framing = (
                    results.samples[:_GAUGED_IMAGES],
                    Framing.of_shape(results.record["data"]["shape"]),
                )
                images = framing.read_all([results.folder.path / each.clean for each in samples])
                labels = [each.label for each in samples]
                sizes.append(
                    attention_gradient(
                        attack, column.attention_blocks, surrogates, images, labels, self.options
                    )
                )
                GAUGE.write(file, {"gradient": sizes[-1]})
        return {"measured": {"gradient": sum(sizes) / len(sizes)}}
