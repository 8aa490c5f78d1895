"""Score backward paths by one-step attacks on the validators (PAS, Eq. 9)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spillover.core.budget import LInf
from spillover.core.errors import BrokenGradientError, require
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.core.rules import Rule
from spillover.core.sites import DERIVED, Site
from spillover.core.streams import Streams
from spillover.core.tensors import divide, image_mean
from spillover.engine.network import Network
from spillover.engine.plan import Plan, Workload, lowering
from spillover.engine.surrogate import Surrogate, prepare
from spillover.graph.hardware import abilities
from spillover.graph.precision import lower
from spillover.graph.program import Program
from spillover.models.classifier import Classifier
from spillover.parts.losses import CrossEntropy
from spillover.parts.path_rules import Knob, Weighted


class SearchImages(NamedTuple):
    levels: Tensor
    labels: Tensor
    names: Sequence[str]

    def goal(self, targeted: bool, seed: int) -> Goal:
        """A target is another of these images' classes, since a fitted head knows no others."""
        if not targeted:
            return Goal(self.labels)
        classes, places = self.labels.unique(return_inverse=True)
        require(len(classes) > 1, "A targeted search needs images of two classes or more.")
        offsets = np.random.default_rng(seed).integers(1, len(classes), len(places))
        return Goal(classes[(places + torch.from_numpy(offsets)) % len(classes)], True)


class Tally(NamedTuple):
    """Sums over images, each averaged over the validators."""

    images: int = 0
    fooled: float = 0.0
    loss: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.images + other.images, self.fooled + other.fooled, self.loss + other.loss)

    @property
    def success(self) -> float:
        return self.fooled / self.images


class _Forward(NamedTuple):
    """A finished forward pass. Its backward pass reads `weights` each time that it runs."""

    images: Tensor
    loss: Tensor
    weights: Tensor


def search_precision(precision: str, network: Network) -> str:
    is_fast = abilities(network.device).fast_bf16 and network.dtype == torch.float32
    return precision if precision != "auto" else "bf16" if is_fast else "fp32"


def prepared_judges(
    validators: Sequence[Classifier],
    beside: Network,
    shape: Sequence[int],
    passes: float,
    precision: str,
    batch_size: int,
) -> list[Surrogate]:
    networks = (Network(validator, shape, beside.device) for validator in validators)
    options = CraftOptions(precision=precision, compile=False, batch_size=batch_size)
    return [
        prepare(each, (), Workload(each.device, passes, each.profile.flops), options) for each in networks
    ]


def differentiable(
    network: Network, rules: Sequence[tuple[Site, Rule]], precision: str
) -> tuple[Program, torch.dtype]:
    """A form whose backward pass has a derivative, which fused attention lacks. No weight is folded."""
    how = lowering(Plan(precision, captured=True), network.graph, network.device, network.dtype)
    return Program(lower(network.with_rules(rules), replace(how, fused_attention=False))), how.dtype


class Objective:
    """The search images, as 8-bit levels, with the surrogate and validators that score paths on them."""

    def __init__(
        self,
        network: Network,
        knobs: Sequence[Knob],
        validators: Sequence[Surrogate],
        data: SearchImages,
        budget: LInf,
        precision: str,
        memory: float,
    ) -> None:
        self.network, self.validators, self.budget = network, validators, budget
        self.levels, self.labels, self.names = data
        rules = [(knob.site, Weighted(knob.edit)) for knob in knobs]
        self._program, self._dtype = differentiable(network, rules, precision)
        values = sum(math.prod(site.shape) for site in network.sites.sites if site.kind not in DERIVED)
        self._room = int(memory / (values * self._dtype.itemsize))
        self._kept: dict[tuple[int, ...], _Forward] = {}

    def tally(self, weights: Tensor, rows: Sequence[int], keep: bool = False) -> Tally:
        """Eq. 9 on one batch. With `keep`, later paths replay only the backward pass, while memory lasts."""
        forward = self._kept.get(tuple(rows)) or self._run_forward(self._images(rows), rows, weights.clone())
        if keep and len(rows) + sum(map(len, self._kept)) <= self._room:
            self._kept[tuple(rows)] = forward
        forward.weights.copy_(weights)
        (gradient,) = torch.autograd.grad(
            forward.loss, forward.images, retain_graph=tuple(rows) in self._kept
        )
        self._check(gradient, rows, weights)
        with torch.no_grad():
            losses, fooled = self._validate(forward.images, gradient.sign(), rows)
        return Tally(len(rows), float(fooled.mean(0).sum()), float(losses.mean(0).sum()))

    def keep_only(self, batches: Sequence[Sequence[int]]) -> None:
        wanted = set(map(tuple, batches))
        self._kept = {rows: forward for rows, forward in self._kept.items() if rows in wanted}

    def slope(self, weights: Tensor, rows: Sequence[int]) -> Tensor:
        """The derivative of the validators' one-step loss with respect to every weight."""
        forward = self._run_forward(self._images(rows), rows, weights.detach().clone().requires_grad_())
        (gradient,) = torch.autograd.grad(forward.loss, forward.images, create_graph=True)
        # The step is the true sign; only its derivative comes from a soft one.
        soft = (2 * divide(gradient, image_mean(gradient.abs()))).tanh()
        losses, _ = self._validate(forward.images.detach(), soft + (gradient.sign() - soft).detach(), rows)
        return torch.autograd.grad(losses.mean(), forward.weights, materialize_grads=True)[0].cpu()

    def _images(self, rows: Sequence[int]) -> Tensor:
        return self.levels[list(rows)].to(self.network.device, self.network.dtype) / 255

    def _run_forward(self, images: Tensor, rows: Sequence[int], weights: Tensor) -> _Forward:
        images, weights = images.detach().requires_grad_(), weights.to(self.network.device)
        states = [weights[index] for index in range(len(weights))]
        logits, _ = self.network.logits(self._program, images, self._dtype, states)
        return _Forward(images, CrossEntropy()(logits, self._labels(rows)).sum(), weights)

    def _labels(self, rows: Sequence[int]) -> Tensor:
        return self.labels[list(rows)].to(self.network.device)

    def _validate(self, images: Tensor, direction: Tensor, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        adversarial, labels = (images + self.budget.eps * direction).clamp(0, 1), self._labels(rows)
        no_streams = Streams((), (), images.device)
        logits = [validator(adversarial, no_streams, []) for validator in self.validators]
        losses = torch.stack([CrossEntropy()(each, labels) for each in logits])
        return losses, torch.stack([Goal(labels).is_met_by(each.argmax(1)) for each in logits]).float()

    def _check(self, gradient: Tensor, rows: Sequence[int], weights: Tensor) -> None:
        """A path may ruin the gradient and score badly for it, but the unchanged model must not."""
        largest = gradient.abs().flatten(1).amax(1)
        if not weights.any() and (faulty := (~largest.isfinite() | (largest == 0)).nonzero()).numel():
            name = self.names[rows[int(faulty[0])]]
            raise BrokenGradientError(f"The surrogate's gradient was NaN, infinite or all zero for {name}.")
