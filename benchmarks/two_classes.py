"""Prepare an audit of a two-class, one-logit model on photographs: animals against everything else.

The model is DenseNet-121 with one output, fitted on TRAIN. TEST becomes two class folders. Both hold images
with ImageNet labels.
"""

import argparse
import shutil
from pathlib import Path

import torch
from common import load_images
from torch import nn

import spillover
from spillover.data.sources import open_dataset
from spillover.models.fitted import headless, with_head

# ImageNet lists its animals first.
FIRST_OBJECT = 398


class OneLogit(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.body(self.model.preprocess(images)).diff()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "out"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()

    for item in open_dataset(options.test).items:
        folder = options.out / "images" / ("animal" if item.label < FIRST_OBJECT else "object")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(item.path, folder)
    images, labels = load_images(options.train, None)
    trunk = headless(spillover.load_model("densenet121.ra_in1k"), torch.device("cpu"))
    features = torch.cat([trunk.body(trunk.preprocess(batch)) for batch in images.split(8)])
    model = OneLogit(with_head(trunk, features, (labels >= FIRST_OBJECT).long(), 2))
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, options.out / "animals.pt2")


if __name__ == "__main__":
    main()
