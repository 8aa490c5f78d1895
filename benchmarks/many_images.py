"""The command's start-up, time and memory on very many small images, with a model that costs nothing."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import SPILLOVER, measure, row
from PIL import Image


def model() -> torch.nn.Module:
    """It calls the brightest channel the class."""
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.LogSoftmax(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[5000, 50_000])
    options, name = parser.parse_args(), f"{__file__}:model"
    row("Images", "Crafting starts after, s", "Wall s", "Crafting ms/image", "Peak GB")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            data, out, stream = Path(scratch, "data"), Path(scratch, "run"), np.random.default_rng(0)
            for index in range(count):
                pixels = stream.integers(0, 200, (32, 32, 3), np.uint8)
                pixels[..., index % 3] += 20
                (data / str(index % 3)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(data / f"{index % 3}/{index}.png", compress_level=1)
            start, models = time.time(), ("--surrogate", name, "--victim", name)
            wall, memory = measure(*SPILLOVER, "run", data, *models, "--attack", "fgsm", "--out", out)
            rate = json.loads((out / "summary.json").read_text())["seconds_per_image"]
            row(count, (out / "samples.csv").stat().st_mtime - start, wall, 1000 * rate, memory)


if __name__ == "__main__":
    main()
