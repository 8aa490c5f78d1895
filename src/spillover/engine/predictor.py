"""Predictions in full precision, by the fastest route that the job repays."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from spillover.core.errors import CaptureError, require
from spillover.core.numerics import true_fp32
from spillover.engine.memory import Batching, keep_freed_memory
from spillover.engine.network import Network
from spillover.engine.plan import Plan, Workload, choose_batch_size, lowering
from spillover.graph.in_place import overwrite_spent_values
from spillover.graph.precision import lower
from spillover.graph.program import Program
from spillover.graph.pruning import prune
from spillover.models.classifier import Classifier
from spillover.models.preprocessing import Preprocessing

Defend = Callable[[Tensor], Tensor]

# Capture speeds up a prediction in fp32 far less than a gradient in low precision.
_GAIN_OF_A_PREDICTION = 0.05
# A thin network on large images gains as much as one of these many operations.
_SMALL_MODEL, _LEAST_FLOPS = 1e8, 2_500_000_000


class Predictor:
    """Predicts the classes of about `count` images of one shape."""

    @true_fp32()
    def __init__(
        self,
        classifier: Classifier,
        shape: Sequence[int],
        count: int,
        device: torch.device,
        batch_size: int | None = None,
    ) -> None:
        keep_freed_memory()
        self.network = network = Network(classifier, shape, device)
        self.classes = network.profile.classes
        self.batching = Batching(choose_batch_size(device, network.profile.flops, batch_size))
        self._forward = network.uncaptured(network.dtype)
        flops = network.profile.flops
        flops = max(flops, _LEAST_FLOPS) if flops > _SMALL_MODEL else flops
        if Workload(device, count * _GAIN_OF_A_PREDICTION, flops).repays_capture():
            with suppress(CaptureError):
                how = lowering(Plan(captured=True), network.graph, device, network.dtype)
                graph = lower(prune(network.with_rules(())), replace(how, backward=False))
                self._forward = Program(overwrite_spent_values(graph))

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Predictor":
        """It shares the prepared network, which starts after the preprocessing."""
        twin, network = copy.copy(self), self.network
        twin.network = Network(
            network.classifier.variant(preprocessing), network.photos.shape[1:], network.device
        )
        return twin

    def __call__(self, images: Tensor, defend: Defend | None = None) -> Tensor:
        return self._over(images, lambda batch: self.decide(self._batch(batch, defend)))

    def outputs(self, images: Tensor, defend: Defend | None = None) -> Tensor:
        """Logits, or one column of labels from a model that gives nothing else."""
        return self._over(images, lambda batch: self._batch(batch, defend))

    def decide(self, outputs: Tensor) -> Tensor:
        if self.classes:
            return outputs.argmax(1)
        require(
            (outputs >= 0).all(),
            f"{self.network.classifier.name} answered {outputs.min():.0f}, which is no class.",
        )
        return outputs[:, 0].long()

    def _over(self, images: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat(list(self.batching.over(len(images), lambda rows: compute(images[rows]))))

    @torch.no_grad()
    @true_fp32()
    def _batch(self, images: Tensor, defend: Defend | None = None) -> Tensor:
        network = self.network
        images = images.to(network.device, network.dtype)
        logits = network.scores(self._forward, defend(images) if defend else images)
        require(
            not logits.isnan().any(), f"{network.classifier.name} gave NaN outputs, so it cannot be scored."
        )
        return logits.cpu()
