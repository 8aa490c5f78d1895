"""From models and images to a path file."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from spillover.core.errors import Problems, require, some
from spillover.core.files import differences, exclusively, remove_leftovers, require_writable
from spillover.core.progress import SILENT, Progress
from spillover.core.team import joined
from spillover.core.tensors import to_levels
from spillover.data.dataset import Dataset
from spillover.data.images import Size
from spillover.data.sources import Data, open_dataset
from spillover.graph.hardware import choose_device
from spillover.methods.spec import parse_number
from spillover.models.loaders import ModelLike, Models, as_list
from spillover.parts.path import BackwardPath
from spillover.searching.driver import Checkpoint
from spillover.searching.search import LEAST_IMAGES, MOST_IMAGES, Settings, search_path
from spillover.workflows.inputs import checked_inputs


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
    require(as_list(validator), "Give at least one validator.")
    require(out is not None or not distributed, "A distributed search needs out=, on a shared file system.")
    with joined(distributed) as team:
        file, where = None if out is None else Path(out), choose_device(device, local_rank=team.local_rank)
        problems = Problems()
        with problems:
            if file:
                require_writable(file)
            if file and file.exists():
                BackwardPath.load(file)

        def sampled() -> Dataset:
            whole = open_dataset(data, label_base=label_base, limit=limit, ignore_labels=ignore_labels)
            rows = sorted(np.random.default_rng(seed).permutation(len(whole.items))[:MOST_IMAGES])
            chosen = replace(whole, items=[whole.items[row] for row in rows]).verified(
                skip_bad, problems, progress, team
            )
            require(
                len(chosen.items) >= LEAST_IMAGES,
                f"A search needs at least {LEAST_IMAGES} images, and does best with 200 or more.",
            )
            return chosen

        models = [surrogate, *as_list(validator)]
        inputs, (classifier, *validators) = checked_inputs(
            sampled, models, (), size=size, resize=resize, device=where, problems=problems, progress=progress
        )
        names = [item.source for item in inputs.dataset.items]
        levels = torch.stack([to_levels(inputs.framing.read(item.path)) for item in inputs.dataset.items])
        labels = torch.tensor(inputs.labels(classifier, progress, team))
        record = {
            "surrogate": classifier.describe(),
            "validators": [model.describe() for model in validators],
            "search": settings.describe(levels, labels),
        }
        require(team.of_leader(record) == record, "The processes of this job see different data or models.")
        lock = file.with_name(f".{file.name}.lock") if file and team.leads else None
        with exclusively(lock, file) if lock and file else nullcontext():
            checkpoint = Checkpoint(file and file.with_name(f"{file.name}.unfinished"), record)
            if file and team.of_leader(file.exists()):
                path = BackwardPath.load(file)
                changes = list(differences({key: asdict(path)[key] for key in record}, record))
                require(
                    not changes,
                    f"{file} holds a path from another search: {some(changes, 3, '; ')}. Choose a new file.",
                )
            else:
                path = search_path(
                    classifier,
                    validators,
                    (levels, labels, names),
                    settings,
                    device=where,
                    memory=memory_gb * 1e9,
                    checkpoint=checkpoint,
                    progress=progress,
                    team=team,
                )
                if file and team.leads:
                    path.save(file)
            team.wait()
            if file and team.leads:
                checkpoint.remove()
                remove_leftovers(file.parent, file.name)
        if lock:
            # A finished path is only ever read, so it needs no lock.
            lock.unlink(missing_ok=True)
        return path
