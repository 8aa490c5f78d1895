"""Search a whole recipe: shared settings by whole attacks, then every weight of the path by gradient."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from spillover.core.errors import Problems, require, require_in
from spillover.core.files import short_hash
from spillover.core.keywords import with_keywords
from spillover.core.options import Data, ModelLike, Models, TuneOptions
from spillover.data.pipeline import in_batches
from spillover.data.sources import shown_as
from spillover.engine.crafter import network_of
from spillover.jobs.job import started
from spillover.methods.compose import budget_of
from spillover.models.fitted import FITTED
from spillover.models.loaders import as_list
from spillover.parts.auto import GENERAL, cached_file, general_kind
from spillover.parts.path_rules import by_site, knobs
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint
from spillover.searching.gradient import Ascent
from spillover.searching.inputs import SearchInputs, check_file, found_once, provenance, search_inputs
from spillover.searching.moves import RULES, moves
from spillover.searching.race import Race
from spillover.searching.whole_attacks import WholeAttacks, unfitted

_BLOCK, _BATCH = 8, 4
# At 16/255 good recipes all fool the validators, and could not be told apart.
_EPS = "8/255"


@with_keywords
def tune(
    surrogate: ModelLike,
    validator: Models,
    data: Data,
    *,
    out: str | Path | None = None,
    options: TuneOptions,
) -> Tuning:
    """Search a whole recipe for a surrogate, and cache it for `auto`. The same call again resumes.

    Args:
        surrogate: The model whose gradients are used.
        validator: One or more models that score each recipe.
        data: The images to search on.
        out: Save it here instead, for `auto(recipe=FILE)`.

    Example:
        >>> recipe = spillover.tune("model.py:build", "other.py:build", "images", images=2, evaluations=0)
        >>> recipe.result["images"]
        2
    """
    require_in("The number of images to race on", options.images, "[2, 256]")
    require_in("The number of evaluations", options.evaluations, "[0, 1000000]")
    require_in("A search's seed", options.seed, "[0, inf)")
    require_in("The resolution", options.resolution, "[0.25, 1]")
    options, problems = replace(options, eps=_EPS) if options.eps is None else options, Problems()
    eps = budget_of("linf", options.eps).eps
    with started(options) as job, torch.enable_grad():
        file = check_file(out, Tuning, problems)
        inputs = search_inputs(job, surrogate, validator, data, options, problems)
        request = inputs.request(
            {"images": options.images, "evaluations": options.evaluations, "eps": eps, "seed": options.seed}
        )
        request["search"] |= {"targeted": options.targeted, "resolution": options.resolution}
        request["search"]["data"] = inputs.described_images()
        words = ["spillover", "tune", Path(shown_as(data)).name, "--surrogate", inputs.surrogate.name]
        for index, model in enumerate(inputs.validators):
            flag = "--validator" if index < len(as_list(validator)) else "--backbone"
            words += flag, model.name.removesuffix(FITTED)
        for name in ("images", "evaluations", "eps", "seed", "limit"):
            words += [] if getattr(options, name) is None else [f"--{name}", str(getattr(options, name))]
        words += ["--targeted"] * options.targeted
        words += ["--resolution", str(options.resolution)] * (options.resolution < 1)
        cached = cached_file(
            network_of(inputs.surrogate, inputs.shape, inputs.job.device).sighting.identity,
            options.targeted,
            eps,
        )
        own = cached.with_name(f"search-{short_hash(request)}.json")
        tuning = found_once(job, file or own, Tuning, request, partial(_find, inputs, shlex.join(words)))
    if file is None:
        tuning.save(cached)
    return tuning


def _find(inputs: SearchInputs, command: str, checkpoint: Checkpoint) -> Tuning:
    """Recipes race on some images. The path is fitted on the others."""
    job, settings, count = inputs.job, checkpoint.request["search"], len(inputs.images.labels)
    job.progress.start("Preparing the models")
    network = network_of(inputs.surrogate, inputs.shape, job.device)
    order = np.random.default_rng(settings["seed"]).permutation(count).tolist()
    raced, race = min(settings["images"], count // 2), Race(inputs, checkpoint)
    blocks, listed = in_batches(order[:raced], _BLOCK), list(moves(network.sites))
    require(
        network.scaled(settings["resolution"]),
        f"{inputs.surrogate.name} runs only at its own size, so its resolution must be 1.",
    )
    leader = general = replace(GENERAL[general_kind(network.sighting)], resolution=settings["resolution"])
    job.progress.start("Racing settings", len(listed))
    for move in listed:
        leader = next((rival for rival in move(leader) if race.beats(rival, leader, blocks)), leader)
        job.progress.advance(detail=f"success {race.success(leader, blocks):.0%}")
    if settings["evaluations"] and knobs(network.sites, RULES, "ones"):
        rival = _with_fitted_path(leader, inputs, race, order[raced:], settings["evaluations"])
        job.progress.start("Racing the fitted path")
        # It has never seen these images, and the leader was chosen on them, so any lead will do.
        if race.scores(rival, blocks).mean() > race.scores(leader, blocks).mean():
            leader = rival
    surrogate, validators = provenance(checkpoint.request)
    success, general_success = (race.success(each, blocks) for each in (leader, general))
    return replace(
        leader,
        surrogate=surrogate,
        fingerprint=network.sites.fingerprint(),
        validators=validators,
        command=command,
        search=settings,
        result={"images": raced, "success": success, "general_success": general_success},
    )


def _with_fitted_path(
    leader: Tuning, inputs: SearchInputs, race: Race, rows: Sequence[int], evaluations: int
) -> Tuning:
    """With the leader's view and forward edits on, since parts that are tuned apart interfere."""
    objective = WholeAttacks(inputs, race.attack(leader), leader.edits, evaluations, _BATCH)
    space, progress = objective.space, inputs.job.progress
    search = Ascent(objective.slope, space, [*map(leader.edits.weight, space)], rows, _BATCH, race.seed)
    if race.state["path"]:
        search.restore(race.state["path"])
    steps = -(-evaluations // _BATCH)
    progress.start("Fitting the path", steps, search.steps)
    while search.steps < steps:
        search.step(search.steps / steps)
        race.state["path"] = search.state()
        race.checkpoint.save(race.state)
        progress.advance()
    weights = by_site(space, [round(weight, 3) for weight in search.weights.tolist()])
    rest = unfitted(leader.edits)
    return replace(leader, edits=replace(rest, weights={**rest.weights, **weights}))
