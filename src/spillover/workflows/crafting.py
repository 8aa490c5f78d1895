"""Craft the images that a run folder still lacks."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.core.tensors import to_levels
from spillover.data.images import save_image
from spillover.data.pipeline import in_batches, io_workers, read_ahead, write_behind
from spillover.data.run_folder import RunFolder, Sample
from spillover.engine.craft import Crafter
from spillover.workflows.inputs import Inputs


def craft_missing(
    folder: RunFolder, crafter: Crafter, inputs: Inputs, samples: list[Sample], progress: Progress, team: Team
) -> None:
    items = inputs.dataset.items
    require(len(samples) == len(items), f"{folder.path / 'samples.csv'} no longer lists every image.")
    # Whole batches are redone, so that rounding is as in an unbroken run with any number of processes.
    batches = in_batches(range(len(samples)), team.of_leader(crafter.batching.size))
    missing = [
        rows for rows in batches if team.leads and not all(folder.has_images(samples[row]) for row in rows)
    ]
    # One is always done, to count and time it.
    missing = team.of_leader(missing or batches[-1:])
    count, mine = sum(map(len, missing)), team.share(missing)
    progress.start(f"Crafting {crafter.attack.name}", len(samples), len(samples) - count)

    def read(rows: Sequence[int]) -> Tensor:
        return inputs.framing.read_all([items[row].path for row in rows])

    def save(batch: list[Sample], clean: Tensor, adversarial: Tensor) -> None:
        for sample, before, after in zip(batch, clean, adversarial, strict=True):
            save_image(before, folder.path / sample.clean)
            save_image(after, folder.path / sample.adversarial)

    start = time.perf_counter()
    workers = io_workers(crafter.device)
    with write_behind(workers) as submit:
        for rows, clean in zip(mine, read_ahead(read, mine, workers), strict=True):
            batch = [samples[row] for row in rows]
            goals = torch.tensor(
                [sample.label if sample.target is None else sample.target for sample in batch]
            )
            adversarial = crafter(clean, goals, [sample.source for sample in batch])
            submit(save, batch, to_levels(clean), to_levels(adversarial))
            progress.advance(len(batch) * team.size)
    team.wait()
    seconds = (time.perf_counter() - start) / count
    if team.leads and not folder.has("summary.json"):
        folder.write_summary(
            {"gradients_per_image": crafter.gradients_per_image, "seconds_per_image": seconds, "victims": []}
        )
