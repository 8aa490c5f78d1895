"""Craft adversarial images: prepare the surrogates once, then run the loop over batches."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spillover.core.attack import Attack
from spillover.core.errors import BrokenGradientError, WeakerAttackWarning, require, some
from spillover.core.numerics import true_fp32
from spillover.core.streams import Streams
from spillover.core.tensors import to_levels
from spillover.data.tensors import Labels, checked_images, checked_labels
from spillover.engine.fitting import fit, lost_edits
from spillover.engine.loop import attack_batch, passes_per_member
from spillover.engine.memory import Batching, keep_freed_memory
from spillover.engine.network import Network
from spillover.engine.plan import Job, Plan, check_precision, choose_batch_size
from spillover.engine.surrogate import Surrogate, prepare
from spillover.graph.hardware import choose_device
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.loaders import Models, load_models

Value = TypeVar("Value")
# Each loaded model keeps its graph and its last prepared form, so a loop of `craft` calls prepares once.
_kept: WeakKeyDictionary[Classifier, dict[str, tuple[object, Any]]] = WeakKeyDictionary()


def _remembered(classifier: Classifier, what: str, key: object, make: Callable[[], Value]) -> Value:
    kept = _kept.setdefault(classifier, {})
    if what not in kept or kept[what][0] != key:
        kept.pop(what, None)
        kept[what] = key, make()
    return kept[what][1]


def network_of(classifier: Classifier, shape: Sequence[int], device: torch.device) -> Network:
    key = tuple(shape), device, classifier.checksum()
    return _remembered(classifier, "network", key, partial(Network, classifier, shape, device))


def adapted(
    attack: Attack, classifiers: Sequence[Classifier], shape: Sequence[int], device: torch.device
) -> tuple[Attack, list[str]]:
    """The attack with every choice that waited for the surrogates made, and notes on those choices."""
    notes = []
    for part in attack.refinements:
        if hasattr(part, "adapt"):
            attack, more = part.adapt(
                attack, [network_of(each, shape, device).sighting for each in classifiers]
            )
            notes += more
    return attack, notes


class Crafter:
    """An attack ready to run on `count` images of one shape. `plans` repeats an earlier run's choices."""

    @true_fp32()
    def __init__(
        self,
        attack: Attack,
        classifiers: Sequence[Classifier],
        shape: Sequence[int],
        count: int,
        *,
        seed: int,
        device: torch.device,
        precision: str,
        compile: bool | None,
        batch_size: int | None,
        plans: Sequence[Plan] = (),
    ) -> None:
        require(isinstance(attack, Attack), "Build the attack first, as in spillover.attack('fpr').")
        check_precision(precision)
        keep_freed_memory()
        self.seed, self.device, self.dtype = seed, device, classifiers[0].dtype
        example = torch.empty(0, *shape, device=device)
        profiles = [classifier.require_surrogate(example) for classifier in classifiers]
        self.classes = profiles[0].classes
        for classifier, profile in zip(classifiers, profiles, strict=True):
            require_same_classes(classifier.name, profile.classes, self.classes)
        networks = [network_of(each, shape, device) for each in classifiers]
        self.lost_edits = lost_edits(attack, networks)
        self.attack = attack = adapted(attack, classifiers, shape, device)[0]
        flops = sum(profile.flops for profile in profiles)
        self.batching = Batching(min(choose_batch_size(device, flops, batch_size), count))
        passes = passes_per_member(attack, len(classifiers), shape[0]) * count
        self.gradients_per_image = 0
        jobs = [Job(device, passes, profile.flops) for profile in profiles]
        options: dict[str, Any] = {"precision": precision if passes else "fp32", "compile": compile}

        def prepare_all() -> list[Surrogate]:
            members = zip_longest(networks, fit(attack, networks), jobs, plans)
            return [
                prepare(network, bindings, job, batch_size=self.batching.size, plan=plan, **options)
                for network, bindings, job, plan in members
            ]

        key = (attack.refinements, attack.loss, networks, jobs, options, plans)
        self.surrogates = self.batching.attempt(
            lambda: _remembered(classifiers[0], "surrogates", (key, self.batching.size), prepare_all)
        )

    @true_fp32()
    def __call__(self, clean: Tensor, labels: Tensor, names: Sequence[str]) -> Tensor:
        """Adversarial images on the CPU. `labels` holds the targets of a targeted attack."""
        return torch.cat(
            list(
                self.batching.over(
                    len(clean), lambda rows: self._batch(clean[rows], labels[rows], names[rows])
                )
            )
        )

    def _batch(self, clean: Tensor, labels: Tensor, names: Sequence[str]) -> Tensor:
        count = len(clean)
        if any(surrogate.plan.compiled for surrogate in self.surrogates):
            # Filling a short batch costs less than compiling for its size.
            rows = torch.arange(self.batching.size) % count
            clean, labels = clean[rows], labels[rows]
        streams = Streams.for_images(clean, self.seed, self.device)
        clean = clean.to(self.device, self.dtype).contiguous(memory_format=torch.channels_last)
        pool = self.surrogates[0].network.pool
        outcome = attack_batch(self.attack, self.surrogates, clean, labels.to(self.device), streams, pool)
        self.gradients_per_image = outcome.gradients_per_image
        _refuse(outcome.broken[:count], names, "The surrogate's gradient was NaN, infinite or all zero for")
        adversarial = self.attack.budget.to_grid(outcome.adversarial, clean)[:count]
        unchanged = (to_levels(adversarial) == to_levels(clean[:count])).flatten(1).all(1)
        _refuse(unchanged, names, "The attack's steps round away to nothing for")
        return adversarial.cpu().contiguous()


def _refuse(faulty: Tensor, names: Sequence[str], cause: str) -> None:
    if named := [name for name, flag in zip(names, faulty.tolist(), strict=True) if flag]:
        raise BrokenGradientError(f"{cause} {some(named)}. Going on would make the victims look robust.")


@torch.inference_mode(False)
def craft(
    attack: Attack,
    surrogate: Models,
    images: Tensor,
    labels: Labels,
    *,
    targets: Labels | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compile: bool | None = None,
) -> Tensor:
    """Adversarial versions of `images`, in [0, 1] on the 1/255 grid, and on the images' device.

    Several surrogates make a logit ensemble. A targeted attack needs `targets`. By default the surrogate
    is compiled if this call is long enough to repay it; pass `compile=True` for a long loop of short calls.
    """
    images = checked_images(images)
    where = choose_device(device, images)
    classifiers = load_models(surrogate)
    crafter = Crafter(
        attack,
        classifiers,
        images.shape[1:],
        len(images),
        seed=seed,
        device=where,
        precision=precision,
        compile=compile,
        batch_size=batch_size,
    )
    goals = checked_labels(labels, len(images), crafter.classes)
    require(
        attack.targeted == (targets is not None), "Give targets= for a targeted attack, and only for one."
    )
    if targets is not None:
        goals = checked_labels(targets, len(images), crafter.classes, "targets")
    for sentence in crafter.lost_edits:
        warnings.warn(sentence, WeakerAttackWarning, stacklevel=3)
    adversarial = crafter(images.clone(), goals.clone(), [f"image {index}" for index in range(len(images))])
    return adversarial.to(images.device, torch.promote_types(images.dtype, torch.float32))
