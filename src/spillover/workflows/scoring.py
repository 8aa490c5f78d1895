"""Score victims on a run folder's saved pixels."""

import gc
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import Problems, require
from spillover.core.progress import SILENT, Progress
from spillover.core.team import Team, joined
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches, io_workers, read_ahead
from spillover.data.run_folder import Prediction, RunFolder
from spillover.engine.predictor import Predictor
from spillover.evaluation import defenses
from spillover.evaluation.defenses import Defense
from spillover.evaluation.statistics import Score
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import ModelLike, Models, as_list, load_model
from spillover.workflows.reporting.page import write_page
from spillover.workflows.reporting.results import Results

Summary = dict[str, Any]
Defenses = str | Defense | Sequence[str | Defense]
# Predictions are saved, and shared among processes, in chunks of this many images.
_CHUNK = {"cpu": 32, "cuda": 256}
_ASKED_AGAIN = 32


def evaluate_run(
    run: str | Path,
    victim: Models,
    *,
    defense: Defenses = (),
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    distributed: bool = False,
    progress: Progress = SILENT,
) -> Summary:
    """Score victims on a finished run, as they are and behind each `defense`, and return its summary.

    Scores that the run already holds are kept.
    """
    with joined(distributed) as team:
        folder, where, problems = (
            RunFolder(run),
            choose_device(device, local_rank=team.local_rank),
            Problems(),
        )
        record = None
        with problems:
            record = folder.read_finished_record()
        loaded = load_defenses(defense, victim, problems)
        for model in as_list(victim):
            with problems:
                classifier = load_model(model)
                if record:
                    classifier.offer_names(record.get("class_names"))
                    profile = classifier.profile(torch.empty(0, *record["data"]["shape"], device=where))
                    require_same_classes(classifier.name, profile.classes, record["classes"])
                del classifier
        problems.raise_any()
        with folder.locked(team):
            return Scorer(folder, where, batch_size, progress, team).score(as_list(victim), loaded)


def chunk_size(device: torch.device) -> int:
    return _CHUNK.get(device.type, _CHUNK["cpu"])


def require_same_answers(
    predict: Predictor, framing: Framing, earlier: dict[Path, int], folder: RunFolder
) -> None:
    """A server or a function can change behind its name, so some of its saved answers are asked for again."""
    model, files = predict.network.classifier, list(earlier)[:_ASKED_AGAIN]
    if model.is_opaque and files:
        model.forget()
        require(
            predict(framing.read_all(files)).tolist() == [earlier[file] for file in files],
            f"{model.name} no longer gives the answers that {folder.path} holds, so it is another model now. "
            "Choose a new folder.",
        )


def load_defenses(specs: Defenses, victims: Models, problems: Problems) -> list[Defense]:
    loaded = []
    for spec in [specs] if isinstance(specs, str | Defense) else specs:
        with problems:
            require(as_list(victims), "A defence stands in front of a victim, so give at least one.")
            loaded.append(defenses.defense(spec))
    return loaded


