"""Crafting speed against torchattack's MIFGSM, in one run.

Each side has its own process, so that peak memory is its own. They take turns, and the median round counts.
Then the command runs whole, start-up and compilation included, for each number of images in --jobs.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
from common import SPILLOVER, load_images, measure, row
from peer import peer_attack

import spillover
from spillover.core.options import DataOptions
from spillover.core.sites import Window
from spillover.data.sources import open_dataset
from spillover.graph.kernels import Int8Kernel, Kernel

peer_attack, load_model, load_images = map(cache, (peer_attack, spillover.load_model, load_images))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peer_round(data: Path, name: str, count: int, batch_size: int, steps: int = 10) -> float:
    attack, (images, labels) = peer_attack(name, steps), load_images(data, count)
    batches = list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
    return seconds(lambda: [attack(*batch) for batch in batches]) / count


def best_batch_size(data: Path, name: str, sizes: list[int]) -> int:
    return min(sizes, key=lambda size: min(peer_round(data, name, size, size, steps=1) for _ in range(3)))


def our_round(data: Path, name: str, count: int, spec: str, precision: str, compile: bool | None) -> float:
    inputs = spillover.attack(spec), load_model(name), *load_images(data, count)
    return seconds(lambda: spillover.craft(*inputs, precision=precision, compile=compile)) / count


def peak_memory() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def floor(name: str, precision: str) -> float:
    """Seconds per image if ten steps were nothing but their products, at this CPU's best rate."""
    weight, values, window = torch.ones(1024, 1024, 1, 1), torch.ones(1, 1024, 1, 1024), Window((1, 1))
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.uint8}[precision]
    kernel = Int8Kernel(weight, window).kernel if precision == "int8" else Kernel(weight.to(dtype), window)
    values = values.to(dtype)
    rate = 2 * 1024**3 / min(seconds(lambda: kernel(values, None, torch.float32)) for _ in range(50))
    return 20 * load_model(name).profile(torch.empty(0, 3, 224, 224)).flops / rate


def steady_state(options: argparse.Namespace) -> tuple[int, float]:
    """Print the ratios through `spillover.craft`. Returns the peer's batch size and seconds per image."""
    job, context = (options.data, options.surrogate), multiprocessing.get_context("spawn")
    sides = {side: ProcessPoolExecutor(1, context) for side in ("peer", *options.precision)}
    batch_size = sides["peer"].submit(best_batch_size, *job, options.peer_batch_sizes).result()
    work = {
        side: (our_round, *job, options.images, options.attack, side, options.compile)
        for side in options.precision
    }
    for side, call in work.items():
        sides[side].submit(*call).result()
    work["peer"] = (peer_round, *job, batch_size * -(-options.peer_images // batch_size), batch_size)
    rounds = [
        {side: sides[side].submit(*work[side]).result() for side in sides} for _ in range(options.rounds)
    ]
    row("spillover.craft", "s/image", "Ratio", "Ratio by round", "Peak GB")
    for side, process in sides.items():
        ratios = sorted(each["peer"] / each[side] for each in rounds)
        spread, memory = f"{ratios[0]:.2f} to {ratios[-1]:.2f}", process.submit(peak_memory).result()
        label = f"torchattack, batch {batch_size}" if side == "peer" else side
        row(
            label, statistics.median(each[side] for each in rounds), statistics.median(ratios), spread, memory
        )
        process.shutdown()
    return batch_size, statistics.median(each["peer"] for each in rounds)


def whole_command(options: argparse.Namespace, count: int, batch_size: int, peer_rate: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(options.keep or scratch, f"run-{count}")
        items = open_dataset(options.data, DataOptions(limit=count)).items
        models = "--surrogate", options.surrogate, "--attack", options.attack
        wall, memory = measure(*SPILLOVER, "craft", options.data, *models, "--limit", count, "--out", out)
        rate = json.loads((out / "summary.json").read_text())["seconds_per_image"]
        plan = json.loads((out / "run.json").read_text())["prepared"][0]["plan"]
        if count <= options.longest_peer_job:
            files = (f"{item.label}:{item.path}" for item in items)
            script = Path(__file__).with_name("peer.py")
            peer_wall, _ = measure(sys.executable, script, options.surrogate, batch_size, scratch, *files)
            peer = f"{peer_wall:.1f}"
        else:
            peer_wall = peer_rate * len(items)
            peer = f"{peer_wall:.0f} (from its rate)"
    how = plan["precision"] + ", compiled" * plan["compiled"]
    above_floor = "n/a" if torch.cuda.is_available() else rate / floor(options.surrogate, plan["precision"])
    row(
        f"{len(items)} images, {how}",
        rate,
        peer_rate / rate,
        above_floor,
        wall,
        peer,
        peer_wall / wall,
        memory,
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--surrogate", required=True, help="a timm name")
    parser.add_argument("--attack", default="mi")
    parser.add_argument("--precision", nargs="+", default=["auto", "fp32"])
    parser.add_argument("--compile", action="store_true", default=None)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=256 if on_gpu else 16, help="per round")
    parser.add_argument("--peer-images", type=int, default=256 if on_gpu else 4, help="per round, at least")
    parser.add_argument(
        "--peer-batch-sizes", type=int, nargs="+", default=[32, 64, 128] if on_gpu else [1, 2, 4, 8, 16]
    )
    parser.add_argument("--jobs", type=int, nargs="*", default=[8, 256])
    parser.add_argument(
        "--longest-peer-job", type=int, default=256, help="longer ones are worked out from its rate"
    )
    parser.add_argument("--keep", type=Path, help="a new folder for the command's runs, to score them later")
    options = parser.parse_args()

    print(f"\n{options.attack} on {options.surrogate}")
    batch_size, peer_rate = steady_state(options)
    row("Command", "s/image", "Ratio", "Times the floor", "Wall s", "Peer's wall s", "Wall ratio", "Peak GB")
    for count in options.jobs:
        whole_command(options, count, batch_size, peer_rate)


if __name__ == "__main__":
    main()
