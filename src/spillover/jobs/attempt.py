"""An attempt: one attacker on some images, saved and scored. It goes on from wherever it was stopped."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spillover.core.attacker import Attacker, AttackResult
from spillover.core.errors import require
from spillover.core.goal import Goal
from spillover.core.tensors import to_levels
from spillover.data.images import Framing, Stored, save_image
from spillover.data.pipeline import in_batches, io_workers, read_ahead, write_behind
from spillover.engine.victim import Victim
from spillover.jobs.job import Job
from spillover.store.ledger import Ledger, Spent
from spillover.store.records import Sample
from spillover.store.run_folder import RunFolder

# Answers are saved, and shared among processes, in pieces of this many images.
_PIECE = {"cpu": 32, "cuda": 256}
_ASKED_AGAIN = 32


@dataclass(frozen=True)
class Attempt:
    """`samples` holds some rows of `folder`, and names the files that their images go in."""

    job: Job
    folder: RunFolder
    framing: Framing
    samples: Mapping[int, Sample]

    def is_made(self, row: int) -> bool:
        return all(map(self.folder.has_image, (self.samples[row].clean, self.samples[row].adversarial)))

    def craft(
        self,
        task: str,
        attacker: Attacker,
        sources: Sequence[Stored],
        costs: Ledger,
        at_least_once: bool = False,
    ) -> None:
        """Make the missing images from `sources`. `costs` gets what was `Spent` on each."""
        craft_together(
            task,
            {0: (self, costs)},
            lambda *batch: {0: attacker(*batch)},
            attacker.batch_size,
            sources,
            at_least_once,
        )

    def save(
        self, rows: Sequence[int], clean: Tensor, result: AttackResult, seconds: float, costs: Ledger
    ) -> None:
        """The images are in 8-bit levels."""
        counts = zip(result.gradients.tolist(), result.queries.tolist(), strict=True)
        changes = map(measured, clean.numpy(), result.adversarial.numpy())
        costs.write(
            rows,
            [
                change._replace(gradients=gradients, queries=queries, seconds=seconds)
                for (gradients, queries), change in zip(counts, changes, strict=True)
            ],
        )
        for row, before, after in zip(rows, clean, result.adversarial, strict=True):
            if not self.folder.has_image(self.samples[row].clean):
                save_image(before, self.folder.path / self.samples[row].clean)
            save_image(after, self.folder.path / self.samples[row].adversarial)

    def answers(self, task: str, victim: Victim, files: Mapping[int, str], saved: Ledger) -> dict[int, int]:
        """The victim's answer for each of the saved `files`. `saved` holds those already given."""
        job, team = self.job, self.job.team
        known = team.of_leader(saved.read() if team.leads else {})
        self.require_same_answers(
            victim, {files[row]: int(known[row][0]) for row in [*files][::-1] if row in known}
        )
        left = [row for row in files if row not in known]
        job.progress.start(task, len(files), len(files) - len(left))
        mine = team.share(in_batches(left, _PIECE.get(job.device.type, _PIECE["cpu"])))
        images = read_ahead(partial(self._read, files.__getitem__), mine, io_workers(job.device))
        for rows, batch in zip(mine, images, strict=True):
            saved.write(rows, victim(batch)[:, None].tolist())
            job.progress.advance(len(rows) * team.size)
        team.wait()
        known = team.of_leader(saved.read() if team.leads else {})
        return {row: int(known[row][0]) for row in files}

    def require_same_answers(self, victim: Victim, earlier: Mapping[str, int]) -> None:
        """A server or a function can change behind its name, so some saved answers are asked for again."""
        model = victim.model
        files = list(filter(self.folder.has, earlier))[:_ASKED_AGAIN] if model.is_opaque else []
        if files and not victim.is_random:
            model.forget()
            require(
                victim(self._read(str, files)).tolist() == [earlier[file] for file in files],
                f"{model.name} no longer gives the answers that {self.folder.path} holds, so it is another "
                "model now. Choose a new folder.",
            )

    def _read(self, name_of: Callable[..., str], keys: Sequence[object]) -> Tensor:
        return self.framing.read_all([self.folder.path / name_of(key) for key in keys])


def craft_together(
    task: str,
    attempts: Mapping[int, tuple[Attempt, Ledger]],
    attack: Callable[[Tensor, Goal, Sequence[str]], Mapping[int, AttackResult]],
    batch_size: int,
    sources: Sequence[Stored],
    at_least_once: bool,
) -> None:
    """Fill attempts on the same samples from one run of `attack`. Its results and they are keyed by step."""
    first = next(iter(attempts.values()))[0]
    job, team, samples = first.job, first.job.team, first.samples

    def is_made(rows: Sequence[int]) -> bool:
        return all(attempt.is_made(row) for attempt, _ in attempts.values() for row in rows)

    # Whole batches are redone, so that rounding is as in an unbroken run with any number of processes.
    batches = in_batches(list(samples), team.of_leader(batch_size))
    missing = [rows for rows in batches if team.leads and not is_made(rows)]
    missing = team.of_leader(missing or batches[-1:] * at_least_once)
    job.progress.start(task, len(samples), len(samples) - sum(map(len, missing)))
    mine, workers = team.share(missing), io_workers(job.device)
    images = read_ahead(lambda rows: first.framing.read_all([sources[row] for row in rows]), mine, workers)
    with write_behind(workers) as submit:
        for rows, clean in zip(mine, images, strict=True):
            batch, start = [samples[row] for row in rows], time.perf_counter()
            goal = Goal(torch.tensor([each.goal.classes for each in batch]), batch[0].goal.targeted)
            results = attack(clean, goal, [each.source for each in batch])
            seconds = (time.perf_counter() - start) / len(rows) / team.size
            whole = int(results[max(results)].gradients.sum())
            for step, (attempt, costs) in attempts.items():
                result = results[step]._replace(adversarial=to_levels(results[step].adversarial))
                # Timing an earlier step would make the device wait, so it gets its share of the gradients.
                share = int(result.gradients.sum()) / whole if whole else 1
                submit(attempt.save, rows, to_levels(clean), result, seconds * share, costs)
            job.progress.advance(len(rows) * team.size)
    team.wait()


def measured(clean: np.ndarray, adversarial: np.ndarray) -> Spent:
    """The change between two images in 8-bit levels."""
    change = np.abs(adversarial.astype(np.int32) - clean)
    linf, l2 = int(change.max()) / 255, float(np.sqrt(np.square(change).sum(dtype=np.int64))) / 255
    return Spent(linf=linf, l2=l2, picture=int.from_bytes(hashlib.sha256(clean.tobytes()).digest()[:6]))
