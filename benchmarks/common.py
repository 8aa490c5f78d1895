"""What the benchmarks share: the images, the panel's victims, and measuring a process."""

import os
import subprocess
import sys
import time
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


def measure(*command: object) -> tuple[float, float]:
    """A command's wall seconds and peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )
