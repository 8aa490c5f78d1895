"""A model as it is scored: in fp32, behind its defence."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from spillover.core.streams import Streams
from spillover.engine.predictor import Defend, Predictor
from spillover.models.classifier import Classifier
from spillover.models.tracing import seeded

_VOTES = 7


class Defends(Protocol):
    def __call__(self, images: Tensor, seed: int) -> Tensor: ...

    def differentiably(self, images: Tensor, streams: Streams) -> Tensor: ...


@dataclass(frozen=True)
class Victim:
    """One that `is_random` answers with the commonest of several draws, so that luck is not success.

    Draws from 0 up score it. An attacker asks for negative ones, so the score is always taken on fresh draws.
    """

    predict: Predictor
    defense: Defends | None = None
    seed: int = 0
    is_random: bool = False

    @property
    def model(self) -> Classifier:
        return self.predict.network.classifier

    @property
    def draws(self) -> int:
        return _VOTES if self.is_random else 1

    def __call__(self, images: Tensor) -> Tensor:
        if not self.is_random:
            return self.predict(images, self._defended(self.seed))
        return torch.stack([self.predict.decide(self.outputs(images, draw)) for draw in range(_VOTES)]).mode(
            0
        )[0]

    def outputs(self, images: Tensor, draw: int = 0) -> Tensor:
        seed = self.seed + 1_000_003 * draw
        if self.is_random:
            self.model.forget()
        with seeded(seed) if self.is_random else nullcontext():
            return self.predict.outputs(images, self._defended(seed))

    def _defended(self, seed: int) -> Defend | None:
        return partial(self.defense, seed=seed) if self.defense else None
