"""What a path search and a recipe search share: their images in memory, and a file that is resumed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import Problems, require, some
from spillover.core.files import differences, exclusively, remove_leftovers, require_writable
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.core.tensors import to_levels
from spillover.data.dataset import Dataset
from spillover.data.images import Size
from spillover.models.classifier import Classifier
from spillover.models.loaders import ModelLike, Models, as_list
from spillover.parts.path import BackwardPath
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint
from spillover.searching.search import LEAST_IMAGES, MOST_IMAGES
from spillover.workflows.inputs import checked_inputs

Found = TypeVar("Found", BackwardPath, Tuning)


class SearchInputs(NamedTuple):
    """`data` holds 8-bit images, labels and names."""

    surrogate: Classifier
    validators: Sequence[Classifier]
    data: tuple[Tensor, Tensor, Sequence[str]]

    def record(self, settings: dict[str, Any]) -> dict[str, Any]:
        validators = [model.describe() for model in self.validators]
        return {"surrogate": self.surrogate.describe(), "validators": validators, "search": settings}


def search_inputs(
    surrogate: ModelLike,
    validator: Models,
    open_data: Callable[[], Dataset],
    file: Path | None,
    kind: type[Found],
    *,
    seed: int,
    size: Size | None,
    resize: str,
    skip_bad: bool,
    device: torch.device,
    progress: Progress,
    team: Team,
) -> SearchInputs:
    require(as_list(validator), "Give at least one validator.")
    problems = Problems()
    with problems:
        if file:
            require_writable(file)
        if file and file.exists():
            kind.load(file)

    def sampled() -> Dataset:
        whole = open_data()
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
        sampled, models, (), size=size, resize=resize, device=device, problems=problems, progress=progress
    )
    for each in validators:
        each.require_surrogate(torch.empty(0, *inputs.framing.shape, device=device))
    items = inputs.dataset.items
    levels = torch.stack([to_levels(inputs.framing.read(item.path)) for item in items])
    labels = torch.tensor(inputs.labels(classifier, progress, team))
    return SearchInputs(classifier, validators, (levels, labels, [item.source for item in items]))


def found_once(
    file: Path | None,
    kind: type[Found],
    record: dict[str, Any],
    find: Callable[[Checkpoint], Found],
    team: Team,
) -> Found:
    """Read what the same search has already saved in `file`; or else go on with it, and save the result."""
    require(team.of_leader(record) == record, "The processes of this job see different data or models.")
    lock = file.with_name(f".{file.name}.lock") if file and team.leads else None
    with exclusively(lock, file) if lock and file else nullcontext():
        checkpoint = Checkpoint(file and file.with_name(f"{file.name}.unfinished"), record)
        if file and team.of_leader(file.exists()):
            found = kind.load(file)
            changes = list(differences({key: asdict(found)[key] for key in record}, record))
            require(
                not changes,
                f"{file} holds a path or recipe from another search: {some(changes, 3, '; ')}. "
                "Choose a new file.",
            )
        else:
            found = find(checkpoint)
            if file and team.leads:
                found.save(file)
        team.wait()
        if file and team.leads:
            checkpoint.remove()
            remove_leftovers(file.parent, file.name)
    if lock:
        # A finished file is only ever read, so it needs no lock.
        lock.unlink(missing_ok=True)
    return found
