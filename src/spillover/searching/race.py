"""Score recipes by whole attacks on the validators, and drop a loser early."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from spillover.engine.craft import Crafter
from spillover.engine.predictor import Predictor
from spillover.methods.compose import attack
from spillover.models.classifier import Classifier
from spillover.parts.auto import Auto
from spillover.parts.losses import Margin
from spillover.parts.tuning import Tuning
from spillover.searching.driver import Checkpoint

# A margin counts for less the further it is from the boundary, on this scale of logits.
_MARGIN_SCALE = 6.0


@dataclass
class Race:
    """`margins` keeps every score, so that a search which starts again replays them at no cost."""

    surrogate: Classifier
    validators: Sequence[Predictor]
    levels: Tensor
    labels: Tensor
    names: Sequence[str]
    eps: float
    seed: int
    checkpoint: Checkpoint
    state: dict[str, dict] = field(init=False)

    def __post_init__(self) -> None:
        self.state = self.checkpoint.state or {"margins": {}, "path": {}}

    def margins(self, tuning: Tuning, rows: Sequence[int]) -> Tensor:
        """(validator, image): how far the best wrong class leads after the attack."""
        key = repr((tuning.step, tuning.view, tuning.edits, rows))
        if key not in self.state["margins"]:
            built = replace(attack("auto", eps=self.eps), refinements=(Auto(tuning=tuning),))
            choices: dict[str, Any] = {
                "seed": self.seed,
                "precision": "auto",
                "compile": False,
                "batch_size": None,
            }
            device, labels = self.validators[0].network.device, self.labels[rows]
            crafter = Crafter(
                built, [self.surrogate], self.levels.shape[1:], len(self.levels), device=device, **choices
            )
            adversarial = crafter(self.levels[rows] / 255, labels, [self.names[row] for row in rows])
            self.state["margins"][key] = [
                Margin()(each.outputs(adversarial), labels).tolist() for each in self.validators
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
