"""From a finished run and more victims to their scores."""

from collections.abc import Sequence
from pathlib import Path

import torch

from spillover.core.errors import Problems, require
from spillover.core.progress import SILENT, Progress
from spillover.core.team import ALONE, Team, joined
from spillover.data.run_folder import RunFolder
from spillover.evaluation import defenses
from spillover.evaluation.defenses import Defense
from spillover.graph.hardware import choose_device
from spillover.models.classifier import require_same_classes
from spillover.models.loaders import Models, as_list, load_model
from spillover.workflows.scoring import Scorer, Summary

Defenses = str | Defense | Sequence[str | Defense]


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
        where = choose_device(device, local_rank=team.local_rank)
        return score_run(RunFolder(run), victim, defense, where, batch_size, progress, team)


def score_run(
    folder: RunFolder,
    victims: Models,
    specs: Defenses,
    device: torch.device,
    batch_size: int | None,
    progress: Progress,
    team: Team = ALONE,
    twins: Sequence[RunFolder] = (),
) -> Summary:
    loaded = _checked(folder, victims, specs, device)
    with folder.locked(team):
        return Scorer(folder, device, batch_size, progress, team, twins).score(as_list(victims), loaded)


def _checked(folder: RunFolder, victims: Models, specs: Defenses, device: torch.device) -> list[Defense]:
    """Raise every problem together, or return the defences."""
    record, problems = None, Problems()
    with problems:
        record = folder.read_finished_record()
    loaded = load_defenses(specs, victims, problems)
    for model in as_list(victims):
        with problems:
            classifier = load_model(model)
            if record:
                classifier.offer_names(record.get("class_names"))
                profile = classifier.profile(torch.empty(0, *record["data"]["shape"], device=device))
                require_same_classes(classifier.name, profile.classes, record["classes"])
            del classifier
    problems.raise_any()
    return loaded


def load_defenses(specs: Defenses, victims: Models, problems: Problems) -> list[Defense]:
    loaded = []
    for spec in [specs] if isinstance(specs, str | Defense) else specs:
        with problems:
            require(as_list(victims), "A defence stands in front of a victim, so give at least one.")
            loaded.append(defenses.defense(spec))
    return loaded
