"""What a path search and a recipe search share: their images in memory, and a file that is resumed."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from spillover.core.errors import Problems, require
from spillover.core.files import exclusively, remove_leftovers, require_writable
from spillover.core.options import Data, ModelLike, Models, SearchOptions, TuneOptions
from spillover.core.tensors import to_levels
from spillover.data.dataset import Dataset
from spillover.engine.network import surrogates_device
from spillover.jobs.inputs import checked_inputs
from spillover.jobs.job import Job
from spillover.models.classifier import Classifier
from spillover.models.fitted import NearestMean, features_of, headless, suited_to, with_head
from spillover.models.loaders import as_list, load_backbone
from spillover.searching.driver import Checkpoint
from spillover.searching.objective import SearchImages
from spillover.store.resume import require_same
from spillover.store.searches import ModelRecord, SearchedImages, SearchFile, SearchRequest, SearchSettings

_LEAST_IMAGES, _MOST_IMAGES, _BATCH = 4, 512, 16


class SearchInputs(NamedTuple):
    job: Job
    surrogate: Classifier
    validators: list[Classifier]
    images: SearchImages

    @property
    def shape(self) -> torch.Size:
        return self.images.levels.shape[1:]

    def described_images(self) -> SearchedImages:
        digest = hashlib.sha256(self.images.levels.contiguous().numpy().data)
        digest.update(self.images.labels.numpy().tobytes())
        return {"images": len(self.images.labels), "data_hash": digest.hexdigest()}

    def request(self, settings: SearchSettings) -> SearchRequest:
        first, *others = (
            each.describe(self.shape, self.job.device) for each in (self.surrogate, *self.validators)
        )
        return {"surrogate": first, "validators": others, "search": settings}


def check_file(out: str | Path | None, kind: type[SearchFile], problems: Problems) -> Path | None:
    file = None if out is None else Path(out)
    with problems:
        if file:
            require_writable(file)
        if file and file.exists():
            kind.load(file)
    return file


def search_inputs(
    job: Job,
    surrogate: ModelLike,
    validator: Models,
    data: Data,
    options: SearchOptions | TuneOptions,
    problems: Problems,
) -> SearchInputs:
    require(as_list(validator), "Give at least one validator.")
    backbones = []
    with problems:
        backbones = [*map(load_backbone, as_list(options.backbone))]

    def sampled(whole: Dataset) -> Dataset:
        rows = sorted(np.random.default_rng(options.seed).permutation(len(whole.items))[:_MOST_IMAGES])
        return replace(whole, items=[whole.items[row] for row in rows])

    inputs = checked_inputs(job, data, [surrogate, *as_list(validator)], (), options, problems, sampled)
    items, (classifier, *validators) = inputs.dataset.items, inputs.models
    require(
        len(items) >= _LEAST_IMAGES,
        f"A search needs at least {_LEAST_IMAGES} images, and does best with 200 or more.",
    )
    job = replace(job, device=surrogates_device([classifier], job.device))
    like = torch.empty(0, *inputs.framing.shape, device=job.device)
    for each in validators:
        each.require_surrogate(like)
    levels = torch.stack([to_levels(inputs.framing.read(item.path)) for item in items])
    images = SearchImages(levels, torch.tensor(inputs.labels(job)), [item.source for item in items])
    classes = classifier.require_surrogate(like).classes
    validators += [_with_fitted_head(each, images, classes, job) for each in backbones]
    return SearchInputs(job, classifier, validators, images)


def _with_fitted_head(backbone: Classifier, images: SearchImages, classes: int, job: Job) -> Classifier:
    """It is fitted on mirror images, so that it has not seen the pixels that it will judge."""
    require(
        len(images.labels.unique()) > 1, f"A head for {backbone.name} needs images of two classes or more."
    )
    job.progress.start(f"Fitting a head on {backbone.name}")
    trunk = headless(suited_to(backbone, images.levels[:0].to(job.device) / 255), job.device)
    features = torch.cat([features_of(trunk, each.flip(3) / 255) for each in images.levels.split(_BATCH)])
    return with_head(trunk, NearestMean(features, images.labels, classes))


def provenance(request: SearchRequest) -> tuple[ModelRecord, tuple[ModelRecord, ...]]:
    return ModelRecord(**request["surrogate"]), tuple(ModelRecord(**each) for each in request["validators"])


def found_once[Found: SearchFile](
    job: Job,
    file: Path | None,
    kind: type[Found],
    request: SearchRequest,
    find: Callable[[Checkpoint], Found],
) -> Found:
    """Read what the same search has already saved in `file`; or else go on with it, and save the result."""
    team = job.team
    require(team.of_leader(request) == request, "The processes of this job see different data or models.")
    lock = file.with_name(f".{file.name}.lock") if file and team.leads else None
    with exclusively(lock, file) if lock and file else nullcontext():
        checkpoint = Checkpoint(file and file.with_name(f"{file.name}.unfinished"), request)
        if file and team.of_leader(file.exists()):
            found, holds = kind.load(file), f"{file} holds a path or recipe from another search"
            require_same(asdict(found), request, holds, "Choose a new file.")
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
