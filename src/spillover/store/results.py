"""A finished run or audit, read into memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from spillover.core.errors import require
from spillover.core.goal import Goal
from spillover.core.imagenet import IMAGENET_CLASSES, imagenet_names
from spillover.store.records import Audit, BudgetEntry, Prediction, RunRecord, Sample, Summary, VictimKey
from spillover.store.run_folder import RunFolder


def shown_budget(budget: BudgetEntry, eps: float | None = None) -> str:
    """The budget, or another size in its norm."""
    eps = eps or budget["eps"]
    return f"{255 * eps:.3g}/255" if budget["part"] == "LInf" else f"L2 {eps:g}"


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    record: RunRecord
    samples: Sequence[Sample]
    summary: Summary
    predictions: Sequence[Prediction]
    audit: Audit | None

    @classmethod
    def open(cls, path: str | Path) -> "Results":
        folder = RunFolder(path)
        record, summary = folder.read_finished_record(), folder.read_summary()
        audit = folder.read_audit() if "audit" in record else None
        results = cls(folder, record, folder.read_samples(), summary, folder.read_predictions(summary), audit)
        require(
            all(len(results.rows(victim)) == len(results.samples) for victim in summary["victims"]),
            f"{folder.path / 'predictions.csv'} no longer has a row for every image and victim.",
        )
        return results

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def eps(self) -> float:
        return self.record["attack"]["budget"]["eps"]

    def budget(self, eps: float | None = None) -> str:
        return shown_budget(self.record["attack"]["budget"], eps)

    @cached_property
    def repeats(self) -> set[int]:
        return set(self.summary.get("repeats", ()))

    @cached_property
    def _by_victim(self) -> dict[tuple[str, str], list[Prediction]]:
        rows = defaultdict(list)
        for row in self.predictions:
            rows[row.victim, row.defense].append(row)
        return rows

    def rows(self, victim: VictimKey) -> list[Prediction]:
        """In the order of the samples."""
        return self._by_victim[victim["name"], victim["defense"] or ""]

    def outcomes(self, victim: VictimKey, all_images: bool = False) -> dict[Sample, bool]:
        """Whether each image that the victim gets right when clean, or each image at all, has fooled it."""
        return {
            sample: sample.goal.is_met_by(row.adversarial_prediction)
            for place, (sample, row) in enumerate(zip(self.samples, self.rows(victim), strict=True))
            if (all_images or row.clean_prediction == row.label) and place not in self.repeats
        }

    def content_of(self, sample: Sample) -> tuple[bytes, Goal]:
        """What makes it the same image in another folder, whatever its name."""
        return self.folder.picture(sample.clean).tobytes(), sample.goal

    def fooled_by(self, eps: float) -> dict[tuple[bytes, Goal], bool]:
        """The audited model's outcomes within a budget."""
        hits = self.audit["fooled_at"] if self.audit else {}
        return {
            self.content_of(sample): sample.source in hits and hits[sample.source][0] <= eps
            for sample in self.outcomes(self.summary["victims"][0])
        }

    @cached_property
    def _class_names(self) -> Sequence[str]:
        if self.record.get("class_names") or self.record["classes"] != IMAGENET_CLASSES:
            return self.record.get("class_names") or ()
        return [name.partition(",")[0] for name in imagenet_names().values()]

    def class_name(self, index: int) -> str:
        return self._class_names[index] if 0 <= index < len(self._class_names) else f"class {index}"
