"""Attack a model as it is now, batch after batch, while its weights change in between."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.fx import Graph

from spillover.core.attack import Attack
from spillover.core.errors import BrokenGradientError, CaptureError, WeakerAttackWarning
from spillover.core.files import short_hash
from spillover.core.numerics import true_fp32
from spillover.core.options import PrepareOptions
from spillover.core.streams import Streams
from spillover.data.tensors import Labels, checked_images, goal_of
from spillover.engine.crafter import adapted_to
from spillover.engine.draws import has_own_code, seeded_draws
from spillover.engine.fitting import fit
from spillover.engine.loop import attack_batch
from spillover.engine.network import Network
from spillover.engine.plan import Plan
from spillover.engine.surrogate import Surrogate
from spillover.graph.recapture import Recapture
from spillover.models.classifier import Classifier


class _LiveNetwork(Network):
    def __init__(
        self, model: Classifier, shape: Sequence[int], device: torch.device, capture: Recapture
    ) -> None:
        super().__init__(model, shape, device)
        self._capture = capture

    def scaled(self, share: float) -> Network | None:
        """The model under attack is the one being trained, so it keeps its size."""
        return self if share == 1 else None

    @cached_property
    def _captured(self) -> Graph | str:
        model = self.classifier
        try:
            return self._capture(model.body, model.preprocess(self.photos), model.name)
        except CaptureError as error:
            return str(error)


class PreparedAttack:
    """Made by `spillover.prepare`. Each call's draws follow from the seed and from `calls`, which counts the
    calls so far: save and restore it with a checkpoint."""

    def __init__(self, attack: Attack, model: Classifier, options: PrepareOptions) -> None:
        self.attack, self.model, self.options, self.calls = attack, model, options, 0
        self._has_own_code = has_own_code(attack)
        self._captures: dict[tuple[torch.Size, torch.device], Recapture] = defaultdict(Recapture)
        self._adapted: dict[torch.Size, Attack] = {}

    @torch.inference_mode(False)
    @true_fp32()
    def __call__(self, images: Tensor, labels: Labels, *, targets: Labels | None = None) -> Tensor:
        """Adversarial images within the budget and [0, 1], unrounded, and on the images' device."""
        images = checked_images(images)
        shape, device = images.shape[1:], images.device
        classes = self.model.require_surrogate(images).classes
        goal = goal_of(self.attack, labels, targets, len(images), classes)
        # A fresh copy shares the weights, so it costs little, and nothing of it can be stale.
        network = _LiveNetwork(self.model, shape, device, self._captures[shape, device])
        attack = self._attack_on(network, shape)
        rules = [pair for binding in fit(attack, [network])[0] for pair in binding.rules]
        surrogate = Surrogate(network, rules, Plan(self.options.precision, captured=bool(rules)))
        streams = Streams.for_images(images, int(short_hash((self.options.seed, self.calls)), 16), device)
        self.calls += 1
        clean = images.to(network.dtype, memory_format=torch.channels_last, copy=True)
        with seeded_draws(streams, [surrogate], self._has_own_code) as members:
            outcome = attack_batch(attack, members, clean, goal.classes.to(device), streams, network.pool)
        self._judge(outcome.adversarial, outcome.broken)
        return outcome.adversarial.detach().to(images.dtype).contiguous()

    def _attack_on(self, network: Network, shape: torch.Size) -> Attack:
        if shape not in self._adapted:
            self._adapted[shape], _, cautions = adapted_to(self.attack, [network])
            for caution in cautions:
                warnings.warn(caution["text"], WeakerAttackWarning, stacklevel=2)
        return self._adapted[shape]

    def _judge(self, adversarial: Tensor, broken: Tensor) -> None:
        """One flat image must not end a long training run, but a whole batch of them is a fault."""
        if not (count := int(broken.sum())):
            return
        fault = f"The gradient of {self.model.name} was NaN, infinite or all zero for"
        if adversarial.isnan().any() or (count == len(broken) and self.options.strict):
            raise BrokenGradientError(
                f"{fault} {count} of {len(broken)} images, so training would go on without an attack. If it "
                "has not diverged, and its head starts at zero, pass strict=False."
            )
        warnings.warn(f"{fault} some images.", WeakerAttackWarning, stacklevel=2)
