"""`spillover.evaluate`, set-up included, against a plain PyTorch loop at its best batch size."""

import argparse
import time
from pathlib import Path

import timm
import torch
from common import VICTIMS, load_images, row
from torchvision.transforms import Normalize

import spillover


@torch.inference_mode()
def plain_loop(model: torch.nn.Module, images: torch.Tensor, batch_size: int) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    predicted = torch.cat([model(normalize(batch)).argmax(1) for batch in images.split(batch_size)])
    return time.perf_counter() - start, predicted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()

    images, _ = load_images(options.data, options.limit)
    row("Victim", "Plain loop, ms/image", "spillover, ms/image", "Ratio", "Same predictions")
    for name in options.victim:
        model, victim = timm.create_model(name, pretrained=True).eval(), spillover.load_model(name)
        size = min(
            (2, 4, 8, 16), key=lambda size: min(plain_loop(model, images[:16], size)[0] for _ in range(2))
        )
        plain, predicted = plain_loop(model, images, size)
        start = time.perf_counter()
        # It scores the images twice, as clean and as adversarial.
        score = spillover.evaluate(victim, images, images, predicted, device="cpu")
        ours = (time.perf_counter() - start) / 2
        row(
            name,
            1000 * plain / len(images),
            1000 * ours / len(images),
            plain / ours,
            f"{score.clean_correct}/{score.images}",
        )


if __name__ == "__main__":
    main()
