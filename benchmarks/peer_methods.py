"""Each method against torchattack's version of it, taking turns, at the same number of samples and copies."""

import argparse
import copy
import time
import warnings
from pathlib import Path

import timm
import torch
import torchattack
import torchvision
from common import load_images, row

import spillover

RESNET, VIT = "resnet50.a1_in1k", "vit_base_patch16_224.augreg2_in21k_ft_in1k"
FEATURES = {"feature_layer_cfg": "layer2", "num_ens": 6}
PAIRS = [
    (RESNET, "fgsm", "FGSM", {}),
    (RESNET, "pgd", "PGD", {}),
    (RESNET, "ni", "NIFGSM", {}),
    (RESNET, "vmi(samples=2)", "VMIFGSM", {"n": 2}),
    (RESNET, "gra(samples=2)", "GRA", {"num_neighbors": 2}),
    (RESNET, "ti", "TIFGSM", {}),
    (RESNET, "di", "DIFGSM", {}),
    (RESNET, "si(copies=2)+ni", "SINIFGSM", {"m": 2}),
    (RESNET, "admix(partners=1)", "Admix", {"size": 1}),
    (RESNET, "bsr(copies=2)", "BSR", {"num_scale": 2}),
    (RESNET, "sgm", "SGM", {"hook_cfg": "resnet50"}),
    (RESNET, "bpa", "BPA", {"hook_cfg": "resnet50"}),
    (RESNET, "fda", "FDA", {}),
    (RESNET, "fia(samples=6)", "FIA", FEATURES),
    (RESNET, "naa(samples=6)", "NAA", FEATURES),
    (VIT, "pna", "PNAPatchOut", {"hook_cfg": "vit_base_patch16_224"}),
    (VIT, "tgr", "TGR", {"hook_cfg": "vit_base_patch16_224"}),
]


def load(name: str) -> tuple[torch.nn.Module, dict]:
    """In the form that the peer's hooks need: torchvision's ResNet, and attention that is not fused."""
    timm.layers.set_fused_attn(False)
    model = timm.create_model(name, pretrained=True)
    normalisation = {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    if name == RESNET:
        weights, model = model.state_dict(), torchvision.models.resnet50()
        model.load_state_dict(weights)
    return model.eval().requires_grad_(False), normalisation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", nargs="+", help="torchattack's names")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    images, labels = load_images(options.data, options.images)
    models = {name: load(name) for name in (RESNET, VIT)}
    ours = {
        name: spillover.load_model(model, **normalisation) for name, (model, normalisation) in models.items()
    }
    row("Method", "torchattack, s", "spillover, s", "Ratio")
    for name, spec, peer, settings in PAIRS:
        if options.only and peer not in options.only:
            continue
        steps = {} if spec == "fgsm" else {"steps": options.steps}
        model, normalize = copy.deepcopy(models[name][0]), torchvision.transforms.Normalize(**models[name][1])
        # The peer's NAA fails on frozen weights.
        model.requires_grad_(peer == "NAA")
        theirs = getattr(torchattack, peer)(
            model, normalize, images.device, eps=16 / 255, **steps, **settings
        )
        attack, seconds = spillover.attack(spec, **steps), []
        for _ in range(2):
            start = time.perf_counter()
            theirs(images.clone(), labels)
            middle = time.perf_counter()
            spillover.craft(attack, ours[name], images, labels, device="cpu")
            seconds = [middle - start, time.perf_counter() - middle]
        row(spec, *seconds, seconds[0] / seconds[1])


if __name__ == "__main__":
    main()
