"""Craft adversarial images: prepare the surrogates once, then run the loop over batches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from spillover.core.attack import Adaptive, Attack
from spillover.core.attacker import AttackResult
from spillover.core.errors import BrokenGradientError, some
from spillover.core.goal import Goal
from spillover.core.numerics import true_fp32
from spillover.core.options import CraftOptions
from spillover.core.streams import Streams
from spillover.core.tensors import to_levels
from spillover.engine.draws import has_own_code, seeded_draws
from spillover.engine.fitting import at_resolution, fit, lost_edits
from spillover.engine.loop import Snapshot, attack_batch, passes_per_member
from spillover.engine.memory import Batching, keep_freed_memory
from spillover.engine.network import Network, surrogates_device
from spillover.engine.plan import Plan, Workload, check_precision, choose_batch_size
from spillover.engine.surrogate import Surrogate, prepare
from spillover.models.classifier import Classifier, require_same_classes
from spillover.models.tracing import seeded
from spillover.store.records import Caution

# Each loaded model keeps its graph and its last prepared form, so a loop of `craft` calls prepares once.
_kept: WeakKeyDictionary[Classifier, dict[str, tuple[object, Any]]] = WeakKeyDictionary()


def _remembered[Value](classifier: Classifier, what: str, key: object, make: Callable[[], Value]) -> Value:
    kept = _kept.setdefault(classifier, {})
    if what not in kept or kept[what][0] != key:
        kept.pop(what, None)
        kept[what] = key, make()
    return kept[what][1]


def network_of(classifier: Classifier, shape: Sequence[int], device: torch.device) -> Network:
    key = tuple(shape), device, classifier.checksum()
    return _remembered(classifier, "network", key, partial(Network, classifier, shape, device))


def _networks_of(
    classifiers: Sequence[Classifier], shape: Sequence[int], device: torch.device
) -> list[Network]:
    return [network_of(each, shape, surrogates_device(classifiers, device)) for each in classifiers]


def release(*classifiers: Classifier) -> None:
    """Free their graphs and their prepared forms."""
    for classifier in classifiers:
        _kept.pop(classifier, None)


class Adapted(NamedTuple):
    """An attack with every choice that waited for the surrogates made, and what to tell the user of it."""

    attack: Attack
    notes: list[str]
    warnings: list[Caution]


def adapted(
    attack: Attack, classifiers: Sequence[Classifier], shape: Sequence[int], device: torch.device
) -> Adapted:
    return adapted_to(attack, _networks_of(classifiers, shape, device))


def adapted_to(attack: Attack, networks: Sequence[Network]) -> Adapted:
    notes: list[str] = []
    warnings: list[Caution] = [
        {"kind": "not-captured", "text": text} for text in lost_edits(attack, networks)
    ]
    for part in attack.refinements:
        if isinstance(part, Adaptive):
            attack, more = part.adapt(attack, [network.sighting for network in networks])
            notes += more
    return Adapted(attack, notes, warnings)


def require_fit(
    attack: Attack, classifiers: Sequence[Classifier], shape: Sequence[int], device: torch.device
) -> None:
    """Raise now what preparing the attack would: that it finds nowhere to act, or would never end."""
    networks = _networks_of(classifiers, shape, device)
    attack = adapted_to(attack, networks).attack
    with seeded(0):
        fit(attack, at_resolution(attack, networks))
        passes_per_member(attack, len(networks), shape[0])


class Crafter:
    """The transfer attacker, ready for `count` images of one shape. `plans` repeats earlier choices."""

    @true_fp32()
    def __init__(
        self,
        attack: Attack,
        classifiers: Sequence[Classifier],
        shape: Sequence[int],
        count: int,
        device: torch.device,
        options: CraftOptions,
        plans: Sequence[Plan] = (),
    ) -> None:
        check_precision(options.precision)
        keep_freed_memory()
        device = surrogates_device(classifiers, device)
        self.seed, self.device, self.dtype = options.seed, device, classifiers[0].dtype
        example = torch.empty(0, *shape, device=device)
        profiles = [classifier.require_surrogate(example) for classifier in classifiers]
        self.classes = profiles[0].classes
        for classifier, profile in zip(classifiers, profiles, strict=True):
            require_same_classes(classifier.name, profile.classes, self.classes)
        networks = _networks_of(classifiers, shape, device)
        self.attack, _, self.warnings = attack, *_ = adapted_to(attack, networks)
        self._has_own_code, networks = has_own_code(attack), at_resolution(attack, networks)
        profiles = [network.profile for network in networks]
        flops = sum(profile.flops for profile in profiles)
        self.batching = Batching(min(choose_batch_size(device, flops, options.batch_size), count))
        with seeded(0):
            passes = passes_per_member(attack, len(classifiers), shape[0]) * count
        workloads = [Workload(device, passes, profile.flops) for profile in profiles]
        precision, compile = options.precision if passes else "fp32", options.compile

        @seeded(0)
        def prepare_all() -> list[Surrogate]:
            how = CraftOptions(precision=precision, compile=compile, batch_size=self.batch_size)
            members = zip_longest(networks, fit(attack, networks), workloads, plans)
            return [prepare(network, bindings, work, how, plan) for network, bindings, work, plan in members]

        key = (attack.refinements, attack.loss, networks, workloads, precision, compile, plans)
        self.surrogates = self.batching.retry(
            lambda: _remembered(classifiers[0], "surrogates", (key, self.batch_size), prepare_all)
        )

    @property
    def batch_size(self) -> int:
        return self.batching.size

    def __call__(self, clean: Tensor, goal: Goal, names: Sequence[str]) -> AttackResult:
        return self.by_step((), clean, goal, names)[self.attack.steps]

    @true_fp32()
    def by_step(
        self, steps: Sequence[int], clean: Tensor, goal: Goal, names: Sequence[str]
    ) -> dict[int, AttackResult]:
        """The images of one run after each of these steps, and after its last."""
        batches = list(
            self.batching.over(
                len(clean), lambda rows: self._batch(clean[rows], goal.classes[rows], names[rows], steps)
            )
        )
        return {
            step: AttackResult(*map(torch.cat, zip(*(batch[step] for batch in batches), strict=True)))
            for step in batches[0]
        }

    def _batch(
        self, clean: Tensor, labels: Tensor, names: Sequence[str], steps: Sequence[int]
    ) -> dict[int, AttackResult]:
        attack, count = self.attack, len(clean)
        if any(surrogate.plan.compiled for surrogate in self.surrogates):
            # Filling a short batch costs less than compiling for its size.
            rows = torch.arange(self.batching.size) % count
            clean, labels = clean[rows], labels[rows]
        streams = Streams.for_images(clean, self.seed, self.device)
        clean = clean.to(self.device, self.dtype).contiguous(memory_format=torch.channels_last)
        labels, pool = labels.to(self.device), self.surrogates[0].network.pool
        with seeded_draws(streams, self.surrogates, self._has_own_code) as members:
            outcome = attack_batch(attack, members, clean, labels, streams, pool, keep_at=steps)
        _refuse(outcome.broken[:count], names, "The surrogate's gradient was NaN, infinite or all zero for")
        results, each = {}, torch.ones(count, dtype=torch.long)
        for kept in (*outcome.kept, Snapshot(attack.steps, outcome.adversarial, outcome.gradients_per_image)):
            adversarial = attack.budget.to_grid(kept.adversarial, clean)[:count]
            unchanged = (to_levels(adversarial) == to_levels(clean[:count])).flatten(1).all(1)
            which = "steps" if kept.step == attack.steps else f"steps up to {kept.step}"
            _refuse(unchanged, names, f"The attack's {which} round away to nothing for")
            results[kept.step] = AttackResult(
                adversarial.cpu().contiguous(), kept.gradients_per_image * each, 0 * each
            )
        return results


def _refuse(faulty: Tensor, names: Sequence[str], cause: str) -> None:
    if named := [name for name, flag in zip(names, faulty.tolist(), strict=True) if flag]:
        raise BrokenGradientError(f"{cause} {some(named)}. Going on would make the victims look robust.")
