"""Search a backward path for one surrogate."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.core.budget import LInf
from spillover.core.errors import require, unknown
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.data.pipeline import in_batches
from spillover.engine.memory import keep_freed_memory
from spillover.engine.network import Network
from spillover.models.classifier import Classifier
from spillover.parts.path import BackwardPath, ModelRecord
from spillover.parts.path_rules import RULES, SPACES, by_site, knobs
from spillover.parts.skip_paths import SKIP_KERNELS
from spillover.searching.driver import Checkpoint, Driver, Task
from spillover.searching.gradient import GradientSearch
from spillover.searching.objective import Objective, prepared_judges, search_precision
from spillover.searching.selection import differ
from spillover.searching.trials import RandomSearch, TpeSearch

ALGORITHMS: dict[str, Any] = {"gradient": GradientSearch, "tpe": TpeSearch, "random": RandomSearch}
LEAST_IMAGES, MOST_IMAGES = 4, 512
_HELD_OUT_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that decides a search's result, apart from the models and the images."""

    algorithm: str
    space: str
    skip_kernel: str
    evaluations: int | None
    seconds: float | None
    eps: float
    seed: int
    batch_size: int
    precision: str

    def __post_init__(self) -> None:
        for what, value, choices in (
            ("algorithm", self.algorithm, ALGORITHMS),
            ("skip kernel", self.skip_kernel, SKIP_KERNELS),
            ("precision for a search", self.precision, ("auto", "fp32", "bf16")),
            *(("space or rule", name, (*SPACES, *RULES)) for name in self.space.split("+")),
        ):
            if value not in choices:
                raise unknown(what, value, choices)
        for name in ("evaluations", "seconds", "batch_size"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} must be above zero; got {value}.")
        require(self.seed >= 0, f"A search's seed cannot be negative; got {self.seed}.")
        LInf(self.eps)

    @property
    def rules(self) -> set[str]:
        return {rule for name in self.space.split("+") for rule in SPACES.get(name, (name,))}

    def describe(self, levels: Tensor, labels: Tensor) -> dict[str, Any]:
        return {**asdict(self), **described_data(levels, labels)}


def described_data(levels: Tensor, labels: Tensor) -> dict[str, Any]:
    digest = hashlib.sha256(levels.contiguous().numpy().data)
    digest.update(labels.numpy().tobytes())
    return {"images": len(levels), "data_hash": digest.hexdigest()}


@torch.enable_grad()
def search_path(
    surrogate: Classifier,
    validators: Sequence[Classifier],
    data: tuple[Tensor, Tensor, Sequence[str]],
    settings: Settings,
    *,
    device: torch.device,
    memory: float,
    checkpoint: Checkpoint,
    progress: Progress,
    team: Team,
) -> BackwardPath:
    """`data` holds 8-bit images, labels and names. `memory` is the bytes that replayed passes may hold."""
    keep_freed_memory()
    count, shape = len(data[0]), data[0].shape[1:]
    progress.start("Preparing the models")
    network = Network(surrogate, shape, device)
    space = knobs(network.sites, settings.rules, settings.skip_kernel)
    require(space, f"No rule of the space '{settings.space}' fits {surrogate.name}. See spillover sites.")
    precision = search_precision(settings.precision, network)
    kind = ALGORITHMS[settings.algorithm]
    evaluations = settings.evaluations or (math.inf if settings.seconds else kind.default_evaluations)
    judges = prepared_judges(validators, network, shape, evaluations, precision, settings.batch_size)
    objective = Objective(network, space, judges, data, LInf(settings.eps), precision, memory)

    order = np.random.default_rng(settings.seed).permutation(count).tolist()
    split = round(count * _HELD_OUT_SHARE)
    algorithm = kind(
        Task(
            objective,
            space,
            order[split:],
            settings.batch_size,
            settings.seed,
            team,
            checkpoint.fresh_journal(team),
        )
    )
    held_out = in_batches(order[:split], settings.batch_size)
    driver = Driver(algorithm, objective, held_out, evaluations, settings.seconds or math.inf, team)
    best = driver.run(len(space), checkpoint, progress)
    unchanged = driver.finalists[0].tally.success

    weights = by_site(space, best.weights)
    return BackwardPath(
        surrogate=ModelRecord(**checkpoint.settings["surrogate"]),
        fingerprint=network.sites.fingerprint(),
        validators=tuple(ModelRecord(**record) for record in checkpoint.settings["validators"]),
        skip_kernel=settings.skip_kernel,
        weights=weights,
        search=checkpoint.settings["search"],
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
                {
                    "evaluations": each.evaluations,
                    "success": each.tally.success,
                    "loss": each.tally.loss / split,
                }
                for each in driver.finalists
            ],
        },
    )
