"""What the benchmarks share: the images, the panel's victims, and measuring a process."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from pathlib import Path

import torch

from spillover.core.options import DataOptions
from spillover.data.images import Framing
from spillover.data.sources import open_dataset

VICTIMS = (
    "deit_tiny_patch16_224.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "densenet121.ra_in1k",
    "efficientnet_b0.ra_in1k",
)
SPILLOVER = (sys.executable, "-m", "spillover")


def load_images(data: Path, limit: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    items = open_dataset(data, DataOptions(limit=limit)).items
    images = Framing((224, 224)).read_all([item.path for item in items])
    return images, torch.tensor([item.label for item in items])


def load_targets(data: Path, limit: int | None) -> torch.Tensor:
    return torch.tensor([item.target for item in open_dataset(data, DataOptions(limit=limit)).items])


def linked_copies(data: Path, count: int, folder: Path) -> Path:
    """A labelled folder of any size, which goes round and round the images of `data`."""
    folder.mkdir()
    lines = ["filename,label"]
    for index, item in enumerate(islice(cycle(open_dataset(data).items), count)):
        (folder / f"{index}{item.path.suffix}").symlink_to(item.path.absolute())
        lines.append(f"{index},{item.label}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


def state_machine() -> None:
    facts = torch.cpu.get_capabilities()
    has = [name for name in ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16") if facts.get(name)]
    gpu = f"; {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    threads = torch.get_num_threads()
    print(f"{facts.get('cpu_name')} ({', '.join(has)}), {threads} threads{gpu}; torch {torch.__version__}")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternating(
    sides: Mapping[str, Callable[[], float]], rounds: int, unit: str = "Seconds"
) -> dict[str, float]:
    """The sides take turns. Print and return the medians; a ratio is the first side's time over another's."""
    times = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in sides}
    row("", unit, "Ratio", "Ratio by round")
    for name in sides:
        ratios = sorted(each[next(iter(sides))] / each[name] for each in times)
        row(name, medians[name], statistics.median(ratios), f"{ratios[0]:.2f} to {ratios[-1]:.2f}")
    return medians


def measure(*command: object) -> tuple[float, float]:
    """A command's wall seconds and peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def shares_of(fooled: torch.Tensor, correct: torch.Tensor) -> torch.Tensor:
    """Each image's share of each victim's success, among the images that the victim gets right."""
    return (fooled & correct) / correct.float().mean(1, keepdim=True)


def paired_difference(own: torch.Tensor, other: torch.Tensor) -> str:
    """In points, with a 95% interval over the images."""
    change = 100 * (own - other)
    return f"{change.mean():+.1f} ± {1.96 * change.std() / len(change) ** 0.5:.1f}"


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )
