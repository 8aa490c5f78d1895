"""Search a backward path for one surrogate."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spillover.core.budget import LInf
from spillover.core.errors import Problems, require, unknown
from spillover.core.keywords import spelled, with_keywords
from spillover.core.options import Data, ModelLike, Models, SearchOptions
from spillover.data.pipeline import in_batches
from spillover.engine.memory import keep_freed_memory
from spillover.engine.network import Network
from spillover.jobs.job import started
from spillover.methods.compose import budget_of
from spillover.parts.path import BackwardPath
from spillover.parts.path_rules import RULES, SPACES, by_site, knobs
from spillover.parts.skip_paths import SKIP_KERNELS
from spillover.searching.driver import Checkpoint, Driver, Task
from spillover.searching.gradient import GradientSearch
from spillover.searching.inputs import SearchInputs, check_file, found_once, provenance, search_inputs
from spillover.searching.objective import Objective, prepared_judges, search_precision
from spillover.searching.sampling import REVISION, RandomSearch, TpeSearch
from spillover.searching.selection import differ
from spillover.store.searches import SearchSettings

ALGORITHMS: dict[str, Any] = {"gradient": GradientSearch, "tpe": TpeSearch, "random": RandomSearch}
_HELD_OUT_SHARE, _BATCH = 0.25, 6


@with_keywords
def search(
    surrogate: ModelLike,
    validator: Models,
    data: Data,
    *,
    out: str | Path | None = None,
    options: SearchOptions,
) -> BackwardPath:
    """Search a backward path whose one-step examples fool the validators.

    Args:
        surrogate: The model whose gradients are used.
        validator: One or more models that score each path.
        data: The images to search on.
        out: The path file. With it, the same call again resumes an interrupted search.

    Example:
        >>> path = spillover.search("cnn.py:build", "other.py:build", "images/a", evaluations=6)
        >>> path.result["evaluations"]
        6
    """
    settings, problems = _settings(options), Problems()
    require(
        out is not None or not options.distributed,
        "A distributed search needs out=, on a shared file system.",
    )
    with started(options) as job, torch.enable_grad():
        file = check_file(out, BackwardPath, problems)
        inputs = search_inputs(job, surrogate, validator, data, options, problems)
        request = inputs.request({**settings, **inputs.described_images()})
        return found_once(job, file, BackwardPath, request, partial(_find, inputs, options.memory_gb * 1e9))


def _settings(options: SearchOptions) -> SearchSettings:
    for what, value, choices in (
        ("algorithm", options.algorithm, ALGORITHMS),
        ("skip kernel", options.skip_kernel, SKIP_KERNELS),
        ("precision for a search", options.precision, ("auto", "fp32", "bf16")),
        *(("space or rule", name, (*SPACES, *RULES)) for name in options.space.split("+")),
    ):
        if value not in choices:
            raise unknown(what, value, choices)
    for name in ("evaluations", "seconds", "batch_size"):
        amount = getattr(options, name)
        require(amount is None or 0 < amount < math.inf, f"{spelled(name)} must be above zero; got {amount}.")
    require(options.seed >= 0, f"A search's seed cannot be negative; got {options.seed}.")
    require(0 <= options.memory_gb < 1e6, f"The memory cannot be {options.memory_gb} GB.")
    plain: Any = {
        name: value for name, value in vars(options).items() if name in SearchSettings.__annotations__
    }
    if options.algorithm != "gradient":
        plain["revision"] = REVISION
    return plain | {"eps": budget_of("linf", options.eps).eps, "batch_size": options.batch_size or _BATCH}


def _find(inputs: SearchInputs, memory: float, checkpoint: Checkpoint) -> BackwardPath:
    """`memory` is the bytes that replayed passes may hold."""
    keep_freed_memory()
    job, settings, count = inputs.job, checkpoint.request["search"], len(inputs.images.labels)
    job.progress.start("Preparing the models")
    network, size, seed = (
        Network(inputs.surrogate, inputs.shape, job.device),
        settings["batch_size"],
        settings["seed"],
    )
    rules = {rule for name in settings["space"].split("+") for rule in SPACES.get(name, (name,))}
    space = knobs(network.sites, rules, settings["skip_kernel"])
    require(
        space,
        f"No rule of the space '{settings['space']}' fits {inputs.surrogate.name}. See spillover sites.",
    )
    precision, kind = search_precision(settings["precision"], network), ALGORITHMS[settings["algorithm"]]
    evaluations = settings["evaluations"] or (math.inf if settings["seconds"] else kind.default_evaluations)
    judges = prepared_judges(inputs.validators, network, inputs.shape, evaluations, precision, size)
    objective = Objective(network, space, judges, inputs.images, LInf(settings["eps"]), precision, memory)

    order, split = np.random.default_rng(seed).permutation(count).tolist(), round(count * _HELD_OUT_SHARE)
    journal = checkpoint.fresh_journal(job.team)
    task = Task(objective, space, order[split:], size, seed, job.team, journal, settings["evaluations"])
    held_out = in_batches(order[:split], size)
    driver = Driver(kind(task), objective, held_out, evaluations, settings["seconds"] or math.inf, job.team)
    best = driver.run(len(space), checkpoint, job.progress)
    unchanged, weights = driver.finalists[0].tally.success, by_site(space, best.weights)
    surrogate, validators = provenance(checkpoint.request)
    return BackwardPath(
        surrogate=surrogate,
        fingerprint=network.sites.fingerprint(),
        validators=validators,
        skip_kernel=settings["skip_kernel"],
        weights=weights,
        search=settings,
        result={
            "found": bool(weights),
            "significant": differ(best.tally.success, unchanged, split),
            "held_out_images": split,
            "success": best.tally.success,
            "unchanged_success": unchanged,
            "evaluations": driver.evaluations,
            "seconds": round(driver.seconds, 1),
            "precision": precision,
            "history": [
                {"evaluations": spent, "success": tally.success, "loss": tally.loss / split}
                for _, tally, spent, _ in driver.finalists
            ],
        },
    )
