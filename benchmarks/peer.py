"""torchattack with frozen weights, as it ships or tuned. As a script, it does the job of `spillover run`.

Usage: peer.py SURROGATE VICTIM FORM BATCH_SIZE OUT LABEL:IMAGE...
A form is fp32 or bf16, with any of +channels-last and +compiled.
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
EAGER_FORMS = ("fp32", "fp32+channels-last", "bf16", "bf16+channels-last")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Tuned(torch.nn.Module):
    """Only the model runs under autocast, so the attack's own arithmetic stays in fp32."""

    def __init__(self, model: torch.nn.Module, form: str) -> None:
        super().__init__()
        self.in_bf16 = "bf16" in form
        self.layout = torch.channels_last if "channels-last" in form else torch.contiguous_format
        self.model = model.to(memory_format=self.layout)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.in_bf16):
            return self.model(images.contiguous(memory_format=self.layout)).float()


def normalisation(model: torch.nn.Module) -> transforms.Normalize:
    return transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def peer_attack(name: str, form: str = "fp32", method: str = "MIFGSM", steps: int = 10) -> Peer:
    return peer_on(timm.create_model(name, pretrained=True), DEVICE, steps, form, method)


def peer_on(
    model: torch.nn.Module, device: torch.device, steps: int = 10, form: str = "fp32", method: str = "MIFGSM"
) -> Peer:
    """It freezes the timm `model`, and moves it to the device."""
    tuned = Tuned(model, form).eval().requires_grad_(False).to(device)
    if "compiled" in form:
        tuned.compile(dynamic=False)
    attack = getattr(torchattack, method)(tuned, normalisation(model), device, eps=16 / 255, steps=steps)
    return lambda images, labels: attack(images.to(device), labels.to(device)).detach().cpu()


def main(surrogate: str, victim: str, form: str, batch_size: str, out: str, *items: str) -> None:
    attack, size, fooled = peer_attack(surrogate, form), int(batch_size), 0
    judge = timm.create_model(victim, pretrained=True).eval()
    read = transforms.Compose([Image.open, transforms.Resize((224, 224)), transforms.ToTensor()])
    for start in range(0, len(items), size):
        classes, files = zip(*(item.split(":", 1) for item in items[start : start + size]), strict=True)
        images, labels = torch.stack([read(file) for file in files]), torch.tensor(list(map(int, classes)))
        adversarial = attack(images, labels)
        for file, image in zip(files, adversarial, strict=True):
            transforms.ToPILImage()(image).save(Path(out, Path(file).name))
        with torch.inference_mode():
            before, after = (judge(normalisation(judge)(each)).argmax(1) for each in (images, adversarial))
        fooled += int(((before == labels) & (after != labels)).sum())
    print(f"{fooled} fooled")


if __name__ == "__main__":
    main(*sys.argv[1:])
