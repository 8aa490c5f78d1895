"""Each backward rule against a slow, literal version."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import even_path, logits_and_gradient, network_of, surrogate_of
from torch import nn

from spillover.core.rules import Flow
from spillover.core.sites import Kind, Site
from spillover.parts.path_rules import RULES, Weighted, knobs
from spillover.parts.skip_paths import LinearRelu
from spillover.parts.smooth_paths import BlurTokens, ClipTokens
from spillover.parts.tuning import Edits, TunedEdits

WEIGHT = 0.3
IMAGES = tiny.pictures(2, size=13).double()
CONVOLUTIONS = {
    "plain": {"kernel_size": 3, "padding": 1},
    "pointwise": {"kernel_size": 1},
    "strided": {"kernel_size": 3, "stride": 2},
    "strided pointwise": {"kernel_size": 1, "stride": 2},
    "grouped": {"kernel_size": 3, "padding": 1, "groups": 2},
    "depthwise": {"kernel_size": 5, "stride": 2, "padding": 2, "groups": 6},
    "non-square": {"kernel_size": (1, 7), "padding": (0, 3), "stride": (2, 1)},
    "dilated": {"kernel_size": 3, "dilation": 2, "padding": 1},
    "even": {"kernel_size": 4, "stride": 4},
}


def check(layers, rule, expected, skip_kernel="ones"):
    """Compare the rule's gradient through `layers` with `expected(input, output gradient, true gradient)`."""
    widen = tiny.Wrapped(nn.Identity(), after=lambda images: torch.cat([images - 0.5, 0.3 - images**2], 1))
    layers = tiny.seeded(lambda: nn.Sequential(*layers()))().double()
    width = layers(widen(IMAGES))[0].numel()
    head = tiny.seeded(nn.Linear)(width, 2).double()
    network = network_of(nn.Sequential(widen, layers, nn.Flatten(), head), 13)
    if isinstance(rule, str):
        edits = even_path(network.sites, WEIGHT, [rule], skip_kernel)
    else:
        edits = TunedEdits(Edits(weights={"*": rule}), "given")
    _, ours = logits_and_gradient(surrogate_of(network, edits), IMAGES)

    for row, image in enumerate(IMAGES.split(1)):
        image = image.clone().requires_grad_()
        value = widen(image)
        output = layers(value)
        above = (head.weight[0] - head.weight[1]).view_as(output).detach()
        (true,) = torch.autograd.grad(output, value, above)
        (literal,) = torch.autograd.grad(value, image, expected(layers, value.detach(), above, true))
        torch.testing.assert_close(ours[[row]], literal)


