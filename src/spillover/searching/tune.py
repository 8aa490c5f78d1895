"""Search a whole recipe: shared settings by whole attacks, then every weight of the path by gradient."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spillover.core.budget import LInf
from spillover.core.progress import Progress
from spillover.data.pipeline import in_batches
from spillover.engine.craft import network_of
from spillover.engine.network import Network
from spillover.engine.predictor import Predictor
from spillover.models.classifier import Classifier
from spillover.parts.auto import GENERAL, general_kind
from spillover.parts.path import ModelRecord
from spillover.parts.path_rules import by_site, knobs
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint, Task
from spillover.searching.gradient import GradientSearch
from spillover.searching.moves import RULES, moves
from spillover.searching.objective import Objective, prepared_judges, search_precision
from spillover.searching.race import Race

_BLOCK, _BATCH = 8, 6


@torch.enable_grad()
def search_recipe(
    surrogate: Classifier,
    validators: Sequence[Classifier],
    data: tuple[Tensor, Tensor, Sequence[str]],
    *,
    eps: float,
    images: int,
    evaluations: int,
    seed: int,
    device: torch.device,
    checkpoint: Checkpoint,
    progress: Progress,
) -> Tuning:
    """Recipes race on `images` images. The path is fitted on the others, with `evaluations` of them."""
    count, shape = len(data[0]), data[0].shape[1:]
    progress.start("Preparing the models")
    network = network_of(surrogate, shape, device)
    sites, order = network.sites, np.random.default_rng(seed).permutation(count).tolist()
    raced = min(images, count // 2)
    blocks = in_batches(order[:raced], _BLOCK)
    race = Race(
        surrogate, [Predictor(each, shape, 0, device) for each in validators], *data, eps, seed, checkpoint
    )
    leader = general = GENERAL[general_kind(network.sighting)]
    listed = list(moves(sites))
    progress.start("Racing settings", len(listed))
    for move in listed:
        leader = next((rival for rival in move(leader) if race.beats(rival, leader, blocks)), leader)
        progress.advance(detail=f"success {race.success(leader, blocks):.0%}")
    if evaluations and knobs(sites, RULES, "ones"):
        rival = _with_fitted_path(leader, network, validators, race, order[raced:], evaluations, progress)
        progress.start("Racing the fitted path")
        # It has never seen these images, and the leader was chosen on them, so any lead will do.
        if race.beats(rival, leader, blocks, errors=0):
            leader = rival
    return replace(
        leader,
        surrogate=ModelRecord(**checkpoint.settings["surrogate"]),
        fingerprint=sites.fingerprint(),
        validators=tuple(ModelRecord(**record) for record in checkpoint.settings["validators"]),
        search=checkpoint.settings["search"],
        result={
            "images": raced,
            "success": race.success(leader, blocks),
            "general_success": race.success(general, blocks),
        },
    )


def _with_fitted_path(
    leader: Tuning,
    network: Network,
    validators: Sequence[Classifier],
    race: Race,
    rows: Sequence[int],
    evaluations: int,
    progress: Progress,
) -> Tuning:
    """With the leader's view and forward edits on, since parts that are tuned apart interfere."""
    space, precision = knobs(network.sites, RULES, "ones"), search_precision("auto", network)
    judges = prepared_judges(validators, network, race.levels.shape[1:], evaluations, precision, _BATCH)
    data, beside = (race.levels, race.labels, race.names), leader.edits.forward_rules(network.sites)
    objective = Objective(network, space, judges, data, LInf(race.eps), precision, 0, beside, leader.view)
    search = GradientSearch(
        Task(objective, space, rows, _BATCH, race.seed), [*map(leader.edits.weight, space)]
    )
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
    return replace(leader, edits=replace(leader.edits, weights=weights))
