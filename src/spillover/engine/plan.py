"""Choose how to run a surrogate. The choice follows from the machine, the model and the size of the job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph

from spillover.core.errors import require, unknown
from spillover.graph.costs import distinct_layers, layer_costs
from spillover.graph.hardware import abilities
from spillover.graph.precision import Lowering

PRECISIONS = ("auto", "fp32", "bf16", "int8")

# Below this many forward operations, a job ends before a capture has paid for itself.
_WORTH_CAPTURING = {"cpu": 5e10, "cuda": 5e15}
# Multiplications per converted value from which int8 beats bf16; and from which it beats fp32, or bf16 once
# its conversions are compiled. Thinner layers gain little, and lose much of a CNN's gradient to rounding.
_INT8_OVER_BF16, _INT8_OVER_FP32 = 300, 100
_INT8_SHARE = 0.35
# Rough seconds on two CPU cores: what fusing saves per value and pass, and what compiling costs. The cost is
# between a first and a cached compilation's, since the cache must not change the plan, and so the pixels.
_SAVED_PER_INT8_VALUE, _SAVED_PER_RULE_VALUE = 0.3e-9, 0.3e-9
_COMPILER_START, _COMPILING_PER_LAYER = 8.0, 0.7


@dataclass(frozen=True)
class Plan:
    precision: str = "fp32"
    captured: bool = False
    compiled: bool = False


@dataclass(frozen=True)
class Workload:
    """`passes` counts forward and backward passes over all images; `flops` is for one forward pass."""

    device: torch.device
    passes: float
    flops: int

    def repays_capture(self) -> bool:
        return self.passes * self.flops >= _WORTH_CAPTURING.get(self.device.type, math.inf)


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)


def candidates(
    work: Workload, graph: Graph | None, rule_values: int, precision: str, compile: bool | None
) -> Sequence[Plan]:
    """Plans from the fastest to the safest. The first whose gradient passes the check is used."""
    can = abilities(work.device)
    formats = ["bf16", "fp32"] if precision == "bf16" or (precision != "fp32" and can.fast_bf16) else ["fp32"]
    if graph is None:
        return [Plan(name) for name in formats]
    if (precision == "int8" and can.exact_int8) or (precision == "auto" and can.fast_int8):
        formats.insert(0, "int8")
    plans = []
    for name in formats:
        compiles = _repays_compiling(work, graph, rule_values, name) if compile is None else compile
        plans += [Plan(name, True, compiled) for compiled in ((True, False) if compiles else (False,))]
    return [
        plan
        for plan in plans
        if plan.precision != "int8"
        or precision == "int8"
        or _suits_int8(graph, _thresholds(can.fast_bf16, plan.compiled)[0])
    ]


def _thresholds(in_bf16: bool, compiled: bool) -> tuple[float, ...]:
    return (_INT8_OVER_BF16, _INT8_OVER_FP32) if in_bf16 and not compiled else (_INT8_OVER_FP32,)


def _suits_int8(graph: Graph, int8_from: float) -> bool:
    costs = list(layer_costs(graph))
    gaining = sum(cost.multiplications for cost in costs if cost.gains_from_int8(int8_from))
    return gaining > _INT8_SHARE * sum(cost.multiplications for cost in costs)


def _int8_from(graph: Graph, in_bf16: bool, compiled: bool) -> float:
    """Only a user who asks for int8 gets past the first threshold."""
    return next((each for each in _thresholds(in_bf16, compiled) if _suits_int8(graph, each)), 0)


def _repays_compiling(work: Workload, graph: Graph, rule_values: int, precision: str) -> bool:
    if work.device.type != "cpu":
        return work.repays_capture()
    saved = rule_values * _SAVED_PER_RULE_VALUE
    # With AVX2 alone, compiled conversions to int8 are no faster than torch's own.
    if precision == "int8" and abilities(work.device).wide_vectors:
        in_bf16 = abilities(work.device).fast_bf16
        int8_from = _int8_from(graph, in_bf16, compiled=True)
        converted = sum(cost.values for cost in layer_costs(graph) if cost.gains_from_int8(int8_from))
        saved += converted * _SAVED_PER_INT8_VALUE * (1 if in_bf16 else 2)
    saved *= work.passes
    return saved > _COMPILER_START and saved > _COMPILER_START + _COMPILING_PER_LAYER * distinct_layers(graph)


def lowering(plan: Plan, graph: Graph, device: torch.device, dtype: torch.dtype) -> Lowering:
    can = abilities(device)
    in_bf16 = plan.precision == "bf16" or (plan.precision == "int8" and can.fast_bf16)
    return Lowering(
        dtype=torch.bfloat16 if in_bf16 else dtype,
        packed=can.packed_bf16 if in_bf16 else can.packed and dtype == torch.float32,
        int8_from=_int8_from(graph, in_bf16, plan.compiled) if plan.precision == "int8" else math.inf,
        # On a CPU the fused bf16 kernel is several times slower than its parts.
        fused_attention=not (in_bf16 and device.type == "cpu"),
    )


def choose_batch_size(device: torch.device, flops: int, requested: int | None = None) -> int:
    """A CPU is fastest on batches that stay near its cache; a GPU needs enough work to fill it."""
    if requested is not None:
        require(requested > 0, f"The batch size must be at least 1; got {requested}.")
        return requested
    if device.type == "cuda":
        room = 2 * torch.cuda.get_device_properties(device).total_memory / 2**30 * 3.5e10
        return 2 ** int(math.log2(min(max(room / max(flops, 5e9), 1), 128)))
    return 2 if flops > 1e11 else 4 if flops > 2e10 else 8 if flops > 5e8 else 32
