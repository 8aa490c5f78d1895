"""Seconds per image in a long job, against the tuned peer: torchattack's MIFGSM in its fastest form.

Each side has its own process, so that peak memory and allocator settings are its own. They take turns, and
the median round counts. Compiled code is cached, so a run with --rounds 0 makes the next one short.
Without a folder of images, both the images and the weights are random, and no network is needed.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import common
import timm
import torch
from common import alternating, row, seconds, state_machine
from peer import DEVICE, EAGER_FORMS, peer_on

import spillover
from spillover.core.goal import Goal
from spillover.core.options import CraftOptions
from spillover.core.sites import Window
from spillover.engine.crafter import Crafter
from spillover.graph.kernels import Int8Kernel, Kernel, _Packed

GROUPS = "int8 layers", "float layers"


@cache
def load_images(data: Path | None, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    if data:
        return common.load_images(data, count)
    return torch.randint(256, (count, 3, 224, 224)) / 255, torch.randint(1000, (count,))


def untrained(name: str) -> spillover.Classifier:
    module = timm.create_model(name)
    config = module.pretrained_cfg
    return spillover.load_model(module, mean=config["mean"], std=config["std"], size=224)


def peer_attack(data: Path | None, name: str, form: str, steps: int):
    return peer_on(timm.create_model(name, pretrained=bool(data)), DEVICE, steps, form)


def peer_round(attack, data: Path | None, count: int, batch_size: int) -> float:
    """Whole batches only."""
    images, labels = load_images(data, batch_size * -(-count // batch_size))
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
    return seconds(lambda: [attack(*batch) for batch in batches]) / len(images)


@cache
def tuned_peer(
    data: Path | None, name: str, sizes: tuple[int, ...], compiled_sizes: tuple[int, ...], steps: int
):
    """Every eager form is tried at the first size, and the best one at each size and compiled."""
    times = {}
    torch.backends.cudnn.benchmark = True

    def tried(form: str, at: tuple[int, ...]) -> None:
        attack = peer_attack(data, name, form, steps=1)
        for size in at:
            times[form, size] = min(peer_round(attack, data, size, size) for _ in range(3))

    for form in EAGER_FORMS:
        tried(form, sizes[:1])
    eager = min(times, key=times.get)[0]
    tried(eager, sizes[1:])
    tried(f"{eager}+compiled", compiled_sizes)
    print(
        "The peer's ms per gradient:", {key: f"{1000 * each:.3g}" for key, each in times.items()}, flush=True
    )
    form, size = min(times, key=times.get)
    peer_attack(data, name, form, steps=1)(*load_images(data, size))
    return peer_attack(data, name, form, steps=steps), form, size


def peer_side(options: argparse.Namespace, is_timed: bool) -> float | str:
    sizes = tuple(options.peer_batch_sizes), tuple(options.peer_compiled_sizes)
    attack, form, size = tuned_peer(options.data, options.surrogate, *sizes, options.steps)
    return (
        peer_round(attack, options.data, options.images, size) if is_timed else f"peer, {form}, batch {size}"
    )


@cache
def crafter_for(data: Path | None, name: str, spec: str, steps: int, job: int, how: CraftOptions) -> Crafter:
    model = spillover.load_model(name) if data else untrained(name)
    return Crafter(spillover.attack(spec, steps=steps), [model], (3, 224, 224), job, DEVICE, how)


def our_side(spec: str, precision: str, options: argparse.Namespace, is_timed: bool) -> float | str:
    how = CraftOptions(precision=precision, compile=options.compile)
    crafter = crafter_for(options.data, options.surrogate, spec, options.steps, options.job, how)
    if is_timed:
        names = [""] * crafter.batch_size
        attack = lambda images, labels: crafter(images, Goal(labels), names)  # noqa: E731
        return peer_round(attack, options.data, options.images, crafter.batch_size)
    (surrogate,) = crafter.surrogates
    for note in surrogate.notes:
        print(note, flush=True)
    images, labels = load_images(options.data, crafter.batch_size)
    crafter(images, Goal(labels), [""] * len(images))
    return f"{spec}, {surrogate.plan.precision}{', compiled' * surrogate.plan.compiled}"


def profile(side) -> list[str]:
    """Torch's own profiler fragments the heap, which can double the time that it reports."""
    spent, convolve = dict.fromkeys(GROUPS, 0.0), _Packed.__call__

    def timed(kernel, *arguments):
        start = time.perf_counter()
        result = convolve(kernel, *arguments)
        spent[GROUPS[kernel.scales is None]] += time.perf_counter() - start
        return result

    with patch.object(_Packed, "__call__", timed):
        total = seconds(side)
    return [f"{part / total:.0%}" for part in (*spent.values(), total - sum(spent.values()))]


def peak_memory() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def print_floors(name: str, steps: int, peer: float) -> None:
    """Seconds per image if a forward and a backward pass were nothing but products, at this CPU's best."""
    weight, values, window = torch.ones(1024, 1024, 1, 1), torch.ones(1, 1024, 1, 1024), Window((1, 1))
    flops = 2 * steps * spillover.load_model(name).profile(torch.empty(0, 3, 224, 224)).flops
    kernels = {torch.float32: Kernel(weight, window), torch.uint8: Int8Kernel(weight, window).kernel}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        kernels[torch.bfloat16] = Kernel(weight.bfloat16(), window)
    row("Floor in", "s/image", "Highest possible ratio")
    for dtype, kernel in kernels.items():
        product = partial(kernel, values.to(dtype), None, torch.float32)
        floor = flops / (2 * 1024**3) * min(seconds(product) for _ in range(20))
        row(dtype, floor, peer / floor)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--surrogate", required=True, help="a timm name")
    parser.add_argument("--attack", nargs="+", default=["auto", "mi"])
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--job", type=int, default=2000, help="the number of images that it prepares for")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=256 if on_gpu else 8, help="per round, at least")
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[64, 128] if on_gpu else [4, 2, 8])
    parser.add_argument("--peer-compiled-sizes", type=int, nargs="*", default=[64] if on_gpu else [4])
    parser.add_argument("--profile", action="store_true", help="one more round, to see where the time goes")
    options = parser.parse_args()

    state_machine()
    print(options.surrogate)
    ours = [partial(our_side, spec, each, options) for spec in options.attack for each in options.precision]
    sides = {}
    for side in (partial(peer_side, options), *ours):
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        sides[process.submit(side, False).result()] = process, partial(side, True)
    if not options.rounds:
        return
    turns = {name: lambda each=each: each[0].submit(each[1]).result() for name, each in sides.items()}
    peer = next(iter(alternating(turns, options.rounds, "s/image").values()))
    print(
        "Peak GB:", {name: round(each.submit(peak_memory).result(), 1) for name, (each, _) in sides.items()}
    )
    if options.profile and not on_gpu:
        row("Share of the time", *GROUPS, "the rest")
        for name, (process, side) in list(sides.items())[1:]:
            row(name, *process.submit(profile, side).result())
        print_floors(options.surrogate, options.steps, peer)


if __name__ == "__main__":
    main()
