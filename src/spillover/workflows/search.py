"""From models and images to a path file."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import require
from spillover.core.progress import SILENT, Progress
from spillover.core.spec import parse_number
from spillover.core.team import joined
from spillover.data.images import Size
from spillover.data.sources import Data, open_dataset
from spillover.graph.hardware import choose_device
from spillover.models.loaders import ModelLike, Models
from spillover.parts.path import BackwardPath
from spillover.searching.driver import Checkpoint
from spillover.searching.search import Settings, search_path
from spillover.workflows.search_inputs import found_once, search_inputs


def search(
    surrogate: ModelLike,
    validator: Models,
    data: Data,
    *,
    out: str | Path | None = None,
    algorithm: str = "gradient",
    space: str = "full",
    skip_kernel: str = "ones",
    evaluations: int | None = None,
    seconds: float | None = None,
    memory_gb: float = 2.0,
    eps: float | str | None = None,
    seed: int = 0,
    limit: int | None = None,
    size: Size | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    ignore_labels: bool = False,
    skip_bad: bool = False,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    distributed: bool = False,
    progress: Progress = SILENT,
) -> BackwardPath:
    """Search a backward path for `surrogate` whose one-step examples fool the validators.

    With `out`, the path is saved there, and the same call again resumes an interrupted search. With
    `distributed`, every process of a torchrun job makes this call.
    """
    settings = Settings(
        algorithm=algorithm,
        space=space,
        skip_kernel=skip_kernel,
        evaluations=evaluations,
        seconds=seconds,
        eps=16 / 255 if eps is None else parse_number(str(eps), "eps"),
        seed=seed,
        batch_size=6 if batch_size is None else batch_size,
        precision=precision,
    )
    require(0 <= memory_gb < 1e6, f"The memory budget cannot be {memory_gb} GB.")
    require(out is not None or not distributed, "A distributed search needs out=, on a shared file system.")
    with joined(distributed) as team:
        file, where = None if out is None else Path(out), choose_device(device, local_rank=team.local_rank)
        opening = partial(open_dataset, data, label_base=label_base, limit=limit, ignore_labels=ignore_labels)
        shared: dict[str, Any] = {"device": where, "progress": progress, "team": team}
        inputs = search_inputs(
            surrogate,
            validator,
            opening,
            file,
            BackwardPath,
            seed=seed,
            size=size,
            resize=resize,
            skip_bad=skip_bad,
            **shared,
        )

        def find(checkpoint: Checkpoint) -> BackwardPath:
            return search_path(*inputs, settings, memory=memory_gb * 1e9, checkpoint=checkpoint, **shared)

        return found_once(file, BackwardPath, inputs.record(settings.describe(*inputs.data[:2])), find, team)
