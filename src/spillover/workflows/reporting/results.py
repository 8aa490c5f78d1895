"""A finished run or audit, read into memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from spillover.data.imagenet import IMAGENET_CLASSES, imagenet_names
from spillover.data.images import Framing
from spillover.data.run_folder import Prediction, RunFolder, Sample
from spillover.evaluation.visibility import psnr, ssim

Victim = dict[str, Any]
_MOST_MEASURED = 64


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    record: dict[str, Any]
    samples: Sequence[Sample]
    summary: dict[str, Any]
    predictions: Sequence[Prediction]
    audit: dict[str, Any] | None

    @classmethod
    def open(cls, path: str | Path) -> "Results":
        folder = RunFolder(path)
        record = folder.read_finished_record()
        audit = folder.read_audit() if "audit" in record else None
        return cls(
            folder, record, folder.read_samples(), folder.read_summary(), folder.read_predictions(), audit
        )

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def eps(self) -> float:
        return self.record["attack"]["budget"]["eps"]

    def budget(self, eps: float | None = None) -> str:
        eps = eps or self.eps
        return f"{255 * eps:.3g}/255" if self.record["attack"]["budget"]["part"] == "LInf" else f"L2 {eps:g}"

    @cached_property
    def _by_victim(self) -> dict[tuple[str, str], list[Prediction]]:
        rows = defaultdict(list)
        for row in self.predictions:
            rows[row.victim, row.defense].append(row)
        return rows

    def rows(self, victim: Victim) -> list[Prediction]:
        """In the order of the samples."""
        return self._by_victim[victim["name"], victim["defense"] or ""]

    def outcomes(self, victim: Victim) -> dict[Sample, bool]:
        """Whether each image that the victim gets right when clean has fooled it."""
        return {
            sample: row.adversarial_prediction != row.label
            and sample.target in (None, row.adversarial_prediction)
            for sample, row in zip(self.samples, self.rows(victim), strict=False)
            if row.clean_prediction == row.label
        }

    def fooled_by(self, eps: float) -> dict[str, bool]:
        """The audited model's outcomes within a budget."""
        hits = self.audit["fooled_at"] if self.audit else {}
        sources = (sample.source for sample in self.outcomes(self.summary["victims"][0]))
        return {source: source in hits and hits[source][0] <= eps for source in sources}

    @cached_property
    def _class_names(self) -> Sequence[str]:
        if self.record.get("class_names") or self.record["classes"] != IMAGENET_CLASSES:
            return self.record.get("class_names") or ()
        return [name.partition(",")[0] for name in imagenet_names().values()]

    def class_name(self, index: int) -> str:
        return self._class_names[index] if 0 <= index < len(self._class_names) else f"class {index}"

    @cached_property
    def visibility(self) -> tuple[float, float, int] | None:
        """Mean PSNR and SSIM, and how many of the changed images they were taken on."""
        framing, measured = Framing.of_shape(self.record["data"]["shape"]), []
        for sample in self.samples[:: -(-len(self.samples) // _MOST_MEASURED)]:
            pair = [
                framing.read(self.folder.path / name)[None] for name in (sample.clean, sample.adversarial)
            ]
            if not torch.equal(*pair):
                measured.append([float(measure(*pair)) for measure in (psnr, ssim)])
        if not measured:
            return None
        decibels, similarity = torch.tensor(measured).mean(0).tolist()
        return decibels, similarity, len(measured)
