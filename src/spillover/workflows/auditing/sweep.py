"""Every trial at every budget, keeping the worst case for each image."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from spillover.core.progress import Progress
from spillover.core.tensors import to_levels
from spillover.data.images import Framing, save_image
from spillover.data.pipeline import in_batches
from spillover.data.run_folder import Chunks, RunFolder, Sample
from spillover.engine.craft import Crafter
from spillover.engine.predictor import Predictor
from spillover.workflows.auditing.trials import Trial
from spillover.workflows.scoring import chunk_size, require_same_answers


class Attempt(NamedTuple):
    """`eps` is infinite for an attempt that failed."""

    eps: float
    trial: int
    answer: int
    file: Path


@dataclass
class Sweep:
    """An image that a trial fools at one budget is fooled at every larger one, so it is not attacked again.

    `answers` are the model's on the clean images. `crafter_for` prepares a trial at one budget.
    """

    folder: RunFolder
    samples: Sequence[Sample]
    answers: Sequence[int]
    budgets: Sequence[float]
    framing: Framing
    predict: Predictor
    crafter_for: Callable[[Trial, float], Crafter]
    progress: Progress
    worst: dict[int, Attempt] = field(default_factory=dict)

    @property
    def scratch(self) -> Path:
        return self.folder.path / ".scoring-sweep"

    def run(self, number: int, trial: Trial) -> list[int]:
        """How many images the trial has fooled by each budget."""
        left = [row for row, sample in enumerate(self.samples) if self.answers[row] == sample.label]
        total, counts = len(left), []
        for level, eps in enumerate(self.budgets):
            saved, crafter = (
                Chunks(self.scratch / f"{number}-{level}"),
                cache(partial(self.crafter_for, trial, eps)),
            )
            # An image that nothing fools is shown with the first trial's last try.
            keeps_all = number == 0 and eps == self.budgets[-1]
            self.progress.start(f"{trial.name}, at {255 * eps:.3g}/255", len(left))
            answers: dict[int, int] = {}
            replayed: dict[int, int] = {}
            for rows in in_batches(left, chunk_size(self.predict.network.device)):
                if saved.has(rows):
                    replayed |= dict(zip(rows, saved.read(rows), strict=True))
                else:
                    saved.write(rows, self._attack(crafter(), rows, saved.folder, keeps_all))
                answers |= dict(zip(rows, saved.read(rows), strict=True))
                self.progress.advance(len(rows))
            files = {row: saved.folder / f"{row}.png" for row in answers}
            kept = {files[row]: answer for row, answer in replayed.items() if files[row].exists()}
            require_same_answers(self.predict, self.framing, kept, self.folder)
            for row, answer in answers.items():
                fooled = answer != self.samples[row].label
                attempt = Attempt(eps if fooled else torch.inf, number, answer, files[row])
                if fooled or keeps_all:
                    self.worst[row] = min(attempt, self.worst.get(row, attempt))
            left = [row for row in left if answers[row] == self.samples[row].label]
            counts.append(total - len(left))
        return counts

    def _attack(self, crafter: Crafter, rows: Sequence[int], folder: Path, keeps_all: bool) -> list[int]:
        batch = [self.samples[row] for row in rows]
        clean = self.framing.read_all([self.folder.path / sample.clean for sample in batch])
        labels = torch.tensor([each.label for each in batch])
        adversarial = crafter(clean, labels, [sample.source for sample in batch])
        answers = self.predict(adversarial).tolist()
        for row, sample, levels, answer in zip(rows, batch, to_levels(adversarial), answers, strict=True):
            if keeps_all or answer != sample.label:
                save_image(levels, folder / f"{row}.png")
        return answers

    def keep_worst(self) -> list[int]:
        """Make the worst cases the run's adversarial images, and return the model's answers for them."""
        (self.folder.path / "adversarial").mkdir(exist_ok=True)
        for row, sample in enumerate(self.samples):
            source = self.worst[row].file if row in self.worst else self.folder.path / sample.clean
            shutil.copyfile(source, self.folder.path / sample.adversarial)
        return [
            self.worst[row].answer if row in self.worst else clean for row, clean in enumerate(self.answers)
        ]
