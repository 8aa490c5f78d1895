"""Score victims on a run folder's saved pixels."""

import gc
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import require
from spillover.core.progress import SILENT, Progress
from spillover.data.dataset import require_exists
from spillover.data.images import Framing
from spillover.data.run_folder import Prediction, RunFolder, Sample
from spillover.engine.predictor import Predictor
from spillover.evaluation.statistics import Score
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import ModelLike, Models, as_list, load_model
from spillover.workflows.inputs import predict_files
from spillover.workflows.report import write_report

Summary = dict[str, Any]


def evaluate_run(
    run: str | Path,
    victim: Models,
    *,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress = SILENT,
) -> Summary:
    """Score victims on a finished run and return its summary. Victims that it already holds are kept."""
    folder = RunFolder(run)
    require_exists(folder.path)
    folder.read_record()
    require(folder.has("summary.json"), f"{folder.path} is not finished. Run the command that made it again.")
    for later in as_list(victim)[1:]:
        load_model(later)  # A wrong name should not wait for the victims before it.
    with folder.locked():
        return score_victims(folder, as_list(victim), choose_device(device), batch_size, progress)


def score_victims(
    folder: RunFolder,
    victims: Sequence[ModelLike],
    device: torch.device,
    batch_size: int | None,
    progress: Progress,
) -> Summary:
    record, samples, summary = folder.read_record(), folder.read_samples(), folder.read_summary()
    # The summary is written last, so rows that it does not list come from an interrupted evaluation.
    scored = {entry["name"] for entry in summary["victims"]}
    predictions = [row for row in folder.read_predictions() if row.victim in scored]
    try:
        for victim in victims:
            progress.start("Loading a victim")
            gc.collect()  # Graphs are cyclic, so this is what frees the model before.
            classifier = load_model(victim)
            entry = classifier.describe()
            if not _is_scored(entry, summary, folder):
                score, rows = _score(classifier, folder, record, samples, device, batch_size, progress)
                role = _role(entry["weights_hash"], record)
                summary["victims"].append(
                    {**entry, "defense": None, "role": role, "black_box": role == "victim", **asdict(score)}
                )
                predictions += rows
                folder.write_predictions(predictions)
                folder.write_summary(summary)
            del classifier
    finally:
        write_report(folder, record, samples, summary, predictions)
    return summary


def _is_scored(victim: dict[str, Any], summary: Summary, folder: RunFolder) -> bool:
    hashes = [entry["weights_hash"] for entry in summary["victims"] if entry["name"] == victim["name"]]
    require(
        hashes in ([], [victim["weights_hash"]]),
        f"{folder.path} already holds results for '{victim['name']}' with other weights. "
        "Give this one another name.",
    )
    return bool(hashes)


def _role(weights_hash: str | None, record: dict[str, Any]) -> str:
    refinements = [settings for prepared in record["prepared"] for settings in prepared["refinements"]]
    validators = [model for settings in refinements for model in settings.get("validators", ())]
    for role, models in (("surrogate", record["surrogates"]), ("validator", validators)):
        if any(model["weights_hash"] == weights_hash for model in models):
            return role
    return "victim"


def _score(
    classifier: Classifier,
    folder: RunFolder,
    record: dict[str, Any],
    samples: list[Sample],
    device: torch.device,
    batch_size: int | None,
    progress: Progress,
) -> tuple[Score, list[Prediction]]:
    channels, height, width = record["data"]["shape"]
    framing = Framing((height, width), channels)
    paths = [folder.path / sample.clean for sample in samples] + [
        folder.path / sample.adversarial for sample in samples
    ]
    progress.start(f"Scoring {classifier.name}", len(paths))
    predict = Predictor(classifier, framing.shape, len(paths), device, batch_size)
    require_same_classes(classifier.name, predict.classes, record["classes"])
    clean, adversarial = predict_files(predict, framing, paths, progress).chunk(2)
    targets = torch.tensor([sample.target for sample in samples]) if record["attack"]["targeted"] else None
    rows = [
        Prediction(sample.source, classifier.name, "", sample.label, *predicted)
        for sample, *predicted in zip(samples, clean.tolist(), adversarial.tolist(), strict=True)
    ]
    return Score.of(clean, adversarial, torch.tensor([sample.label for sample in samples]), targets), rows
