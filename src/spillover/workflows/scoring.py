"""Score victims on a run folder's saved pixels."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import SpilloverError, require
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches, io_workers, read_ahead
from spillover.data.run_folder import Prediction, RunFolder
from spillover.engine.predictor import Predictor
from spillover.evaluation.defenses import Defense
from spillover.evaluation.statistics import Score
from spillover.models.classifier import Classifier
from spillover.models.loaders import ModelLike, load_model
from spillover.workflows.reporting.page import write_page
from spillover.workflows.reporting.results import Results

Summary = dict[str, Any]
# Predictions are saved, and shared among processes, in chunks of this many images.
_CHUNK = {"cpu": 32, "cuda": 256}
_ASKED_AGAIN = 32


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


@dataclass
class Scorer:
    """Adds victims to a finished run, whose lock the team holds.

    `twins` are other finished runs. Answers that one holds for the same clean images are not asked for again.
    """

    folder: RunFolder
    device: torch.device
    batch_size: int | None
    progress: Progress
    team: Team
    twins: Sequence[RunFolder] = ()

    def __post_init__(self) -> None:
        folder = self.folder
        self.team.wait()
        self.record, self.samples = folder.read_record(), folder.read_samples()
        self.summary = folder.read_summary()
        # The summary is written last, so rows that it does not list come from an interrupted evaluation.
        scored = {(entry["name"], entry["defense"] or "") for entry in self.summary["victims"]}
        self.predictions = [row for row in folder.read_predictions() if (row.victim, row.defense) in scored]
        self.framing = Framing.of_shape(self.record["data"]["shape"])
        self._files = [each.clean for each in self.samples] + [each.adversarial for each in self.samples]
        self._chunks = in_batches(range(len(self._files)), chunk_size(self.device))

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
                if self.team.leads and not classifier.is_opaque:
                    self._copy_from_twin(entry)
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

    def _copy_from_twin(self, entry: dict[str, Any]) -> None:
        twin = next((each for each in self.twins if self._can_copy(each, entry)), None)
        answers = [row.clean_prediction for row in Results.open(twin.path).rows(entry)] if twin else []
        for rows in self._chunks:
            if rows[-1] < len(answers):
                self.folder.chunks(entry).write(rows, [answers[row] for row in rows])

    def _can_copy(self, twin: RunFolder, entry: dict[str, Any]) -> bool:
        with suppress(SpilloverError):
            has_victim = any(entry.items() <= victim.items() for victim in twin.read_summary()["victims"])
            return has_victim and all(twin.read_record()[key] == self.record[key] for key in ("data", "seed"))
        return False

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
