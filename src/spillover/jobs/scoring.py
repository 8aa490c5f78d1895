"""Score victims on a finished run's saved pixels."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch

from spillover.core.errors import Problems, SpilloverError, require
from spillover.core.keywords import with_keywords
from spillover.core.options import EvaluateRunOptions, Models
from spillover.data.images import Framing
from spillover.defenses import stages
from spillover.defenses.stages import Defense, Defenses
from spillover.engine.victim import Victim
from spillover.jobs.attempt import Attempt
from spillover.jobs.job import Job, started
from spillover.models.class_order import in_order_of
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import as_list, load_model
from spillover.reporting.findings import victim_name
from spillover.reporting.page import write_page
from spillover.store.records import Summary, VictimKey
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
    with started(options) as job:
        return score_run(job, RunFolder(run), victim, defense)


def score_run(
    job: Job, folder: RunFolder, victims: Models, specs: Defenses, twins: Sequence[RunFolder] = ()
) -> Summary:
    record, problems = None, Problems()
    with problems:
        record = folder.read_finished_record()
    defenses = load_defenses(specs, victims, problems)
    for model in as_list(victims):
        with problems:
            classifier = load_model(model)
            if record:
                classifier = in_order_of(record.get("class_names"), classifier)
                profile = classifier.profile(torch.empty(0, *record["data"]["shape"], device=job.device))
                require_same_classes(classifier.name, profile.classes, record["classes"])
            del classifier
    problems.raise_any()
    with folder.locked(job.team.leads):
        return Scorer(job, folder, twins).score(victims, defenses)


def load_defenses(specs: Defenses, victims: Models, problems: Problems) -> list[Defense]:
    loaded = []
    for spec in as_list(specs):
        with problems:
            require(as_list(victims), "A defence stands in front of a victim, so give at least one.")
            loaded.append(stages.defense(spec))
    return loaded


class Scorer:
    """Adds victims to a finished run, whose lock the team holds.

    `twins` are other finished runs. Answers that one holds for the same clean images are not asked for again.
    """

    def __init__(self, job: Job, folder: RunFolder, twins: Sequence[RunFolder] = ()) -> None:
        job.team.wait()
        self.job, self.folder, self.twins, self.before = job, folder, twins, Results.open(folder.path)
        self.record, samples, self.summary = self.before.record, self.before.samples, self.before.summary
        self.attempt = Attempt(job, folder, Framing.of_shape(self.record["data"]["shape"]), {})
        self.files = dict(
            enumerate([each.clean for each in samples] + [each.adversarial for each in samples])
        )
        job.team.wait()

    def score(self, victims: Models, defenses: Sequence[Defense]) -> Summary:
        try:
            for victim in as_list(victims):
                self.job.progress.start("Loading a victim")
                if isinstance(victim, str | Path):
                    gc.collect()  # Graphs are cyclic, so this is what frees the model before.
                self._score(in_order_of(self.record.get("class_names"), load_model(victim)), defenses)
        finally:
            if self.job.team.leads:
                write_page([Results.open(self.folder.path)], self.folder.report)
        self.job.team.wait()
        return self.summary

    def _score(self, model: Classifier, defenses: Sequence[Defense]) -> None:
        job, shape, count = self.job, self.attempt.framing.shape, len(self.before.samples)
        predictor, described = (
            cache(partial(job.predictor, model, shape, 2 * count)),
            model.describe(shape, job.device),
        )
        for defense in (None, *defenses):
            name, weights = (defense.name, defense.weights_hash) if defense else (None, None)
            key: VictimKey = {**described, "defense": name, "defense_hash": weights}
            saved = self.folder.ledger(key)
            if model.is_opaque and not defense:
                rows = zip(self.before.samples, self.before.rows(key), strict=False)
                earlier = {sample.adversarial: row.adversarial_prediction for sample, row in rows}
                self.attempt.require_same_answers(Victim(predictor()), earlier)
            if not self._is_scored(key):
                if job.team.leads and not model.is_opaque and (clean := self._answers_of_a_twin(key)):
                    saved.write(range(count), ([answer] for answer in clean))
                task = f"Scoring {model.name}" + (f" behind {name}" if name else "")
                victim = Victim(predictor(), defense, self.record["seed"])
                answers = list(self.attempt.answers(task, victim, self.files, saved).values())
                self._refuse_a_constant(key, answers)
                if job.team.leads:
                    self.summary = self.folder.add_victim(self.summary, key, answers[:count], answers[count:])
                self.summary = job.team.of_leader(self.summary)
            if job.team.leads:
                saved.remove()

    def _refuse_a_constant(self, victim: VictimKey, answers: Sequence[int]) -> None:
        """With one right answer at most, or without true labels, the report's note on it is enough."""
        labels = [sample.label for sample in self.before.samples]
        is_constant = len(set(answers)) == 1 and 1 < labels.count(answers[0]) < len(labels)
        require(
            not (is_constant and self.record["data"]["labels_from"]),
            f"{victim_name(victim)} gives every image the same class, so it would look robust. Check its "
            "weights and preprocessing.",
        )

    def _is_scored(self, victim: VictimKey) -> bool:
        namesakes = [entry for entry in self.summary["victims"] if entry["name"] == victim["name"]]
        for entry in namesakes:
            is_alike = entry["defense"] == victim["defense"]
            keys = ("name", "weights", "weights_hash", "identity", *["defense_hash"] * is_alike)
            changes = list(differences(*({key: each.get(key) for key in keys} for each in (entry, victim))))
            what = victim["defense"] if changes and changes[0].startswith("defense") else victim["name"]
            reason = "with other weights" if changes and " was " in changes[0] else f"but {''.join(changes)}"
            require(
                not changes,
                f"{self.folder.path} already holds results for '{what}' {reason}. "
                "Give this one another name.",
            )
        return any(entry["defense"] == victim["defense"] for entry in namesakes)

    def _answers_of_a_twin(self, key: VictimKey) -> list[int]:
        for twin in self.twins:
            with suppress(SpilloverError):
                if any(key.items() <= victim.items() for victim in twin.read_summary()["victims"]):
                    results = Results.open(twin.path)
                    if all(results.record.get(name) == self.record.get(name) for name in ("data", "seed")):
                        return [row.clean_prediction for row in results.rows(key)]
        return []
