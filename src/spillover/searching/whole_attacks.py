"""How the validators' loss after a short attack changes with each weight of a recipe's path.

A path fitted to one step smooths too much: an attack of several steps averages its noise away by itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spillover.core.attack import Attack, Batch
from spillover.core.goal import Goal
from spillover.core.rules import Pass, Rule
from spillover.core.sites import Site
from spillover.core.streams import Streams
from spillover.core.tensors import divide, normalised
from spillover.engine.crafter import adapted_to, network_of
from spillover.engine.fitting import at_resolution
from spillover.engine.loop import attack_batch
from spillover.engine.member import NO_CUES, Carried, Cues
from spillover.engine.network import Network
from spillover.parts.losses import TemperedCrossEntropy
from spillover.parts.path_rules import Knob, Weighted, folded, joined, knobs
from spillover.parts.reframing import Reframe
from spillover.parts.tuning import EVERY_SITE, Edits
from spillover.searching.inputs import SearchInputs
from spillover.searching.moves import RULES
from spillover.searching.objective import differentiable, prepared_judges, search_precision

STEPS = 4
_SHARPNESS, _NEIGHBOURHOOD = 1.5, 7
_JUDGES_LOSS = TemperedCrossEntropy(1.5)


def unfitted(edits: Edits) -> Edits:
    """What a fit leaves as it is: the forward edits, and the shared weights of other rules than its own."""
    shared = edits.weights.get(EVERY_SITE, {})
    others = {rule: weight for rule, weight in shared.items() if rule not in RULES}
    return replace(edits, weights={EVERY_SITE: others} if others else {})


class _Tape:
    """A member of the loop that keeps each gradient as a function of the path's `weights`."""

    rules: Sequence[tuple[Site, Rule]] = ()

    def __init__(self, network: Network, edits: Edits, space: Sequence[Knob], precision: str) -> None:
        self.network, self.fixed_rules = network, folded(unfitted(edits).rules(network.sites), False)
        self.path = joined(space)
        rules = [*self.fixed_rules, *((site, Weighted(edit)) for site, edit, _ in self.path)]
        self.program, self.dtype = differentiable(network, rules, precision)
        self.weights = torch.empty(0)
        self.gradients: list[Tensor] = []

    def __call__(self, images: Tensor, streams: Streams, carried: Carried, cues: Cues = NO_CUES) -> Tensor:
        this = Pass(streams, self.dtype)
        history = carried or [None] * len(self.fixed_rules)
        states = [
            rule.state(site, last, this)
            for (site, rule), last in zip(self.fixed_rules, history, strict=False)
        ]
        states += [self.weights[places] for _, _, places in self.path]
        seen = images.detach().requires_grad_()
        logits, carried[:] = self.network.logits(self.program, seen, self.dtype, states)

        def backward(pull: Tensor) -> Tensor:
            self.gradients += torch.autograd.grad(logits, seen, pull, create_graph=True)
            return self.gradients[-1].detach()

        return _Joint.apply(images, logits.detach(), backward)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, logits: Tensor, backward: Any) -> Tensor:
        context.through = backward
        return logits.clone()

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor, None, None]:
        return context.through(pull), None, None


def soft_sign(velocity: Tensor) -> Tensor:
    """As the sign, it is blind to how large the values around a pixel are."""
    sizes = velocity.abs().mean(1, keepdim=True)
    around = F.avg_pool2d(sizes, _NEIGHBOURHOOD, 1, _NEIGHBOURHOOD // 2, count_include_pad=False)
    return (_SHARPNESS * divide(velocity, around + 1e-6)).tanh()


class WholeAttacks:
    """`attack` is `auto` with the recipe whose `edits` are fitted. It is cut to `STEPS` full steps."""

    def __init__(
        self, inputs: SearchInputs, attack: Attack, edits: Edits, evaluations: int, batch_size: int
    ) -> None:
        whole = network_of(inputs.surrogate, inputs.shape, inputs.job.device)
        attack = adapted_to(attack, [whole]).attack
        (self.network,), precision = at_resolution(attack, [whole]), search_precision("auto", whole)
        self.attack, self.images = replace(attack, steps=STEPS, step_size=attack.budget.eps), inputs.images
        self.space = knobs(self.network.sites, RULES, "ones")
        self.judges = prepared_judges(
            inputs.validators, whole, inputs.shape, evaluations, precision, batch_size
        )
        self._tape = _Tape(self.network, edits, self.space, precision)

    def slope(self, weights: Tensor, rows: Sequence[int], seed: int) -> Tensor:
        """The points at which the gradients were taken count as constants."""
        attack, tape, network = self.attack, self._tape, self.network
        clean = self.images.levels[list(rows)].to(network.device, network.dtype) / 255
        clean = clean.flip(3) if np.random.default_rng(seed).random() < 0.5 else clean
        classes = self.images.goal(attack.targeted, seed).classes[list(rows)].to(network.device)
        tape.weights = weights.detach().to(network.device).requires_grad_()
        views, steps = _Views(attack), _Steps(attack)
        streams = Streams.for_images(clean, seed, network.device)
        noting = replace(attack, transforms=views.transforms, updates=(steps, *attack.updates))
        made = attack_batch(noting, [tape], clean, classes, streams, network.pool).adversarial
        gain = (soft_sign(steps.velocity()) * self.pull(made, Goal(classes, attack.targeted))).mean()
        wishes = views.again(torch.autograd.grad(gain, steps.gradients))
        gradients, tape.gradients = tape.gradients, []
        return torch.autograd.grad(gradients, tape.weights, wishes, materialize_grads=True)[0].cpu()

    def pull(self, images: Tensor, goal: Goal) -> Tensor:
        """Where the validators would have these images go. Each image and each validator counts the same."""
        images, total = images.detach().requires_grad_(), torch.zeros_like(images)
        for judge in self.judges:
            losses = _JUDGES_LOSS(judge(images, Streams((), (), images.device), []), goal.classes)
            total += normalised(torch.autograd.grad(losses.sum(), images)[0])
        return -total if goal.targeted else total


class _Views:
    """Stands in for the attack's view, and notes its draws."""

    copies = 1

    def __init__(self, attack: Attack) -> None:
        self.view = next((each for each in attack.transforms if isinstance(each, Reframe)), None)
        self.transforms = tuple(self if each is self.view else each for each in attack.transforms)
        self.draws: list[np.ndarray] = []

    def __call__(self, images: Tensor, copy: int, batch: Batch) -> Tensor:
        assert self.view
        self.draws.append(batch.streams.fractions(5))
        return self.view.apply(images, self.draws[-1])

    def again(self, each_step: Sequence[Tensor]) -> Sequence[Tensor]:
        """Resampling has no second derivative. It is linear, so its transpose's transpose is itself."""
        return [*map(self.view.apply, each_step, self.draws)] if self.view else each_step


class _Steps:
    """The first link of the update chain. It notes what enters, so that the chain can be run again."""

    def __init__(self, attack: Attack) -> None:
        self.links = attack.updates[:-1]
        self.gradients: list[Tensor] = []

    def __call__(self, direction: Tensor, state: None, batch: Batch) -> tuple[Tensor, None]:
        self.gradients.append(direction.detach().requires_grad_())
        self.batch = batch
        return direction, None

    def velocity(self) -> Tensor:
        """What the last step took the sign of."""
        states = [None] * len(self.links)
        for direction in self.gradients:
            for index, link in enumerate(self.links):
                direction, states[index] = link(direction, states[index], self.batch)
        return direction
