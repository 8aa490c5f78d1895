"""A surrogate made ready for an attack: captured, refined, lowered, compiled and checked."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields, is_dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from spillover.core.code_digest import code_digest
from spillover.core.errors import CaptureError, SpilloverError, first_line, raise_resource_error
from spillover.core.options import CraftOptions
from spillover.core.rules import Binding, Pass, Rule
from spillover.core.sites import Site
from spillover.core.streams import Streams
from spillover.core.tensors import unit_length
from spillover.engine.member import NO_CUES, Carried, Cues
from spillover.engine.network import Network
from spillover.engine.plan import Plan, Workload, candidates, lowering
from spillover.graph.capture import quiet
from spillover.graph.compiler import compile_program, compiled_code_kept
from spillover.graph.cuda import Forward, Replayed
from spillover.graph.hardware import abilities, processor_key
from spillover.graph.precision import lower
from spillover.graph.program import Program
from spillover.graph.pruning import prune
from spillover.models.tracing import tensor_bytes
from spillover.parts.path_rules import folded
from spillover.store import cache
from spillover.store.records import PreparedEntry

# Rounding alone takes a deep ReLU network to about 0.6; a faulty kernel gives about 0.
_LEAST_COSINE = 0.35
_CHECKED_IMAGES = 2
# Forward operations from which a check takes long enough for its verdict to be kept.
_WORTH_KEEPING = 1e8


class Surrogate:
    """A network with rules, run by one plan. It is a member of the loop's ensemble."""

    def __init__(self, network: Network, rules: Sequence[tuple[Site, Rule]], plan: Plan) -> None:
        self.network, self.rules, self.plan = network, rules, plan
        self.cosine: float | None = None
        self.notes: list[str] = []
        self.bindings: Sequence[Binding] = ()
        self.forward: Forward
        if not plan.captured:
            self.dtype = torch.bfloat16 if plan.precision == "bf16" else network.dtype
            self.forward = network.uncaptured(self.dtype)
            return
        how = lowering(plan, network.graph, network.device, network.dtype)
        self.rules = folded(rules, keeps_zeros=plan.compiled)
        graph = lower(prune(network.with_rules(self.rules)), how)
        self.dtype = how.dtype
        self.forward = compile_program(graph, network.device, how.dtype) if plan.compiled else Program(graph)
        if plan.compiled and network.device.type == "cuda":
            self.forward = Replayed(self.forward)

    def __call__(self, images: Tensor, streams: Streams, carried: Carried, cues: Cues = NO_CUES) -> Tensor:
        states = [
            rule.state(
                site, last, Pass(streams, self.dtype, cues.dials.get(type(rule)), clean, pool, cues.fooled)
            )
            for (site, rule), last, clean, pool in zip_longest(self.rules, carried, cues.clean, cues.pool)
        ]
        logits, carried[:] = self.network.logits(self.forward, images, self.dtype, states)
        return logits

    def describe(self) -> PreparedEntry:
        plan: Any = asdict(self.plan)
        refinements: Any = [dict(binding.settings) for binding in self.bindings if binding.rules]
        return {
            "plan": plan,
            "gradient_cosine": self.cosine,
            "refinements": refinements,
        }


def prepare(
    network: Network,
    bindings: Sequence[Binding],
    work: Workload,
    options: CraftOptions,
    plan: Plan | None = None,
) -> Surrogate:
    """The fastest form whose gradient agrees with the plain one. A `plan` that was recorded goes first."""
    precision, compile, batch_size = options.precision, options.compile, options.batch_size or 1
    rules = [pair for binding in bindings for pair in binding.rules]
    notes = [binding.note for binding in bindings if binding.note]
    if plan and plan.precision == "int8" and not abilities(network.device).exact_int8:
        plan = None
    graph = None
    if rules or compile or precision == "int8" or (plan.captured if plan else work.repays_capture()):
        try:
            graph = network.graph
        except CaptureError as error:
            notes.append(f"{error} It ran without the faster layers.")
    rule_values = sum(math.prod(site.shape) for site, _ in rules)
    plans = list(
        candidates(work, graph, rule_values, "fp32" if network.dtype == torch.float64 else precision, compile)
    )
    surrogate = _first_faithful(
        network, rules, list(dict.fromkeys([plan, *plans])) if plan else plans, batch_size, notes
    )
    if precision not in ("auto", surrogate.plan.precision):
        notes.append(
            f"{network.classifier.name} ran in {surrogate.plan.precision}: {precision} is no use here."
        )
    surrogate.bindings, surrogate.notes = bindings, notes
    return surrogate


