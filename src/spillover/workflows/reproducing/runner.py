"""Fill a grid's cells. Each adversarial set and each path is made once, whichever cells or grids use it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from spillover.core.attack import Attack
from spillover.core.files import write_json
from spillover.core.progress import Progress
from spillover.core.team import ALONE
from spillover.data.dataset import Dataset
from spillover.data.images import Framing
from spillover.data.run_folder import RunFolder
from spillover.evaluation.statistics import pooled_interval
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier
from spillover.parts.path import BackwardPath
from spillover.workflows.evaluate import check_scoring
from spillover.workflows.reporting.results import Results, Victim
from spillover.workflows.reproducing.attacks import attack_of, attention_gradient, needs_search
from spillover.workflows.reproducing.cast import Cast
from spillover.workflows.reproducing.grid import Column, Grid, Row, Search
from spillover.workflows.run import run
from spillover.workflows.scoring import Scorer
from spillover.workflows.search import search

Cell = dict[str, Any]
_GAUGED_IMAGES = 100


def _key(*settings: object) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _error(runs: Sequence[Results], victims: Sequence[Victim]) -> dict[str, float]:
    """The mean over the runs and victims, with the images as the interval's units."""
    scorings = [results.rows(victim) for results in runs for victim in victims]
    wrong = torch.tensor([[row.adversarial_prediction != row.label for row in rows] for rows in scorings])
    shares = wrong.double().mean(0)
    low, high = pooled_interval(shares, len(wrong))
    return {"error": float(shares.mean()), "low": low, "high": high}