class Scorer:
    """Adds victims to a finished run, whose lock the team holds."""

    def __init__(
        self, folder: RunFolder, device: torch.device, batch_size: int | None, progress: Progress, team: Team
    ) -> None:
        self.folder, self.device, self.batch_size, self.progress, self.team = (
            folder,
            device,
            batch_size,
            progress,
            team,
        )
        team.wait()
        self.record, self.samples, self.summary = (
            folder.read_record(),
            folder.read_samples(),
            folder.read_summary(),
        )
        # The summary is written last, so rows that it does not list come from an interrupted evaluation.
        scored = {(entry["name"], entry["defense"] or "") for entry in self.summary["victims"]}
        self.predictions = [row for row in folder.read_predictions() if (row.victim, row.defense) in scored]
        self.framing = Framing.of_shape(self.record["data"]["shape"])
        self._files = [each.clean for each in self.samples] + [each.adversarial for each in self.samples]
        self._chunks = in_batches(range(len(self._files)), chunk_size(device))

    def score(self, victims: Sequence[ModelLike], defenses: Sequence[Defense]) -> Summary:
        try:
            for victim in victims:
                self.progress.start("Loading a victim")
                if isinstance(victim, str | Path):
                    gc.collect()  # Graphs are cyclic, so this is what frees the model before.
                self._score(load_model(victim), defenses)
        finally:
            if self.team.leads:
                write_page([Results.open(self.folder.path)], self.folder.report)
        self.team.wait()
        return self.summary

    def _score(self, classifier: Classifier, defenses: Sequence[Defense]) -> None:
        classifier.offer_names(self.record.get("class_names"))
        described, predict = classifier.describe(), None
        if classifier.is_opaque:
            predict = Predictor(classifier, self.framing.shape, 0, self.device, self.batch_size)
            require_same_answers(predict, self.framing, self._earlier_answers(described), self.folder)
        for defense in (None, *defenses):
            entry = {
                **described,
                "defense": defense and defense.name,
                "defense_hash": defense and defense.weights_hash,
            }
            if not self._is_scored(entry):
                images = 2 * len(self.samples)
                predict = predict or Predictor(
                    classifier, self.framing.shape, images, self.device, self.batch_size
                )
                self._add(entry, self._predict(predict, defense, entry))
            if self.team.leads:
                self.folder.chunks(entry).remove()

    def _earlier_answers(self, described: dict[str, Any]) -> dict[Path, int]:
        """What this undefended victim has said of the run's images, adversarial ones first."""
        rows = [row for row in self.predictions if (row.victim, row.defense) == (described["name"], "")]
        answers = {
            sample.adversarial: row.adversarial_prediction
            for sample, row in zip(self.samples, rows, strict=False)
        }
        saved = self.folder.chunks({**described, "defense": None, "defense_hash": None})
        for chunk in filter(saved.has, reversed(self._chunks)):
            answers |= {
                self._files[row]: answer for row, answer in zip(chunk, saved.read(chunk), strict=True)
            }
        return {self.folder.path / name: answer for name, answer in answers.items()}

    def _is_scored(self, victim: dict[str, Any]) -> bool:
        namesakes = [entry for entry in self.summary["victims"] if entry["name"] == victim["name"]]
        alike = [entry for entry in namesakes if entry["defense"] == victim["defense"]]
        for entries, key, name in ((namesakes, "weights_hash", "name"), (alike, "defense_hash", "defense")):
            require(
                all(entry[key] == victim[key] for entry in entries),
                f"{self.folder.path} already holds results for '{victim[name]}' with other weights. "
                "Give this one another name.",
            )
        return bool(alike)

    def _predict(self, predict: Predictor, defense: Defense | None, entry: dict[str, Any]) -> list[int]:
        """For every clean image, then for every adversarial one."""
        names, chunks, saved = self._files, self._chunks, self.folder.chunks(entry)
        missing = self.team.of_leader([rows for rows in chunks if not saved.has(rows)])
        behind = f" behind {defense.name}" if defense else ""
        self.progress.start(
            f"Scoring {entry['name']}{behind}", len(names), len(names) - sum(map(len, missing))
        )
        defend = defense and partial(defense, seed=self.record["seed"])

        def read(rows: Sequence[int]) -> torch.Tensor:
            return self.framing.read_all([self.folder.path / names[row] for row in rows])

        mine = self.team.share(missing)
        for rows, images in zip(mine, read_ahead(read, mine, io_workers(self.device)), strict=True):
            saved.write(rows, predict(images, defend).tolist())
            self.progress.advance(len(rows) * self.team.size)
        self.team.wait()
        return self.team.of_leader([each for rows in chunks if self.team.leads for each in saved.read(rows)])

    def _add(self, entry: dict[str, Any], predicted: list[int]) -> None:
        samples = self.samples
        clean, adversarial = torch.tensor(predicted).chunk(2)
        targets = (
            torch.tensor([sample.target for sample in samples]) if self.record["attack"]["targeted"] else None
        )
        score = Score.of(clean, adversarial, torch.tensor([sample.label for sample in samples]), targets)
        rows = [
            Prediction(sample.source, entry["name"], entry["defense"] or "", sample.label, *pair)
            for sample, *pair in zip(samples, clean.tolist(), adversarial.tolist(), strict=True)
        ]
        scored = summary_entry(entry, score, self.record)
        summary = {**self.summary, "victims": [*self.summary["victims"], scored]}
        if self.team.leads:
            self.folder.write_predictions([*self.predictions, *rows])
            self.folder.write_summary(summary)
        self.summary, self.predictions = summary, [*self.predictions, *rows]


def summary_entry(victim: dict[str, Any], score: Score, record: dict[str, Any]) -> dict[str, Any]:
    role = _role_of(victim["weights_hash"], record)
    return {**victim, "role": role, "black_box": role == "victim", **asdict(score)}


def _role_of(weights_hash: str | None, record: dict[str, Any]) -> str:
    refinements = [settings for prepared in record["prepared"] for settings in prepared["refinements"]]
    validators = [model for settings in refinements for model in settings.get("validators", ())]
    for role, models in (("surrogate", record["surrogates"]), ("validator", validators)):
        if any(model["weights_hash"] == weights_hash for model in models):
            return role
    return "victim"
