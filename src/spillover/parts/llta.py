"""LLTA: SGM with factors that are searched per image, inside a meta-learning step. As in TransferAttack."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spillover.core.attack import Batch, Gradient
from spillover.core.errors import require_in
from spillover.core.rules import Binding, Flow, Pass
from spillover.core.sites import Kind, Site, SiteMap
from spillover.core.tensors import beside, image_norm
from spillover.parts import depth
from spillover.parts.transforms import DiverseInput

# Each factor moves on its own, so one long vector serves any surrogate: it reads one per branch.
_FACTORS = 256
_FIRST_FACTOR, _DEVIATION, _DRAWS, _JITTER = 0.5, 0.05, 5, 0.1
_VIEW = DiverseInput(ratio=1 / 0.875, interpolation="nearest")


@dataclass(frozen=True)
class DialledDecay:
    """Scale a branch's gradient by the estimator's factor, to the given power."""

    power: int = 1

    def bind(self, sites: SiteMap) -> Binding:
        branches = sites.select("LLTA", Kind.BRANCH)
        chosen = depth.past_stage_starts(branches)

        def power(branch: Site) -> int:
            # TransferAttack applies the factor at both inner ReLUs of a bottleneck.
            return (
                2 if branch.operator == "add" and len(depth.inside(sites, branch, Kind.ACTIVATION)) > 1 else 1
            )

        return Binding([(site, DialledDecay(power(site))) for site in chosen])

    def state(self, site: Site, carried: Tensor | None, this: Pass) -> Tensor:
        factors = torch.full((len(this.streams),), _FIRST_FACTOR, device=this.streams.device)
        factors = factors if this.dial is None else this.dial[:, site.index % _FACTORS]
        return (factors**self.power).to(this.dtype).view(-1, *[1] * len(site.shape))

    def backward(self, flow: Flow, factors: Tensor) -> Tensor:
        return flow.input_gradient * factors


@dataclass(frozen=True, kw_only=True)
class MetaTasks:
    """`searches` rounds tune the factors. Then `rounds` times, each of the `tasks` query tasks is paired with
    one of twice as many support tasks. A support task's gradient never changes, so it is taken once."""

    searches: int = 5
    rounds: int = 5
    tasks: int = 10

    def __post_init__(self) -> None:
        require_in("LLTA's searches", self.searches, "[0, 20]")
        require_in("LLTA's rounds", self.rounds, "[1, 20]")
        require_in("LLTA's tasks", self.tasks, "[1, 40]")

    def __call__(
        self, gradient_at: Gradient, images: Tensor, state: None, batch: Batch
    ) -> tuple[Tensor, None]:
        streams, factors = batch.streams, self.search(gradient_at, images, batch)

        def task() -> tuple[Tensor, dict[type, Tensor]]:
            jitter = _JITTER * (2 * streams.fractions(_FACTORS) - 1) * (streams.fractions(1) < 0.5)
            return _VIEW(images, 0, batch), {DialledDecay: (factors + beside(images, jitter)).clamp(min=0)}

        tasks = (task() for _ in range(2 * self.tasks))
        supports = torch.stack([gradient_at(view, dials=dials) for view, dials in tasks], 1)
        queries, total = [task() for _ in range(self.tasks)], torch.zeros_like(images)
        rows = torch.arange(len(images), device=images.device)
        for _ in range(self.rounds):
            picks = beside(images, streams.fractions(2 * self.tasks).argsort(1))
            for pick, (view, dials) in zip(picks.T, queries, strict=False):
                support = supports[rows, pick]
                moved = (view + batch.budget.eps * batch.budget.steepest(support)).clamp(0, 1)
                total += support + gradient_at(moved, dials=dials)
        return total, None

    def search(self, gradient_at: Gradient, images: Tensor, batch: Batch) -> Tensor:
        """Move the factors towards the draws that shorten the gradient, weighted against their density."""

        def length(factors: Tensor) -> Tensor:
            return image_norm(gradient_at(images, dials={DialledDecay: factors.clamp(min=0)})).view(-1, 1)

        factors = images.new_full((len(images), _FACTORS), _FIRST_FACTOR)
        for _ in range(self.searches):
            drawn = [stream.normal(0, _DEVIATION, (_DRAWS, _FACTORS)) for stream in batch.streams.host]
            moves, before = beside(images, np.stack(drawn, 1)), length(factors)
            gains = before - torch.stack([length(factors + move) for move in moves])
            log_weights = torch.where(gains > 0, gains + (moves / _DEVIATION) ** 2 / 2, -torch.inf)
            factors = (factors + (log_weights.softmax(0).nan_to_num() * moves).sum(0)).clamp(min=0)
        return factors
