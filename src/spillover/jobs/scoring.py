"""Score victims on a finished run's saved pixels."""

import gc
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from spillover.core.errors import Problems, SpilloverError, require
from spillover.core.keywords import with_keywords
from spillover.core.options import EvaluateRunOptions, Models
from spillover.data.images import Framing
from spillover.defenses import stages
from spillover.defenses.stages import Defense, Defenses
from spillover.engine.predictor import Predictor
from spillover.engine.victim import Victim
from spillover.jobs.attempt import Attempt
from spillover.jobs.job import Job, started
from spillover.models.class_order import in_order_of
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import as_list, load_model
from spillover.reporting.findings import victim_name
from spillover.reporting.page import write_page
from spillover.store.records import ModelEntry, RunRecord, Summary, VictimKey
from spillover.store.results import Results
from spillover.store.resume import differences
from spillover.store.run_folder import RunFolder


@with_keywords
def evaluate_run(
    run: str | Path, victim: Models, *, defense: Defenses = (), options: EvaluateRunOptions
) -> Summary:
    """Score more victims on a finished run, and return its summary. Scores that it already holds are kept.

    Args:
        run: A finished run folder.
        victim: One model or several.
        defense: Each victim is also scored behind each of these.

    Example:
        >>> _ = spillover.run("images", "model.py:build", "mi", out="crafted", limit=4)
        >>> spillover.evaluate_run("crafted", "other.py:build")["victims"][0]["images"]
        4
    """
    folder, record, problems = RunFolder(run), None, Problems()
    with started(options) as job:
        with problems:
            record = folder.read_finished_record()
        defenses = load_defenses(defense, victim, problems)
        for model in as_list(victim):
            with problems:
                classifier = load_model(model)
                if record:
                    classifier = in_order_of(record.get("class_names"), classifier)
                    profile = classifier.profile(torch.empty(0, *record["data"]["shape"], device=job.device))
                    require_same_classes(
                        classifier.name, profile.classes, record["classes"] or profile.classes
                    )
                del classifier
        problems.raise_any()
        return score_victims(job, [folder], victim, defenses)


def load_defenses(specs: Defenses, victims: Models, problems: Problems) -> list[Defense]:
    loaded = []
    for spec in as_list(specs):
        with problems:
            require(as_list(victims), "A defence stands in front of a victim, so give at least one.")
            loaded.append(stages.defense(spec))
    return loaded


def score_victims(
    job: Job, folders: Sequence[RunFolder], victims: Models, defenses: Sequence[Defense]
) -> Summary:
    """Add victims to finished runs on the same clean images, and return the last run's summary."""
    record = folders[-1].read_record()
    shape, count = record["data"]["shape"], (len(folders) + 1) * record["data"]["images"]
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(folder.locked(job.team.leads))
        job.team.wait()
        try:
            for victim in as_list(victims):
                job.progress.start("Loading a victim")
                if isinstance(victim, str | Path):
                    gc.collect()  # Graphs are cyclic, so this is what frees the model before.
                model = in_order_of(record.get("class_names"), load_model(victim))
                scorer = Scorer(job, model, model.describe(shape, job.device), shape, count)
                for folder in folders:
                    scorer.add_to(folder, defenses)
                del model, scorer
        finally:
            for folder in folders if job.team.leads else ():
                write_page([Results.open(folder.path)], folder.report)
        return job.team.of_leader(folders[-1].read_summary() if job.team.leads else None)  # type: ignore[return-value]


def victim_key(model: ModelEntry, defense: Defense | None) -> VictimKey:
    name, weights = (defense.name, defense.weights_hash) if defense else (None, None)
    return {**model, "defense": name, "defense_hash": weights}