@pytest.mark.parametrize("kernel", ["printed", "ones"])
@pytest.mark.parametrize("shape", CONVOLUTIONS)
def test_skip_conv(shape, kernel):
    def expected(layers, value, above, true):
        convolution, norm = layers
        skip = torch.zeros_like(convolution.weight)
        skip[:, :, skip.shape[2] // 2, skip.shape[3] // 2] = 1

        def through(weight):
            return torch.func.vjp(lambda z: norm(convolution._conv_forward(z, weight, None)), value)[1](
                above
            )[0]

        if kernel == "printed":
            return through(skip) + (1 - WEIGHT) * through(convolution.weight - skip)
        return (1 - WEIGHT) * true + WEIGHT * through(skip) * true.norm() / through(skip).norm()

    check(
        lambda: [nn.Conv2d(6, 12, **CONVOLUTIONS[shape]), nn.BatchNorm2d(12)], "skip_conv", expected, kernel
    )


@pytest.mark.parametrize("kernel", ["summed", "centre"])
@pytest.mark.parametrize("shape", ["strided", "grouped", "non-square"])
def test_skip_conv_with_trained_weights(shape, kernel):
    def expected(layers, value, above, true):
        weight = layers[0].weight
        centre = (slice(None), slice(None), weight.shape[2] // 2, weight.shape[3] // 2)
        skip = torch.zeros_like(weight)
        skip[centre] = weight.sum((2, 3)) if kernel == "summed" else weight[centre]
        (other,) = torch.func.vjp(lambda z: layers[0]._conv_forward(z, skip, None), value)[1](above)
        return (1 - WEIGHT) * true + WEIGHT * other * true.norm() / other.norm()

    check(lambda: [nn.Conv2d(6, 12, **CONVOLUTIONS[shape])], "skip_conv", expected, kernel)


def test_linear_relu():
    def expected(layers, value, above, true):
        mask = (value > 0).double()
        return above * ((1 - WEIGHT) * mask + WEIGHT * mask.mean().sqrt())

    check(lambda: [nn.ReLU()], "linear_relu", expected)


def test_a_large_map_is_sampled_for_its_statistics():
    value = torch.randn(2, 64, 56, 56, generator=torch.Generator().manual_seed(0)) + torch.tensor(
        [-1, 0.5]
    ).view(2, 1, 1, 1)
    ones = torch.ones_like(value)
    factor = LinearRelu()(Flow(value, ones, ones), torch.tensor(1.0))[:, 0, 0, 0]
    torch.testing.assert_close(factor, (value > 0).float().mean((1, 2, 3)).sqrt(), rtol=0.02, atol=0)


def test_eq_7_as_printed_is_plain_relu():
    value = IMAGES - 0.5
    torch.testing.assert_close(WEIGHT * (value + (-value).relu()) + (1 - WEIGHT) * value.relu(), value.relu())


@pytest.mark.parametrize(("activation", "softness"), [(nn.ReLU, None), (nn.SiLU, 0.5), (nn.GELU, 0.3)])
def test_smooth_activation(activation, softness):
    def expected(layers, value, above, true):
        smooth = above * torch.sigmoid(value / (WEIGHT * value.std(correction=0) + (softness or 0)))
        return smooth if softness is None else (1 - WEIGHT) * true + WEIGHT * smooth

    check(lambda: [activation()], "smooth_activation", expected)


@pytest.mark.parametrize(("activation", "softness"), [(nn.ReLU, None), (nn.GELU, 0.3)])
@pytest.mark.parametrize(("shift", "lean"), [(0.4, -0.2), (-0.7, 0), (0, 0.9)])
def test_a_shaped_gate(activation, softness, shift, lean):
    def expected(layers, value, above, true):
        width = WEIGHT * value.std(correction=0) + (softness or 0)
        smooth = above * torch.sigmoid(value / width + 2 * shift + 2 * lean * above.sign())
        return smooth if softness is None else (1 - WEIGHT) * true + WEIGHT * smooth

    weights = {"smooth_activation": WEIGHT, "shift_gate": shift, "lean_gate": lean}
    check(lambda: [activation()], weights, expected)


@pytest.mark.parametrize(("stride", "share"), [(1, 0), (2, WEIGHT)])
def test_only_a_strided_convolution_takes_its_blur(stride, share):
    def expected(layers, value, above, true):
        return (1 - share) * true + share * blurred(true)

    check(lambda: [nn.Conv2d(6, 12, 1, stride)], {"blur_stride": WEIGHT, "skip_conv": 1e-12}, expected)


def blurred(grid):
    padded, taps = F.pad(grid, (1, 1, 1, 1)), (0.25, 0.5, 0.25)
    height, width = grid.shape[2:]
    return sum(
        taps[i] * taps[j] * padded[..., i : i + height, j : j + width] for i in range(3) for j in range(3)
    )


@pytest.mark.parametrize("shape", ["plain", "strided", "non-square"])
def test_blurred_convolution_gradient(shape):
    def expected(layers, value, above, true):
        return (1 - WEIGHT) * true + WEIGHT * blurred(true)

    check(lambda: [nn.Conv2d(6, 12, **CONVOLUTIONS[shape])], "blur_conv", expected)


@pytest.mark.parametrize("geometry", [(3, 2, 1), (2, 2, 0), (3, 1, 1), ((2, 3), (2, 3), 0)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_soft_pool(geometry, ceil_mode):
    def expected(layers, value, above, true):
        area = torch.tensor(geometry[0]).expand(2).prod().item()
        (spread,) = torch.func.vjp(
            lambda z: F.avg_pool2d(z, *geometry, ceil_mode, divisor_override=area), value
        )[1](above)
        return (1 - WEIGHT) * true + WEIGHT * spread

    check(lambda: [nn.MaxPool2d(*geometry, ceil_mode=ceil_mode)], "soft_pool", expected)


class Block(nn.Module):
    def __init__(self, dense):
        super().__init__()
        self.dense = dense
        self.branch, self.shortcut = (
            nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 1)),
            nn.Conv2d(6, 6, 1),
        )

    def forward(self, value, scale=1):
        branch = scale * self.branch(value) if scale != 1 else self.branch(value)
        return torch.cat([value, branch], 1) if self.dense else self.shortcut(value) + branch


@pytest.mark.parametrize("dense", [False, True])
def test_skip_grad_scales_the_branch_alone(dense):
    def expected(layers, value, above, true):
        return torch.func.vjp(lambda z: layers[0](z, 1 - WEIGHT), value)[1](above)[0]

    check(lambda: [Block(dense)], "skip_grad", expected)


def test_skip_attention_scales_the_gradient_through_the_map():
    model, images = tiny.vit().double(), tiny.pictures(2).double()
    network = network_of(model)
    _, ours = logits_and_gradient(
        surrogate_of(network, even_path(network.sites, WEIGHT, ["skip_attention"])), images
    )
    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(
            lambda module, inputs, map: (1 - WEIGHT) * map + WEIGHT * map.detach()
        )
    torch.testing.assert_close(ours, logits_and_gradient(model, images)[1])


def test_token_rules():
    gradient = torch.randn(2, 17, 4, generator=torch.Generator().manual_seed(0))
    flow, whole = Flow(gradient, gradient, gradient), torch.tensor(1.0)

    result = BlurTokens.at(Site(Kind.MLP_OUTPUT, 0, "", (17, 4)))(flow, whole)
    assert torch.equal(result[:, 0], gradient[:, 0])
    torch.testing.assert_close(result[:, 1:], blurred(gradient[:, 1:].mT.reshape(2, 4, 4, 4)).flatten(2).mT)

    norms = gradient.norm(dim=2)
    torch.testing.assert_close(
        ClipTokens(False)(flow, whole).norm(dim=2), norms.minimum(norms.mean(1, keepdim=True))
    )


@pytest.mark.parametrize("model", [tiny.cnn, tiny.vit])
def test_zero_weights_are_the_unchanged_model(model):
    network, images = network_of(model().double()), tiny.pictures(2).double()
    surrogate = surrogate_of(network)
    closed = type(surrogate)(
        network, [(k.site, Weighted(k.edit)) for k in knobs(network.sites, RULES, "ones")], surrogate.plan
    )
    torch.testing.assert_close(
        logits_and_gradient(closed, images), logits_and_gradient(model().double(), images)
    )
