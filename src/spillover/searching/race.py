"""Score recipes by whole attacks on the validators, and drop a loser early."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.options import CraftOptions
from spillover.engine.crafter import Crafter
from spillover.methods.compose import attack
from spillover.parts.auto import Auto
from spillover.parts.losses import lead_of
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint
from spillover.searching.inputs import SearchInputs

_MARGIN_SCALE = 6.0


def squashed(margins: Tensor) -> Tensor:
    """A margin counts for less the further it is from the boundary."""
    return (margins / _MARGIN_SCALE).tanh()


class Race:
    """Its `state` keeps every score, so that a search which starts again replays them at no cost."""

    def __init__(self, inputs: SearchInputs, checkpoint: Checkpoint) -> None:
        self.inputs, self.checkpoint, self.state = (
            inputs,
            checkpoint,
            checkpoint.state or {"margins": {}, "path": {}},
        )
        settings = checkpoint.request["search"]
        self.eps, self.seed, self.targeted = settings["eps"], settings["seed"], settings["targeted"]
        self.goal = inputs.images.goal(self.targeted, self.seed)
        self.validators = [inputs.job.predictor(each, inputs.shape) for each in inputs.validators]

    def attack(self, tuning: Tuning) -> Attack:
        return replace(
            attack("auto", eps=self.eps, targeted=self.targeted), refinements=(Auto(tuning=tuning),)
        )

    def margins(self, tuning: Tuning, rows: Sequence[int]) -> Tensor:
        """(validator, image): how far past the boundary the attack got."""
        key, (job, surrogate, _, (levels, _, names)) = (
            repr((tuning.step, tuning.view, tuning.edits, rows)),
            self.inputs,
        )
        if key not in self.state["margins"]:
            built, goal = self.attack(tuning), self.goal[rows]
            options = CraftOptions(seed=self.seed, compile=False)
            crafter = Crafter(built, [surrogate], self.inputs.shape, len(levels), job.device, options)
            made = crafter(levels[rows] / 255, goal, [names[row] for row in rows]).adversarial
            self.state["margins"][key] = [
                lead_of(each.outputs(made), goal).tolist() for each in self.validators
            ]
            self.checkpoint.save(self.state)
        return torch.tensor(self.state["margins"][key])

    def beats(self, rival: Tuning, leader: Tuning, blocks: Sequence[Sequence[int]]) -> bool:
        """It must lead after every block of images, and in the end by a standard error."""
        leads = torch.empty(0)
        for rows in blocks:
            leads = torch.cat([leads, self.scores(rival, [rows]) - self.scores(leader, [rows])])
            if leads.mean() <= 0:
                return False
        return len(leads) > 1 and bool(leads.mean() > leads.std() / len(leads) ** 0.5)

    def scores(self, tuning: Tuning, blocks: Sequence[Sequence[int]]) -> Tensor:
        return torch.cat([squashed(self.margins(tuning, rows)).mean(0) for rows in blocks])

    def success(self, tuning: Tuning, blocks: Sequence[Sequence[int]]) -> float:
        return float((torch.cat([self.margins(tuning, rows) for rows in blocks], 1) > 0).float().mean())