def _first_faithful(
    network: Network,
    rules: Sequence[tuple[Site, Rule]],
    plans: Sequence[Plan],
    batch_size: int,
    notes: list[str],
) -> Surrogate:
    expected = None
    for plan in plans[:-1]:
        key = _key_of_check(network, rules, plan, batch_size)
        cosine: Any = cache.recall(key) if key else None
        if cosine is None:
            expected = expected or _probe(_plain_form(network, rules), _CHECKED_IMAGES)
        try:
            with quiet(), compiled_code_kept() if plan.compiled else nullcontext():
                surrogate = Surrogate(network, rules, plan)
                if expected and cosine is None:
                    # Compiled code and packed weights suit the first batch that they meet.
                    count = batch_size if plan.captured else _CHECKED_IMAGES
                    cosine = _cosine(_probe(surrogate, count, expected[1])[0], expected[0])
                    if key:
                        cache.keep(key, cosine)
            surrogate.cosine = cosine
            if cosine >= _LEAST_COSINE:
                return surrogate
            reason = f"its gradient has a cosine of {surrogate.cosine:.2f} with fp32's"
        except Exception as error:
            raise_resource_error(error)
            reason = first_line(error)
        label = f"compiled {plan.precision}" if plan.compiled else plan.precision
        notes.append(
            f"{network.classifier.name} did not run in {label} ({reason}), so a slower way was used."
        )
    return Surrogate(network, rules, plans[-1])


def _plain_form(network: Network, rules: Sequence[tuple[Site, Rule]]) -> Surrogate:
    plain = Surrogate(network, rules, Plan())
    if rules:
        plain.forward = Program(network.with_rules(rules))
    return plain


def _key_of_check(
    network: Network, rules: Sequence[tuple[Site, Rule]], plan: Plan, batch_size: int
) -> object:
    """None where the check is always made: it is cheap, it compiles, or the rules hold the user's code."""
    if not plan.captured or plan.compiled or network.device.type != "cpu":
        return None
    if network.profile.flops < _WORTH_KEEPING or not all(_is_built_in(rule) for _, rule in rules):
        return None
    settings = [(site.name, _settings(rule)) for site, rule in rules]
    machine = processor_key(), abilities(network.device)
    return network.key and (network.key, network.profile, settings, plan, batch_size, machine)


def _is_built_in(rule: object) -> bool:
    return type(rule).__module__.startswith("spillover.") and code_digest([rule, vars(rule)], False) is None


def _settings(value: object) -> object:
    if isinstance(value, Tensor):
        return hashlib.sha256(tensor_bytes(value)).hexdigest()
    if is_dataclass(value):
        return type(value).__name__, [_settings(getattr(value, each.name)) for each in fields(value)]
    return value


@torch.enable_grad()
def _probe(surrogate: Surrogate, count: int, mix: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The gradient of the top logit's lead on the photographs, and the mix of logits that it was taken of."""
    rows = torch.arange(count) % _CHECKED_IMAGES
    images = surrogate.network.photos[rows].requires_grad_()
    logits = surrogate(images, Streams.for_images(images.detach(), 0, images.device), [])
    if mix is None:
        mix = torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1) - 1 / logits.shape[1]
    if not logits.requires_grad:
        raise SpilloverError(
            f"{surrogate.network.classifier.name} gives no gradient, so it cannot be a surrogate."
        )
    return torch.autograd.grad(logits, images, mix[rows], materialize_grads=True)[0][:_CHECKED_IMAGES], mix


def _cosine(first: Tensor, second: Tensor) -> float:
    first, second = (unit_length(gradient[: len(first)]) for gradient in (first, second))
    return round(float((first * second).flatten(1).sum(1).mean()), 3)
