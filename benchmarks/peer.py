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
HOOK_ATTENTION, HOOK_A_LAYER = ("TGR", "VDC", "ATT", "PNAPatchOut"), ("BFA", "ILPD", "FIA")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def tuned(model: torch.nn.Module, form: str) -> torch.nn.Module:
    """Only the model runs under autocast, so the attack's own arithmetic stays in fp32.

    It is changed in place, since the peer's hooks find layers by name.
    """
    layout, plain = torch.channels_last if "channels-last" in form else torch.contiguous_format, model.forward

    def forward(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled="bf16" in form):
            return plain(images.contiguous(memory_format=layout)).float()

    model.forward = torch.compile(forward, dynamic=False) if "compiled" in form else forward
    return model.eval().to(memory_format=layout)


def normalisation(model: torch.nn.Module) -> transforms.Normalize:
    return transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def peer_attack(name: str, form: str = "fp32", method: str = "MIFGSM", steps: int | None = 10) -> Peer:
    """With `steps` of None, it takes the method's own number."""
    timm.layers.set_fused_attn(method not in HOOK_ATTENTION)
    return peer_on(timm.create_model(name, pretrained=True), DEVICE, steps, form, method)


def peer_on(
    model: torch.nn.Module,
    device: torch.device,
    steps: int | None = 10,
    form: str = "fp32",
    method: str = "MIFGSM",
) -> Peer:
    """It freezes the timm `model`, and moves it to the device."""
    settings = {"eps": 16 / 255} | ({"steps": steps} if steps else {})
    if method in HOOK_ATTENTION:
        settings["hook_cfg"] = model.pretrained_cfg["architecture"]
    elif method in HOOK_A_LAYER:
        settings["feature_layer_cfg"] = "layer2.3"
    # These two fail on frozen weights.
    model = tuned(model, form).requires_grad_(method in ("BFA", "ATT")).to(device)
    attack = getattr(torchattack, method)(model, normalisation(model), device, **settings)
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
