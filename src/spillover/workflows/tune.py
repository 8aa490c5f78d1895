"""From models and images to a recipe that `auto` then uses."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from spillover.core.budget import LInf
from spillover.core.errors import require_in
from spillover.core.files import short_hash
from spillover.core.progress import SILENT, Progress
from spillover.core.spec import parse_number
from spillover.core.team import ALONE
from spillover.data.images import Size
from spillover.data.sources import Data, open_dataset, shown_as
from spillover.graph.hardware import choose_device
from spillover.models.loaders import ModelLike, Models
from spillover.parts.auto import cached_file
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint
from spillover.searching.search import described_data
from spillover.searching.tune import search_recipe
from spillover.workflows.search_inputs import found_once, search_inputs

# At 16/255 good recipes all fool the validators, and could not be told apart.
_EPS = "8/255"


def tune(
    surrogate: ModelLike,
    validator: Models,
    data: Data,
    *,
    out: str | Path | None = None,
    images: int = 32,
    evaluations: int = 360,
    eps: float | str | None = None,
    seed: int = 0,
    limit: int | None = None,
    size: Size | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    ignore_labels: bool = False,
    skip_bad: bool = False,
    device: str | torch.device = "auto",
    progress: Progress = SILENT,
) -> Tuning:
    """Search a whole recipe for `surrogate`, and cache it, so that `auto` uses it for these weights.

    With `out`, it is saved there instead, for `auto(recipe=FILE)`. The same call again resumes.
    """
    require_in("The number of images to race on", images, "[2, 256]")
    require_in("The number of evaluations", evaluations, "[0, 1000000]")
    require_in("A search's seed", seed, "[0, inf)")
    given = {"images": images, "evaluations": evaluations, "eps": eps or _EPS, "seed": seed}
    settings = {**given, "eps": LInf(parse_number(str(_EPS if eps is None else eps), "eps")).eps}
    file, where = None if out is None else Path(out), choose_device(device)
    opening = partial(open_dataset, data, label_base=label_base, limit=limit, ignore_labels=ignore_labels)
    inputs = search_inputs(
        surrogate,
        validator,
        opening,
        file,
        Tuning,
        seed=seed,
        size=size,
        resize=resize,
        skip_bad=skip_bad,
        device=where,
        progress=progress,
        team=ALONE,
    )
    record = inputs.record({**settings, "data": described_data(*inputs.data[:2])})
    words = ["spillover", "tune", Path(shown_as(data)).name, "--surrogate", inputs.surrogate.name]
    words += [word for model in inputs.validators for word in ("--validator", model.name)]
    words += [
        word
        for name, value in (given | {"limit": limit}).items()
        if value is not None
        for word in (f"--{name}", str(value))
    ]

    def find(checkpoint: Checkpoint) -> Tuning:
        found = search_recipe(*inputs, **settings, device=where, checkpoint=checkpoint, progress=progress)  # type: ignore[arg-type]
        return replace(found, command=shlex.join(words))

    cached = cached_file(record["surrogate"]["weights_hash"])
    own = cached.with_name(f"search-{short_hash(record)}.json")
    tuning = found_once(file or own, Tuning, record, find, ALONE)
    if file is None:
        tuning.save(cached)
    return tuning
