"""Sites on real architectures with random weights, and the traps of capture."""

import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import cosine, even_path, logits_and_gradient, network_of, surrogate_of
from torch import nn

import spillover
from spillover import SpilloverError, parts
from spillover.core.sites import Kind
from spillover.graph.attention import attend, attention_scores
from spillover.parts.fpr import published_settings
from spillover.parts.path_rules import SPACES

BLOCKS = (Kind.ATTENTION_MAP, Kind.ATTENTION_OUTPUT, Kind.MLP_OUTPUT, Kind.BRANCH)
VIT_B = ((0, 1, 4, 9, 11), 25, 0.8, 0.3)


def build(name):
    if name == "torchvision":
        return tiny.seeded(torchvision.models.vit_b_16)()
    if name == "hf":
        return tiny.seeded(transformers.ViTForImageClassification)(transformers.ViTConfig())
    return tiny.seeded(timm.create_model)(name)


@pytest.mark.parametrize(
    ("name", "counts", "settings"),
    [
        ("vit_base_patch16_224", (12, 12, 12, 24), VIT_B),
        ("torchvision", (12, 12, 12, 24), VIT_B),
        ("hf", (12, 12, 12, 24), VIT_B),
        ("deit_base_distilled_patch16_224", (12, 12, 12, 24), ((0, 1, 5, 10, 11), 30, 0.7, 0.2)),
        ("cait_s24_224", (26, 26, 26, 52), ((2, 14, 25), 30, 0.6, 0.2)),
        ("pit_ti_224", (12, 12, 12, 24), ((1, 6, 11), 25, 0.7, 0.2)),
        ("deit_tiny_patch16_224", (12, 12, 12, 24), ((0, 4, 8), 25, 0.7, 0.2)),
        ("swin_tiny_patch4_window7_224", (12, 12, 12, 24), ((0, 4, 8), 25, 0.7, 0.2)),
        ("visformer_small", (8, 8, 8, 23), ((0, 4), 25, 0.7, 0.2)),
    ],
)
def test_transformers(name, counts, settings):
    network, image = network_of(build(name), 224), tiny.pictures(1, size=224)
    assert tuple(len(network.sites.of(kind)) for kind in BLOCKS) == counts
    averaged_heads = ("sum in the top module",) if "distilled" in name else ()
    assert network.sites.unclassified == averaged_heads
    assert published_settings(network.sites)[1:] == settings

    refinements = parts.DiversifyAttention(), parts.TokenMomentum(), even_path(network.sites)
    _, gradient = logits_and_gradient(surrogate_of(network, *refinements), image)
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize(
    ("name", "size", "branches", "convolutions", "activations", "pools"),
    [
        ("resnet50", 64, 16, 53, 49, 1),
        ("densenet121", 64, 58, 120, 121, 1),
        ("inception_v3", 107, 0, 94, 94, 4),
        ("inception_resnet_v2", 107, 40, 244, 243, 4),
        ("vgg11", 224, 0, 10, 10, 5),
        ("seresnext26d_32x4d", 64, 8, 47, 35, 1),
        ("efficientnet_b0", 64, 9, 81, 49, 0),
    ],
)
def test_convolutional_networks(name, size, branches, convolutions, activations, pools):
    model, images = build(name), tiny.pictures(2, size=size)
    network = network_of(model, size)
    kinds = (*BLOCKS, Kind.CONV, Kind.ACTIVATION, Kind.MAX_POOL)
    assert [len(network.sites.of(kind)) for kind in kinds] == [
        0,
        0,
        0,
        branches,
        convolutions,
        activations,
        pools,
    ]

    logits, gradient = logits_and_gradient(surrogate_of(network), images)
    assert cosine(gradient, logits_and_gradient(model, images)[1]) > 0.995
    for rules in SPACES.values():
        same, rerouted = logits_and_gradient(
            surrogate_of(network, even_path(network.sites, 0.2, rules)), images
        )
        assert torch.equal(same, logits)
        assert rerouted.isfinite().all() and 0 < abs(cosine(rerouted, gradient)) < 0.99


def test_what_fits_no_kind_is_listed():
    model = tiny.Wrapped(tiny.cnn(), before=lambda images: images + F.avg_pool2d(images, 3, 1, 1))
    assert network_of(model).sites.unclassified == ("sum in the top module",)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (Reversed.apply, "custom autograd.Function"),
        (lambda x: x if x.mean() > 0 else -x, "cannot be captured"),
    ],
)
def test_without_a_faithful_graph_refinements_raise_and_other_attacks_run(before, cause):
    model, images, labels = tiny.Wrapped(tiny.vit(), before=before), tiny.pictures(2), [0, 1]
    with pytest.raises(SpilloverError, match=cause):
        spillover.craft(spillover.attack("fpr"), model, images, labels)
    fast, plain = (
        spillover.craft(spillover.attack("fgsm"), model, images, labels, precision=name)
        for name in ("int8", "fp32")
    )
    assert (fast == plain).float().mean() > 0.9


@pytest.mark.parametrize("mean", [[0.5, 0.4, 0.3], torch.tensor([0.5, 0.4, 0.3])])
def test_a_branch_on_constants_is_captured(mean):
    model, images = nn.Sequential(torchvision.transforms.Normalize(mean, mean), tiny.cnn()), tiny.pictures(3)
    torch.testing.assert_close(
        logits_and_gradient(surrogate_of(network_of(model)), images), logits_and_gradient(model, images)
    )


def writes_through_a_view(images):
    result = images * 2
    result[:, :1].mul_(3)
    return result


def test_mutation_through_a_view_survives_capture():
    model = tiny.Wrapped(tiny.cnn().double(), before=writes_through_a_view)
    images = tiny.pictures(3).double()
    torch.testing.assert_close(
        logits_and_gradient(surrogate_of(network_of(model)), images), logits_and_gradient(model, images)
    )


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 10)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")

    def forward(self, images):
        return self.head(self.block(self.embed(images).flatten(2).permute(2, 0, 1)).mean(0))


def test_rules_find_the_batch_axis_wherever_it_is():
    network, images = network_of(tiny.seeded(SequenceFirst)().double()), tiny.pictures(3).double()
    surrogate = surrogate_of(
        network, parts.DiversifyAttention(), parts.TokenMomentum(), even_path(network.sites)
    )
    torch.testing.assert_close(
        logits_and_gradient(surrogate, images)[1][2:], logits_and_gradient(surrogate, images[2:])[1]
    )


@pytest.mark.parametrize(
    ("mask", "causal", "scale", "heads"),
    [
        (None, False, None, 4),
        (None, True, 0.3, 4),
        (torch.eye(5) == 0, False, None, 2),
        (torch.eye(5), False, None, 4),
    ],
)
def test_unfused_attention_is_torchs(mask, causal, scale, heads):
    query, key, value = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    key, value = key[:, :heads], value[:, :heads]
    fused = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
    torch.testing.assert_close(
        attend(attention_scores(query, key, mask, causal, scale).softmax(-1), value), fused
    )
