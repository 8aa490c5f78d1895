"""Which number formats this machine is really fast at.

Feature flags mislead: bf16 may be emulated, or masked off by the environment. So the CPU's kernels are
timed once, and the verdict is kept on disk, which makes the choice the same on every later run.
"""

import math
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from spillover.core.errors import SpilloverError, first_line
from spillover.core.files import cache_folder, short_hash
from spillover.core.numerics import true_fp32
from spillover.core.sites import Window
from spillover.graph.kernels import Int8Kernel, Kernel
from spillover.store.machine import CPU, Abilities

_CLEAR_GAIN = 1.4
# Matrix units such as AMX make bf16 so fast that converting to int8 costs more than it saves.
_MATRIX_UNIT_GAIN = 3.5


def choose_device(
    name: str | torch.device = "auto", images: torch.Tensor | None = None, local_rank: int | None = None
) -> torch.device:
    if name == "auto" and images is not None and not images.is_cpu:
        return images.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if str(name) == "cuda" and local_rank is not None and torch.cuda.is_available():
        name = f"cuda:{local_rank % torch.cuda.device_count()}"
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise SpilloverError(
            f"The device '{name}' cannot be used ({first_line(error)}). Try 'auto' or 'cpu'."
        ) from None


def processor_key() -> str:
    masks = [os.environ.get(key) for key in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")]
    return short_hash(
        (platform.machine(), sorted(torch.cpu.get_capabilities().items()), torch.__version__, masks)
    )


@cache
def abilities(device: torch.device) -> Abilities:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return Abilities(fast_bf16=torch.cuda.is_bf16_supported(including_emulation=False))
    vectorised = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if device.type != "cpu" or not (vectorised and torch.backends.mkldnn.is_available()):
        return Abilities(fast_bf16=device.type == "mps")
    path = cache_folder() / f"cpu-{processor_key()}.json"
    with suppress(SpilloverError):
        return CPU.read(path)
    measured = _measure_cpu()
    with suppress(OSError, SpilloverError):
        CPU.write(path, measured)
    return measured


def _kernels() -> dict[str, Callable[[], object]]:
    weight, values, window = torch.ones(512, 512, 1, 1), torch.ones(1, 512, 1, 512), Window((1, 1))
    fp32, bf16, int8 = Kernel(weight, window), Kernel(weight.bfloat16(), window), Int8Kernel(weight, window)
    halves, levels = values.bfloat16(), values.to(torch.uint8)
    kernels: dict[str, Callable[[], object]] = {
        "plain": lambda: values @ weight[:, :, 0, 0],
        "fp32": lambda: fp32(values),
    }
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        kernels["bf16"] = lambda: bf16(halves)
    with suppress(RuntimeError, AttributeError):
        if torch.allclose(int8(values), fp32(values), rtol=1e-3):
            kernels["int8"] = lambda: int8.kernel(levels, None, torch.float32)
    return kernels


def _best_seconds() -> dict[str, float]:
    """Infinite for a kernel that this processor lacks."""
    seconds = dict.fromkeys(("plain", "fp32", "bf16", "int8"), math.inf)
    # Where a kernel's buffers happen to lie can cost it a third of its speed, so each gets several places.
    placements = [_kernels() for _ in range(5)]
    deadline = time.perf_counter() + 2
    for kernels in placements * 8:
        for name, kernel in kernels.items():
            start = time.perf_counter()
            kernel()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return seconds


@true_fp32()
def _measure_cpu() -> Abilities:
    # On a busy machine, threads wait for each other so long that every kernel seems equally slow.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        seconds = _best_seconds()
    finally:
        torch.set_num_threads(threads)
    if seconds["fp32"] > _CLEAR_GAIN * seconds["plain"]:
        return Abilities()  # oneDNN lacks instructions that torch's own products use.
    bf16_gain = seconds["fp32"] / seconds["bf16"]
    int8_gain = min(seconds["fp32"], seconds["bf16"]) / seconds["int8"]
    return Abilities(
        packed=True,
        packed_bf16=seconds["bf16"] < math.inf,
        exact_int8=seconds["int8"] < math.inf,
        fast_bf16=bf16_gain > _CLEAR_GAIN,
        fast_int8=int8_gain > _CLEAR_GAIN and bf16_gain < _MATRIX_UNIT_GAIN,
        wide_vectors=torch.backends.cpu.get_cpu_capability() == "AVX512",
    )
