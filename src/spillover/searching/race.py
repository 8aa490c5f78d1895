"""Score recipes by whole attacks on the validators, and drop a loser early."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.engine.crafter import Crafter
from spillover.methods.compose import attack
from spillover.parts.auto import Auto
from spillover.parts.losses import Margin
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint
from spillover.searching.inputs import SearchInputs

# A margin counts for less the further it is from the boundary, on this scale of logits.
_MARGIN_SCALE = 6.0


class Race:
    """Its `state` keeps every score, so that a search which starts again replays them at no cost."""

    def __init__(self, inputs: SearchInputs, checkpoint: Checkpoint) -> None:
        self.inputs, self.checkpoint, self.state = (
            inputs,
            checkpoint,
            checkpoint.state or {"margins": {}, "path": {}},
        )
        self.eps, self.seed = checkpoint.request["search"]["eps"], checkpoint.request["search"]["seed"]
        self.validators = [inputs.job.predictor(each, inputs.shape) for each in inputs.validators]

    def margins(self, tuning: Tuning, rows: Sequence[int]) -> Tensor:
        """(validator, image): how far the best wrong class leads after the attack."""
        key, (job, surrogate, _, (levels, labels, names)) = (
            repr((tuning.step, tuning.view, tuning.edits, rows)),
            self.inputs,
        )
        if key not in self.state["margins"]:
            built = replace(attack("auto", eps=self.eps), refinements=(Auto(tuning=tuning),))
            options = CraftOptions(seed=self.seed, compile=False)
            crafter = Crafter(built, [surrogate], self.inputs.shape, len(levels), job.device, options)
            made = crafter(levels[rows] / 255, Goal(labels[rows]), [names[row] for row in rows]).adversarial
            self.state["margins"][key] = [
                Margin()(each.outputs(made), labels[rows]).tolist() for each in self.validators
            ]
            self.checkpoint.save(self.state)
        return torch.tensor(self.state["margins"][key])

    def beats(
        self, rival: Tuning, leader: Tuning, blocks: Sequence[Sequence[int]], errors: float = 1
    ) -> bool:
        """It must lead after every block of images, and in the end by this many standard errors."""
        leads = torch.empty(0)
        for rows in blocks:
            old, new = ((self.margins(each, rows) / _MARGIN_SCALE).tanh().mean(0) for each in (leader, rival))
            leads = torch.cat([leads, new - old])
            if leads.mean() <= 0:
                return False
        return len(leads) > 1 and bool(leads.mean() > errors * leads.std() / len(leads) ** 0.5)

    def success(self, tuning: Tuning, blocks: Sequence[Sequence[int]]) -> float:
        return float((torch.cat([self.margins(tuning, rows) for rows in blocks], 1) > 0).float().mean())
