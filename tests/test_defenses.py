import csv
import io
import json

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import spillover
from spillover import SpilloverError, defense

IMAGES = tiny.pictures(3)


def test_jpeg_is_pillows():
    content = io.BytesIO()
    Image.fromarray((IMAGES[1] * 255).round().byte().permute(1, 2, 0).numpy()).save(content, "JPEG")
    expected = torch.tensor(np.array(Image.open(content))).permute(2, 0, 1) / 255
    assert torch.equal(defense("jpeg")(IMAGES)[1], expected)
    assert defense("jpeg(quality=10)")(IMAGES[:, :1]).shape == (3, 1, 32, 32)


def test_bit_depth_rounds_to_the_nearest_level():
    reduced = defense("bit-depth(bits=2)")(IMAGES)
    assert (3 * reduced).unique().tolist() == [0, 1, 2, 3] and (reduced - IMAGES).abs().max() <= 1 / 6


def test_a_random_defence_is_seeded_per_image():
    defend, images = defense("resize-pad"), tiny.pictures(3, size=100)
    assert torch.equal(defend(images)[2:], defend(images[2:])) and not torch.equal(
        defend(images), defend(images, 1)
    )
    white = defend(torch.ones(1, 3, 299, 299))
    assert white.min() > 0.499 and 0.5 + 0.5 * (310 / 331) ** 2 - 0.01 < white.mean() < 1


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


@tiny.seeded
def dense_purifier():
    def dense():
        return nn.ModuleDict({f"conv{n + 1}": conv(64 + 32 * n, 64 if n == 4 else 32) for n in range(5)})

    trunk = nn.ModuleList(nn.ModuleDict({f"RDB{n}": dense() for n in (1, 2, 3)}) for _ in range(2))
    return nn.ModuleDict({"conv_first": conv(3, 64), "RRDB_trunk": trunk, "trunk_conv": conv(64, 3)})


def run_dense(net, images):
    def dense(layers, values):
        outputs = [values]
        for layer in list(layers.values())[:4]:
            outputs.append(F.leaky_relu(layer(torch.cat(outputs, 1)), 0.2))
        return values + 0.2 * layers.conv5(torch.cat(outputs, 1))

    values = net.conv_first(images)
    for block in net.RRDB_trunk:
        values = values + 0.2 * dense(block.RDB3, dense(block.RDB2, dense(block.RDB1, values)))
    return net.trunk_conv(values)


@tiny.seeded
def light_purifier():
    trunk = nn.ModuleList(nn.ModuleDict({"conv1": conv(64, 64), "conv2": conv(64, 64)}) for _ in range(11))
    return nn.ModuleDict({"conv_first": conv(3, 64), "recon_trunk": trunk, "conv_last": conv(64, 3)})


def run_light(net, images):
    values = F.leaky_relu(net.conv_first(images), 0.1)
    for block in net.recon_trunk:
        values = values + block.conv2(block.conv1(values).relu())
    return net.conv_last(values)


@tiny.seeded
def denoiser():
    def level(units, inputs, outputs, stride=1):
        return nn.ModuleList(
            nn.ModuleDict(
                {
                    "conv": nn.Conv2d(
                        outputs if n else inputs, outputs, 3, 1 if n else stride, 1, bias=False
                    ),
                    "bn": nn.BatchNorm2d(outputs),
                }
            )
            for n in range(units)
        )

    down = [
        level(2, 3, 64),
        level(3, 64, 128, 2),
        level(3, 128, 256, 2),
        level(3, 256, 256, 2),
        level(3, 256, 256, 2),
    ]
    up = [level(2, 192, 64), level(3, 384, 128), level(3, 512, 256), level(3, 512, 256)]
    parts = {"fwd": nn.ModuleList(down), "back": nn.ModuleList(up), "final": nn.Conv2d(64, 3, 1, bias=False)}
    return nn.ModuleDict(
        {"net": nn.ModuleDict({"denoise": nn.ModuleDict(parts), "classif": nn.Linear(8, 1001)})}
    )


def run_denoiser(net, images):
    def through(level, values):
        for unit in level:
            values = unit.bn(unit.conv(values)).relu()
        return values

    net, values, kept = net.net.denoise, 2 * images - 1, []
    for level in net.fwd:
        kept.append(values := through(level, values))
    for depth in (3, 2, 1, 0):
        enlarged = F.interpolate(values, kept[depth].shape[2:], mode="bilinear")
        values = through(net.back[depth], torch.cat([enlarged, kept[depth]], 1))
    return (2 * images - 1 + net.final(values) + 1) / 2


@pytest.mark.parametrize(
    ("spec", "build", "literal"),
    [
        ("nrp(dynamic=false, ", dense_purifier, run_dense),
        ("nrp(dynamic=false, ", light_purifier, run_light),
        ("hgd(", denoiser, run_denoiser),
    ],
)
@torch.no_grad()
def test_purifiers_load_their_documented_layouts(spec, build, literal, tmp_path):
    net, images = build(), tiny.pictures(2, size=19)
    torch.save({"state_dict": net.state_dict(), "epoch": 3}, tmp_path / "weights.ckpt")
    purified = defense(f"{spec}checkpoint={tmp_path / 'weights.ckpt'})")(images)
    assert (purified - literal(net, images).clamp(0, 1)).abs().max() < 0.51 / 255
    assert len(purified.unique()) > 50


class Payload:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint was unpickled",)


@pytest.mark.parametrize(
    ("content", "spec", "message"),
    [
        (Payload(), "nrp(checkpoint={})", "plain tensors"),
        ({"fc.weight": torch.ones(2)}, "hgd(checkpoint={})", "not laid out as HGD's"),
        ([1], "nrp(checkpoint={})", "no state dict"),
        ({}, "nrp", "needs its option checkpoint"),
        ({}, "jpg", "Did you mean 'jpeg'"),
        ({}, "jpeg(quality=0)", "must lie in"),
    ],
)
def test_a_bad_defence_gets_its_reason(content, spec, message, tmp_path):
    torch.save(content, tmp_path / "file.pth")
    with pytest.raises(SpilloverError, match=message):
        defense(spec.format(tmp_path / "file.pth"))


def test_each_victim_is_scored_plain_and_behind_each_defence(command, data, tmp_path):
    out, victim = tmp_path / "run", ("--victim", "tiny:Brightness")
    command(
        "run",
        data,
        "--surrogate",
        "tiny:Brightness",
        "--attack",
        "mi",
        *victim,
        "--defense",
        "jpeg",
        "--out",
        out,
    )
    status, output, _ = command(
        "evaluate", out, *victim, "--defense", "jpeg", "--defense", "bit-depth(bits=1)"
    )

    victims = json.loads((out / "summary.json").read_text())["victims"]
    assert [victim["defense"] for victim in victims] == [None, "jpeg", "bit-depth(bits=1)"]
    assert [victim["clean_correct"] for victim in victims][:2] == [8, 8] and victims[2]["clean_correct"] < 3
    assert status == 0 and "behind jpeg" in output
    assert len(list(csv.DictReader((out / "predictions.csv").read_text().splitlines()))) == 24


def test_a_defence_in_python_stands_before_the_clean_images_too():
    images = torch.tensor([0.05, 0.25]).view(-1, 1, 1, 1).expand(2, 3, 8, 8)
    score = spillover.evaluate(tiny.Brightness(), images, images + 0.1, [0, 2], defense="bit-depth(bits=1)")
    assert (score.clean_correct, score.fooled) == (1, 0)