def is_scored(folder: RunFolder, summary: Summary, victim: VictimKey) -> bool:
    """Another model or defence under the same name is refused."""
    namesakes = [entry for entry in summary["victims"] if entry["name"] == victim["name"]]
    for entry in namesakes:
        is_alike = entry["defense"] == victim["defense"]
        keys = ("name", "weights", "weights_hash", "identity", *["defense_hash"] * is_alike)
        changes = list(differences(*({key: each.get(key) for key in keys} for each in (entry, victim))))
        what = victim["defense"] if changes and changes[0].startswith("defense") else victim["name"]
        reason = "with other weights" if changes and " was " in changes[0] else f"but {''.join(changes)}"
        require(
            not changes,
            f"{folder.path} already holds results for '{what}' {reason}. Give this one another name.",
        )
    return any(entry["defense"] == victim["defense"] for entry in namesakes)


@dataclass
class Scorer:
    """One victim, prepared once for about `count` images, in runs of one shape and one order of classes.

    It is asked about each set of clean images once, and not at all if one of the `twins` holds its answers.
    """

    job: Job
    model: Classifier
    described: ModelEntry
    shape: Sequence[int]
    count: int
    twins: Sequence[RunFolder] = ()
    _clean: dict[Hashable, Sequence[int]] = field(default_factory=dict)

    @cached_property
    def _predictor(self) -> Predictor:
        return self.job.predictor(self.model, self.shape, self.count)

    def add_to(self, folder: RunFolder, defenses: Sequence[Defense]) -> None:
        """The run is finished, and the team holds its lock."""
        job, team, run = self.job, self.job.team, Results.open(folder.path)
        summary, count = run.summary, len(run.samples)
        attempt = Attempt(job, folder, Framing.of_shape(self.shape), {})
        files = dict(
            enumerate([each.clean for each in run.samples] + [each.adversarial for each in run.samples])
        )
        team.wait()
        for defense in (None, *defenses):
            key = victim_key(self.described, defense)
            saved = folder.ledger(key)
            if self.model.is_opaque and not defense:
                rows = zip(run.samples, run.rows(key), strict=False)
                earlier = {sample.adversarial: row.adversarial_prediction for sample, row in rows}
                attempt.require_same_answers(Victim(self._predictor), earlier)
            if not is_scored(folder, summary, key):
                seen = _clean_images(run.record, key)
                if team.leads and (clean := self._clean.get(seen) or self._answers_of_a_twin(seen, key)):
                    saved.write(range(count), ([answer] for answer in clean))
                victim = Victim(self._predictor, defense, run.record["seed"])
                answers = list(attempt.answers(f"Scoring {victim_name(key)}", victim, files, saved).values())
                _refuse_a_constant(run, key, answers)
                if team.leads:
                    summary = folder.add_victim(summary, key, answers[:count], answers[count:])
                summary = team.of_leader(summary)
                self._clean[seen] = answers[:count]
            if team.leads:
                saved.remove()
        team.wait()

    def _answers_of_a_twin(self, seen: Hashable, key: VictimKey) -> list[int]:
        for twin in () if self.model.is_opaque else self.twins:
            with suppress(SpilloverError):
                holds = any(key.items() <= victim.items() for victim in twin.read_summary()["victims"])
                if holds and _clean_images(twin.read_record(), key) == seen:
                    return [row.clean_prediction for row in Results.open(twin.path).rows(key)]
        return []


def _clean_images(record: RunRecord, victim: VictimKey) -> Hashable:
    """What decides a model's answers on a run's clean images. Only a defence draws from the seed."""
    data, defense = (
        record["data"],
        victim["defense"] and (victim["defense"], victim["defense_hash"], record["seed"]),
    )
    return data["hash"], *data["shape"], data["resize"], tuple(record.get("class_names") or ()), defense


def _refuse_a_constant(run: Results, victim: VictimKey, answers: Sequence[int]) -> None:
    """With one right answer at most, or without true labels, the report's note on it is enough."""
    labels = [sample.label for sample in run.samples]
    is_constant = len(set(answers)) == 1 and 1 < labels.count(answers[0]) < len(labels)
    require(
        not (is_constant and run.record["data"]["labels_from"]),
        f"{victim_name(victim)} gives every image the same class, so it would look robust. Check its "
        "weights and preprocessing.",
    )
