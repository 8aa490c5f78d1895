"""Train a small batch-norm CNN on Fashion-MNIST, and an adversarially trained twin, ready for an audit.

It writes plain.onnx, hardened.onnx, and test images in one folder per class. Fashion-MNIST is by Xiao, Rasul
and Vollgraf (Zalando, MIT licence); Debian's dataset-fashion-mnist package installs it.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

SOURCE = Path("/usr/share/datasets/fashion-mnist")
NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]
# As with torchvision's ImageFolder, the models number the classes in the folders' alphabetical order.
FOLDERS = sorted(NAMES)


def read(source: Path, split: str) -> tuple[np.ndarray, torch.Tensor]:
    images, labels = (
        np.frombuffer(
            gzip.decompress((source / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=skip
        )
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), torch.tensor([FOLDERS.index(NAMES[label]) for label in labels])


def train(images: torch.Tensor, labels: torch.Tensor, steps: int, eps: float) -> nn.Module:
    """With `eps` above zero, on one-step adversarial examples from a random start."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, len(NAMES))),
    ).to(memory_format=torch.channels_last)
    solver = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(solver, 5e-3, total_steps=steps)
    for rows in torch.randint(len(images), (steps, 64)):
        batch = images[rows]
        if eps:
            start = (batch + eps * (2 * torch.rand_like(batch) - 1)).requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), labels[rows]), start)
            batch = (
                (start.detach() + 1.25 * eps * gradient.sign()).clamp(batch - eps, batch + eps).clamp(0, 1)
            )
        solver.zero_grad()
        F.cross_entropy(model(batch), labels[rows]).backward()
        solver.step()
        schedule.step()
    return model.eval()


def prepare(out: Path, source: Path = SOURCE, steps: int = 2000, kept: int = 4300) -> None:
    for index, (pixels, label) in enumerate(
        zip(*(each[:kept] for each in read(source, "t10k")), strict=True)
    ):
        folder = out / "images" / FOLDERS[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    pixels, labels = read(source, "train")
    images = torch.tensor(pixels)[:, None] / 255
    for name, eps in (("plain", 0), ("hardened", 16 / 255)):
        torch.onnx.export(
            train(images, labels, steps, eps), (images[:8],), out / f"{name}.onnx", verbose=False
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default=SOURCE, help="The folder of the four .gz files.")
    prepare(**vars(parser.parse_args()))
