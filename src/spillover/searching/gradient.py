"""Search by gradient: climb an objective in all the weights at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import BrokenGradientError
from spillover.core.keywords import spelled
from spillover.core.team import ALONE, Team
from spillover.parts.path_rules import SIGNED_RULES, Knob
from spillover.searching.driver import Task
from spillover.searching.neighbourhoods import FRAGILE_RULES

_FIRST_RATE, _LAST_RATE = 0.05, 0.01
_START = 0.05
# A smooth ReLU has no slope at exactly 0, so it could never leave.
_LOWEST = {"smooth_activation": 0.01, **dict.fromkeys(SIGNED_RULES, -1.0)}

# Of the weights, some images' rows, and the number of the step.
Slope = Callable[[Tensor, Sequence[int], int], Tensor]


class Ascent:
    """Adam up a slope, on one batch of the `rows` after another."""

    def __init__(
        self,
        slope: Slope,
        knobs: Sequence[Knob],
        start: Sequence[float],
        rows: Sequence[int],
        batch_size: int,
        seed: int,
        team: Team = ALONE,
    ) -> None:
        self.slope, self.rows, self.batch_size, self.seed, self.team = slope, rows, batch_size, seed, team
        self.weights = torch.tensor(start, dtype=torch.float32)
        self.lowest = torch.tensor([_LOWEST.get(knob.rule, 0.0) for knob in knobs])
        self.adam = torch.optim.Adam([self.weights], betas=(0.8, 0.99), maximize=True)
        self.steps = 0

    def step(self, done: float) -> int:
        epoch, batch = divmod(self.steps, max(len(self.rows) // self.batch_size, 1))
        order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        rows = order[batch * self.batch_size :][: self.batch_size].tolist()
        mine = self.team.share(rows)
        slope = (
            self.slope(self.weights, mine, self.steps) * (len(mine) / len(rows)) if mine else 0 * self.weights
        )
        self.weights.grad = torch.tensor(self.team.gather(slope.tolist())).sum(0)
        if torch.nn.utils.clip_grad_norm_([self.weights], 1.0).isfinite():
            self.adam.param_groups[0]["lr"] = _FIRST_RATE + done * (_LAST_RATE - _FIRST_RATE)
            self.adam.step()
            self.weights.clamp_(min=self.lowest).clamp_(max=1)
        elif self.steps == 0:
            raise BrokenGradientError(
                f"The search's first gradient was NaN or infinite. Try {spelled('algorithm', 'tpe')}."
            )
        self.steps += 1
        return len(rows)

    def state(self) -> dict[str, Any]:
        moments = {name: value.tolist() for name, value in self.adam.state[self.weights].items()}
        return {"steps": self.steps, "weights": self.weights.tolist(), "adam": moments}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.weights.copy_(torch.tensor(state["weights"]))
        self.adam.state[self.weights] = {name: torch.tensor(value) for name, value in state["adam"].items()}


class GradientSearch(Ascent):
    default_evaluations = 600

    def __init__(self, task: Task) -> None:
        objective, knobs, rows, batch_size, seed, team, *_ = task
        start = [0 if knob.rule in FRAGILE_RULES else _START for knob in knobs]
        super().__init__(
            lambda weights, rows, _: objective.slope(weights, rows),
            knobs,
            start,
            rows,
            batch_size,
            seed,
            team,
        )

    def leaders(self) -> list[list[float]]:
        return [self.weights.tolist()]
