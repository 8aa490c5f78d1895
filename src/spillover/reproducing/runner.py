"""A grid as a comparison's runs. Each run and each path is made once, whichever cells or grids use it."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spillover.comparing.filling import Filler, Placed, Source, Wanted
from spillover.comparing.shelf import Shelved
from spillover.core.attack import Attack
from spillover.core.errors import Problems, SpilloverError, require
from spillover.core.files import write_text
from spillover.core.options import ReproduceOptions, RunOptions, SearchOptions
from spillover.data.dataset import Dataset
from spillover.data.images import Framing
from spillover.defenses.stages import Defense, defense
from spillover.jobs.job import Job
from spillover.methods.description import describe
from spillover.parts.path import BackwardPath
from spillover.reproducing.attacks import attack_of, attention_gradient, needs_search
from spillover.reproducing.cells import error_cell
from spillover.reproducing.grid import Column, Grid, Row, Search
from spillover.reproducing.models import GridModels
from spillover.searching.paths import ALGORITHMS, search
from spillover.store.comparisons import REPRODUCTION_MARKER
from spillover.store.reproductions import GAUGE, Cell
from spillover.store.results import Results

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
    _paths: dict[Path, BackwardPath] = field(default_factory=dict)
    _defenses: dict[str, Defense] = field(default_factory=dict)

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

    def _named(self, *settings: object) -> str:
        lowered = () if self.options.precision == "fp32" else (self.options.precision,)
        return _key(*settings, self.options.seed, *lowered)

    def path_file(self, row: Row) -> Path:
        settings = self.search_of(row).model_dump(exclude={"validators"})
        key = self._named(self._names(self.needed(row)), settings, row.eps or self.grid.eps)
        return self.out / "paths" / f"{key}.json"

    def run_folder(self, row: Row, spec: str) -> Path:
        attack, path = (
            describe(attack_of(self.grid, row, spec)),
            needs_search(row) and self.path_file(row).stem,
        )
        settings = attack, path, self.images_of(row), self.options.size
        return self.out / "runs" / self._named(self._names(row.surrogates), *settings)

    def defense(self, spec: str) -> Defense:
        if spec not in self._defenses:
            self._defenses[spec] = defense(spec)
        return self._defenses[spec]

    def fill(self, rows: Sequence[Row], data_name: str) -> list[list[Cell]]:
        """Each row's cells."""
        options = self.options.into(RunOptions)
        filler = Filler(self.job, self.data, data_name, self.out / "runs", options)
        possible = [
            index for index, row in enumerate(rows) if all(list(map(self.models.model, self.needed(row))))
        ]
        placed: dict[int, list[Placed]] = {}
        # What needs no search is checked before any search begins.
        for searches in (False, True):
            wanted = {
                index: self._wanted(rows[index])
                for index in possible
                if needs_search(rows[index]) == searches
            }
            added = iter(
                filler.add([each for runs in wanted.values() for each in runs], problems := Problems())
            )
            placed |= {index: [next(added) for _ in runs] for index, runs in wanted.items()}
            for each in (each for runs in placed.values() for each in runs):
                with problems:
                    require(each.folders, each.misfit)
            problems.raise_any()
            if self.job.team.leads:
                write_text(self.out / REPRODUCTION_MARKER, "")
        filler.fill(with_pages=True)
        missing: Cell = {"measured": None}
        return [
            self._cells(row, placed[index]) if index in placed else [missing] * len(self.grid.columns)
            for index, row in enumerate(rows)
        ]

    def _shelved(self, names: Sequence[str]) -> tuple[Shelved, ...]:
        return tuple(filter(None, map(self.models.model, names)))

    def _wanted(self, row: Row) -> list[Wanted]:
        path = self._path(row) if needs_search(row) else None
        if path and not path.weights:
            self.found_nothing.append(row.label)
        source = Source(self._shelved(row.surrogates), self.images_of(row))
        victims = {
            model: list(map(self.defense, specs)) for model, specs in self.models.scorings(row).items()
        }
        return [
            Wanted(
                source,
                attack_of(self.grid, row, spec, path),
                self.options.seed,
                victims,
                name=self.run_folder(row, spec).name,
            )
            for spec in row.attacks
        ]

    def _cells(self, row: Row, placed: Sequence[Placed]) -> list[Cell]:
        runs = [(each.wanted.attack, Results.open(self.out / "runs" / each.wanted.name)) for each in placed]
        stood_in = any(name in self.models.stand_ins for name in self.needed(row))
        return [
            self._gauge(column, self._shelved(row.surrogates), runs) | {"stand_in": stood_in}
            if column.attention_blocks
            else error_cell(self.models, row, column, [results for _, results in runs], stood_in)
            for column in self.grid.columns
        ]

    def _path(self, row: Row) -> BackwardPath:
        assert self.search_data
        if (file := self.path_file(row)) not in self._paths:
            settings = self.search_of(row).model_dump(exclude={"validators"})
            settings |= {
                "eps": row.eps or self.grid.eps,
                "limit": None,
                "batch_size": None,
                "precision": "auto" if self.options.precision == "int8" else self.options.precision,
            }
            options = self.options.into(SearchOptions, **settings)
            names = row.surrogates[0], *self.search_of(row).validators
            surrogate, *validators = (each.load() for each in self._shelved(names))
            self._paths[file] = search(surrogate, validators, self.search_data, out=file, **vars(options))
        return self._paths[file]

    def _gauge(
        self, column: Column, surrogates: Sequence[Shelved], runs: Sequence[tuple[Attack, Results]]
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
                        attack,
                        column.attention_blocks,
                        [each.load() for each in surrogates],
                        images,
                        labels,
                        self.options,
                    )
                )
                GAUGE.write(file, {"gradient": sizes[-1]})
        return {"measured": {"gradient": sum(sizes) / len(sizes)}}