@dataclass
class Runner:
    """`search_changes` override every search's settings. `options` go to every run and search."""

    grid: Grid
    cast: Cast
    data: Dataset
    search_data: Dataset | None
    search_changes: dict[str, Any]
    out: Path
    options: dict[str, Any]
    progress: Progress
    _scored: Results | None = None

    def search_of(self, row: Row) -> Search:
        return self.grid.search_of(row).model_copy(update=self.search_changes)

    def needed(self, row: Row) -> list[str]:
        return [*row.surrogates, *(self.search_of(row).validators if needs_search(row) else ())]

    def images_of(self, row: Row) -> int:
        return min(row.limit or len(self.data.items), len(self.data.items))

    def _names(self, names: Sequence[str]) -> list[str | None]:
        return [model.name if model else None for model in map(self.cast.model, names)]

    def path_file(self, row: Row) -> Path:
        settings = self.search_of(row).model_dump(exclude={"validators"})
        key = _key(self._names(self.needed(row)), settings, row.eps or self.grid.eps, self.options["seed"])
        return self.out / "paths" / f"{key}.json"

    def run_folder(self, row: Row, spec: str) -> Path:
        attack, path = (
            attack_of(self.grid, row, spec).describe(),
            needs_search(row) and self.path_file(row).stem,
        )
        key = _key(
            self._names(row.surrogates),
            attack,
            path,
            self.images_of(row),
            self.options["size"],
            self.options["seed"],
        )
        return self.out / "runs" / key

    def cells(self, row: Row) -> list[Cell]:
        models = [self.cast.model(name) for name in self.needed(row)]
        present = [model for model in models if model]
        if len(present) < len(models):
            return [{"measured": None} for _ in self.grid.columns]
        surrogates, validators = present[: len(row.surrogates)], present[len(row.surrogates) :]
        path = self._path(row, surrogates[0], validators) if needs_search(row) else None
        runs = []
        for spec in row.attacks:
            attack, folder = attack_of(self.grid, row, spec, path), self.run_folder(row, spec)
            run(
                self.data,
                surrogates,
                attack,
                out=folder,
                limit=self.images_of(row),
                precision="fp32",
                **self.options,
                progress=self.progress,
            )
            runs.append((attack, self._score(RunFolder(folder))))
        stood_in = any(name in self.cast.stand_ins for name in self.needed(row))
        return [
            self._gauge(column, surrogates, runs) | {"stand_in": stood_in}
            if column.attention_blocks
            else self._cell(column, [results for _, results in runs], stood_in)
            for column in self.grid.columns
        ]

    def _path(self, row: Row, surrogate: Classifier, validators: Sequence[Classifier]) -> BackwardPath:
        assert self.search_data
        settings = self.search_of(row).model_dump(exclude={"validators"})
        settings["eps"] = row.eps or self.grid.eps
        options = {key: value for key, value in self.options.items() if key != "batch_size"}
        return search(
            surrogate,
            validators,
            self.search_data,
            out=self.path_file(row),
            precision="fp32",
            **settings,
            **options,
            progress=self.progress,
        )

    def defenses_of(self, column: Column) -> list[str]:
        """Lossless, and then as the paper's code saved its images, if it lost anything. Empty if missing."""
        spec = self.cast.defense(column.defense)
        saved = ["+".join(filter(None, (self.grid.saved_as, spec)))] if self.grid.saved_as else []
        return [] if spec is None else [spec, *saved]

    def scorings(self) -> dict[str, list[str]]:
        """Each victim that is there, with the defences that it is wanted behind."""
        wanted: dict[str, list[str]] = {}
        for column in self.grid.columns:
            for name in self.grid.victims_of(column) if self.defenses_of(column) else ():
                if self.cast.model(name):
                    wanted[name] = list(
                        dict.fromkeys(filter(None, [*wanted.get(name, ()), *self.defenses_of(column)]))
                    )
        return wanted

    def _score(self, folder: RunFolder) -> Results:
        alike: dict[tuple[str, ...], list[Any]] = {}
        for name, wanted in self.scorings().items():
            alike.setdefault(tuple(wanted), []).append(self.cast.model(name))
        device = choose_device(self.options["device"])
        for specs, models in alike.items():
            victims = list(dict.fromkeys(models))
            defenses = check_scoring(folder, victims, specs, device)
            with folder.locked():
                scorer = Scorer(
                    folder, device, self.options["batch_size"], self.progress, ALONE, self._scored
                )
                scorer.score(victims, defenses)
        self._scored = Results.open(folder.path)
        return self._scored

    def _cell(self, column: Column, runs: Sequence[Results], stood_in: bool) -> Cell:
        names, defenses = list(self.grid.victims_of(column)), self.defenses_of(column)
        loaded = {name: model.name for name in names if defenses and (model := self.cast.model(name))}
        entries = {(each["name"], each["defense"] or ""): each for each in runs[0].summary["victims"]}
        own = [name for name, model in loaded.items() if entries[model, ""]["role"] == "surrogate"]
        left_out = own if len(names) > 1 and not column.white_box else []
        counted = [name for name in loaded if name not in left_out]
        if not counted:
            return {"measured": None}

        def error(defense: str) -> dict[str, float]:
            return _error(runs, [entries[loaded[name], defense] for name in counted])

        return {
            "measured": error(defenses[0]),
            "as_saved": error(defenses[1]) if defenses[1:] else None,
            "images": len(runs[0].samples),
            "victims": [len(counted), len(names) - len(left_out)],
            "white_box": bool(own) and len(names) == 1,
            "stand_in": stood_in or any(name in self.cast.stand_ins for name in counted),
        }

    def _gauge(
        self, column: Column, surrogates: Sequence[Classifier], runs: Sequence[tuple[Attack, Results]]
    ) -> Cell:
        sizes = []
        for attack, results in runs:
            file = results.folder.path / f"gradient-{_key(column.attention_blocks)}.json"
            if not file.exists():
                self.progress.start("Measuring the gradient at the attention maps")
                samples = results.samples[:_GAUGED_IMAGES]
                images = Framing.of_shape(results.record["data"]["shape"]).read_all(
                    [results.folder.path / each.clean for each in samples]
                )
                labels, where = (
                    [each.label for each in samples],
                    (self.options["seed"], self.options["device"]),
                )
                write_json(
                    file,
                    attention_gradient(attack, column.attention_blocks, surrogates, images, labels, *where),
                )
            sizes.append(json.loads(file.read_bytes()))
        return {"measured": {"gradient": sum(sizes) / len(sizes)}}
