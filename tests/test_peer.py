"""torchattack as an oracle, one image at a time. Where it is wrong, other files test the equation.

Its NI, SI and TI drop their momentum, and its SI counts earlier copies' gradients again with each new one.
"""

import copy

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import torchattack
from timm.models.vision_transformer import VisionTransformer
from torchattack.difgsm import input_diversity
from torchvision.models import DenseNet
from torchvision.models.resnet import Bottleneck, ResNet

import spillover
from spillover import parts

LABEL, EPS = torch.tensor([1]), 16 / 255
VIT_B = {"hook_cfg": "vit_base_patch16_224"}
AT_LAYER_2 = {"feature_layer_cfg": "layer2"}
SMALL_BFA = {"num_ens": 3, "num_classes": 10, "eta": 28 * 64 / 224}


@tiny.seeded
def resnet():
    return ResNet(Bottleneck, [2, 1, 2, 2], num_classes=10, width_per_group=4)


@tiny.seeded
def densenet():
    return DenseNet(4, (2, 2), 8, num_classes=10)


@tiny.seeded
def vit():
    model = VisionTransformer(num_classes=10, embed_dim=24, num_heads=12)
    for block in model.blocks:
        block.attn.fused_attn = False
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("spec", "build", "peer", "options"),
    [
        ("fgsm", resnet, "FGSM", {}),
        ("ifgsm", resnet, "PGD", {"random_start": False, "alpha": EPS / 3}),
        ("sgm+mi", resnet, "SGM", {"hook_cfg": "resnet50"}),
        ("sgm+mi", densenet, "SGM", {"hook_cfg": "densenet121", "gamma": 0.5}),
        ("bpa+fgsm", resnet, "BPA", {"hook_cfg": "resnet50", "steps": 1}),
        ("bfa(samples=3, layer=layer2)", resnet, "BFA", {**AT_LAYER_2, **SMALL_BFA}),
        ("ilpd(noise=0, layer=layer2)", resnet, "ILPD", {**AT_LAYER_2, "sigma": 0, "decay": 0}),
        ("vdc", vit, "VDC", VIT_B),
        # The peer's patch mask keeps everything.
        ("att(patches=false, response=0.2)", vit, "ATT", {**VIT_B, "lambd": 0.2}),
        ("tgr", vit, "TGR", VIT_B),
        ("pna(keep=1, length=0)", vit, "PNAPatchOut", {**VIT_B, "pna_patchout": False}),
    ],
)
def test_the_same_steps_as_torchattack(spec, build, peer, options):
    model, image = build().double(), tiny.pictures(1, size=224 if build is vit else 64).double()
    count = 1 if "fgsm" in spec.split("+") else 2 if peer in ("VDC", "ATT") else 3
    steps = {} if peer == "FGSM" else {"steps": count}
    theirs = getattr(torchattack, peer)(copy.deepcopy(model), device=image.device, eps=EPS, **steps | options)
    ours = spillover.craft(spillover.attack(spec, steps=count), model, image, LABEL)
    same = (ours - theirs(image.clone(), LABEL)).abs() < 0.51 / 255
    # The peer's soft pool counts its padding as zeros, which changes the border.
    assert (same[..., 8:, 8:] if peer == "BPA" else same).double().mean() > 0.999


def test_di_is_torchattacks_for_a_fixed_draw(monkeypatch):
    image, draws = tiny.pictures(1).double(), iter([40, 3, 5])
    monkeypatch.setattr(torch, "randint", lambda *_, size: torch.tensor([next(draws)]))
    theirs = F.interpolate(input_diversity(image, 1.5, 1), 32)
    ours = parts.DiverseInput(ratio=1.5, interpolation="nearest")
    assert torch.equal(ours.apply(image, np.array([[0, 8.5 / 16, 3.5 / 9, 5.5 / 9]])), theirs)
