"""torchattack's MIFGSM with frozen weights. As a script, it does the whole job of `spillover craft`.

Usage: peer.py MODEL BATCH_SIZE OUT LABEL:IMAGE...
"""

import sys
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import torchattack
from PIL import Image
from torchvision import transforms

Peer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def peer_attack(name: str, steps: int = 10) -> Peer:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return peer_on(timm.create_model(name, pretrained=True), device, steps)


def peer_on(model: torch.nn.Module, device: torch.device, steps: int = 10) -> Peer:
    """It freezes the timm `model`, and moves it to the device."""
    model = model.eval().requires_grad_(False).to(device)
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    attack = torchattack.MIFGSM(model, normalize, device, eps=16 / 255, steps=steps)
    return lambda images, labels: attack(images.to(device), labels.to(device)).detach().cpu()


def main(name: str, batch_size: str, out: str, *items: str) -> None:
    attack, size = peer_attack(name), int(batch_size)
    read = transforms.Compose([Image.open, transforms.Resize((224, 224)), transforms.ToTensor()])
    for start in range(0, len(items), size):
        labels, files = zip(*(item.split(":", 1) for item in items[start : start + size]), strict=True)
        adversarial = attack(
            torch.stack([read(file) for file in files]), torch.tensor(list(map(int, labels)))
        )
        for file, image in zip(files, adversarial, strict=True):
            transforms.ToPILImage()(image).save(Path(out, Path(file).name))


if __name__ == "__main__":
    main(*sys.argv[1:])
