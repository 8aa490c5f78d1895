"""The published refinements and feature losses, against networks that are written out by hand."""

import json

import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
from helpers import batch_of, logits_and_gradient, network_of, streams_of, surrogate_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import spillover
from spillover import SpilloverError, craft, parts
from spillover.core.rules import Flow, Pass
from spillover.core.sites import Kind, Site, Window
from spillover.core.streams import centred
from spillover.engine.fitting import bind
from spillover.engine.gradients import Gradients
from spillover.engine.member import Cues
from spillover.parts.cnn_backward import SoftmaxPool
from spillover.parts.depth import middle_layer

IMAGES, LABELS = tiny.pictures(2).double(), torch.arange(2)
CNN, VIT = tiny.cnn().double(), tiny.vit().double()


@pytest.fixture(scope="module")
def cnn():
    return network_of(CNN)


@pytest.fixture(scope="module")
def vit():
    return network_of(VIT)


def refined(network, spec):
    return logits_and_gradient(surrogate_of(network, *spillover.attack(spec).refinements), IMAGES)


def written_out(block, relu=F.relu):
    """`block` gives a residual block's output from its layers, its input and its number."""

    def forward(images):
        values = CNN[3](relu(CNN[1](CNN[0](images))))
        for number in range(2):
            values = block(CNN[4 + number].branch, values, number)
        return CNN[6:](values)

    return logits_and_gradient(forward, IMAGES)


def with_slope(values, slope):
    return values.relu().detach() + slope.detach() * (values - values.detach())


def test_sgm_spares_the_first_block_of_a_stage(cnn):
    def block(layers, values, number):
        branch = layers(values)
        return (values + (0.2 * branch + 0.8 * branch.detach() if number else branch)).relu()

    torch.testing.assert_close(refined(cnn, "sgm"), written_out(block))


def test_conbp(cnn):
    def block(layers, values, number):
        relu = (lambda z: with_slope(z, (3 * z).sigmoid())) if number else F.relu
        return relu(values + layers[3](relu(layers[:2](values))))

    torch.testing.assert_close(refined(cnn, "conbp(sharpness=3)"), written_out(block))


def test_linbp_restores_each_images_norm(cnn):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, values, layers):
            context.values, context.layers = values, layers
            return layers(values)

        @staticmethod
        def backward(context, above):
            layers = context.layers
            true, linear = (
                torch.func.vjp(branch, context.values.detach())[1](above)[0]
                for branch in (layers, lambda values: layers[3](layers[:2](values)))
            )
            gain = true.flatten(1).norm(dim=1) / linear.flatten(1).norm(dim=1)
            return 0.5 * gain.view(-1, 1, 1, 1) * linear, None

    literal = written_out(lambda layers, values, number: (values + Linear.apply(values, layers)).relu())
    torch.testing.assert_close(refined(cnn, "linbp(start=0, decay=0.5)"), literal)


@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.integers(6, 9))
def test_bpas_pool_spreads_by_a_softmax_that_never_overflows(kernel, stride, padding, rounds_up, side):
    values = 100 * torch.randn(1, 1, side, side, generator=torch.Generator().manual_seed(side)).double()
    above = F.max_pool2d(values, kernel, stride, padding, ceil_mode=rounds_up).sin()
    window = Window((kernel,) * 2, (stride,) * 2, (padding,) * 2)
    for temperature in (0.01, 10):
        literal = torch.zeros(side, side).double()
        for row, column in torch.cartesian_prod(*map(torch.arange, above.shape[2:])).tolist():
            place = tuple(
                slice(max(at * stride - padding, 0), at * stride - padding + kernel) for at in (row, column)
            )
            inside = temperature * values[0, 0][place]
            literal[place] += above[0, 0, row, column] * inside.flatten().softmax(0).view_as(inside)
        ours = SoftmaxPool(window, temperature).backward(Flow(values, above, values), ())
        torch.testing.assert_close(ours[0, 0], literal)


def test_iaa(cnn):
    def soft(values):
        return F.softplus(values, 5)

    literal = written_out(
        lambda layers, values, _: soft(values + 0.7 * layers[3](soft(layers[:2](values)))), soft
    )
    torch.testing.assert_close(refined(cnn, "iaa(sharpness=5, scales=[0.7])"), literal)


def test_ghost_scales_each_channel_of_each_skip_path(cnn):
    streams = streams_of(IMAGES)

    def block(layers, values, _):
        return (values * (1 + 0.22 * centred(streams.bits((16, 1, 1)), values.dtype)) + layers(values)).relu()

    torch.testing.assert_close(refined(cnn, "ghost"), written_out(block))


def test_ghost_without_skip_paths_is_dropout_on_the_trunk():
    plain = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 2)
    )
    rules = parts.Ghost().bind(network_of(plain).sites).rules
    assert [(site.module, rule.rate) for site, rule in rules] == [("1", 0.006), ("3", 0.006)]


def test_llta_reads_its_factors_per_image(cnn):
    dials = {parts.DialledDecay: torch.tensor([[9, 0.2], [9, 1.0]], dtype=torch.float64)}
    surrogate = surrogate_of(cnn, parts.DialledDecay())
    _, ours = logits_and_gradient(
        lambda images: surrogate(images, streams_of(images), [], Cues(dials)), IMAGES
    )
    torch.testing.assert_close(ours[0], refined(cnn, "sgm")[1][0])
    torch.testing.assert_close(ours[1], logits_and_gradient(CNN, IMAGES)[1][1])


SITE = Site(Kind.CONV, 0, "", (3, 32, 32), channels_first=True)


def test_dhf_blends_and_blanks_only_where_the_gate_is_open():
    rule, values = parts.DiversifyFeatures(), 10 + IMAGES
    this = Pass(streams_of(IMAGES), torch.float64, clean=0 * values, fooled=torch.tensor([True, False]))
    (opened, shut), _ = rule.forward(values, rule.state(SITE, None, this))

    blanked = (opened - opened.flatten().mode().values).abs() < 1e-9
    kept = (opened / values[0])[~blanked]
    assert torch.equal(shut, values[1]) and blanked.double().mean() == pytest.approx(0.1, abs=0.02)
    assert opened[blanked].mean() == pytest.approx(0.9 * 10.5, abs=0.05)
    assert (kept.min().item(), kept.max().item()) == pytest.approx((0.8, 1), abs=0.002)


def test_dhf_records_the_clean_image_under_the_same_draw(cnn):
    attack = spillover.attack("bsr(copies=2)+dhf(weight=1e-12, rate=0, gate=false)")
    source = Gradients(attack, [surrogate_of(cnn, *attack.refinements)], batch_of(IMAGES))
    source(IMAGES)
    (passes,) = source._passes
    # At the clean image, the last pass's own features are those that were recorded for it.
    assert len(passes.clean) == 4
    torch.testing.assert_close(passes.clean, passes._carried[(1,)])


def test_cfm_blends_whole_channels_with_its_own_or_a_pool_image():
    rule, values = parts.MixCleanFeatures(), torch.zeros(400, *SITE.shape)
    pool = torch.full((3, *SITE.shape), -1.0)
    this = Pass(streams_of(tiny.pictures(400)), torch.float32, clean=values + 1, pool=pool)
    mixed, _ = rule.forward(values, rule.state(SITE, None, this))

    shares = mixed[:, :, 0, 0]
    assert torch.equal(mixed, shares[..., None, None].expand_as(mixed)) and 0.7 < shares.abs().max() < 0.75
    assert 3 < (shares > 0).all(1).sum() < 20 < (shares < 0).all(1).sum() < 45
    assert (shares == 0).all(1).sum() > 340


def hooked_vit(at_qkv, at_scores, at_mlp, on_map=lambda attention: attention):
    def edited(values, edit):
        values.register_hook(lambda gradient: torch.stack([edit(each.clone()) for each in gradient]))
        return values

    def forward(images):
        tokens = VIT._pos_embed(VIT.patch_embed(images))
        for block in VIT.blocks:
            qkv = edited(block.attn.qkv(block.norm1(tokens)), at_qkv)
            query, key, value = qkv.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            attention = on_map(edited(query @ key.mT / 4, at_scores).softmax(-1))
            tokens = tokens + block.attn.proj((attention @ value).transpose(1, 2).flatten(2))
            tokens = tokens + edited(block.mlp(block.norm2(tokens)), at_mlp)
        return VIT.forward_head(VIT.norm(tokens))

    return logits_and_gradient(forward, IMAGES)


def test_tgr(vit):
    def tokens(gradient, scale):
        for channel in gradient.T:
            channel[[channel.argmax().item(), channel.argmin().item()]] = 0
        return scale * gradient

    def scores(gradient):
        for head in gradient:
            for row, column in [divmod(place.item(), 17) for place in (head.argmax(), head.argmin())]:
                head[row], head[:, column] = 0, 0
        return 0.25 * gradient

    literal = hooked_vit(lambda each: tokens(each, 0.75), scores, lambda each: tokens(each, 0.5))
    torch.testing.assert_close(refined(vit, "tgr"), literal)


def test_gns(vit):
    def channels(gradient):
        sizes = gradient.abs().mean(0)
        mean, deviation = sizes.mean(), sizes.std(correction=0)
        for index, size in enumerate(sizes):
            gradient[:, index] *= (
                1 if size > mean + 0.6 * deviation else ((size - mean).abs() / deviation).tanh()
            )
        return gradient

    torch.testing.assert_close(
        refined(vit, "gns"), hooked_vit(channels, lambda each: each / 2, lambda each: each / 2)
    )


def test_attention_dropout(vit):
    streams = streams_of(IMAGES)

    def dropped(attention):
        return attention * (centred(streams.bits((2, 17, 17)), attention.dtype) < 0.5) / 0.75

    literal = hooked_vit(*[torch.clone] * 3, dropped)
    torch.testing.assert_close(refined(vit, "attention-dropout(rate=0.25, blocks=[0, 1])"), literal)


def test_pna_rewards_length_and_can_skip_blocks(vit):
    change = IMAGES.flip(0) / 10
    step, _ = parts.RewardLength()(IMAGES, None, batch_of(IMAGES, current=IMAGES + change))
    torch.testing.assert_close(
        step, IMAGES + torch.func.vmap(torch.func.grad(lambda d: 0.1 * d.norm()))(change)
    )
    torch.testing.assert_close(refined(vit, "pna(skip=[1])"), refined(vit, "pna(blocks=[0])"))


def feature_gradient(network, spec):
    attack = spillover.attack(spec)
    point = IMAGES + 0.1 * IMAGES.flip(3)
    ours = Gradients(attack, [surrogate_of(network, attack.loss)], batch_of(IMAGES))(point)
    return ours, lambda loss: torch.func.grad(lambda images: loss(CNN[:5](images)).sum())(point)


def importance(images, score):
    return torch.func.grad(lambda features: score(CNN[5:](features))[range(2), LABELS].sum())(CNN[:5](images))


def unit(weights):
    return F.normalize(weights.flatten(1)).view_as(weights)


def test_fda(cnn):
    ours, literal = feature_gradient(cnn, "fda(layer=4)")
    high = CNN[:5](IMAGES) >= CNN[:5](IMAGES).mean(1, keepdim=True)
    expected = literal(
        lambda f: (f * ~high).flatten(1).norm(dim=1).log() - (f * high).flatten(1).norm(dim=1).log()
    )
    torch.testing.assert_close(ours, expected)


def test_fia(cnn):
    (ours, literal), streams = feature_gradient(cnn, "fia(layer=4, samples=3, drop=0.25)"), streams_of(IMAGES)
    weights = unit(sum(importance(IMAGES * (streams.uniform(IMAGES) < 0.5), torch.clone) for _ in range(3)))
    torch.testing.assert_close(ours, literal(lambda features: -weights * features))


def test_naa(cnn):
    (ours, literal), streams = (
        feature_gradient(cnn, "naa(layer=4, samples=3, negative=0.5)"),
        streams_of(IMAGES),
    )
    points = (k / 3 * (IMAGES + 0.1 * streams.normal(IMAGES)) for k in (1, 2, 3))
    weights = unit(sum(importance(point, lambda logits: logits.softmax(1)) for point in points))
    of_black = CNN[:5](0 * IMAGES)
    torch.testing.assert_close(
        ours, literal(lambda features: -F.leaky_relu((features - of_black) * weights, 0.5))
    )


def random_network(name):
    return network_of(tiny.randomised(timm.create_model(name)), 224)


def test_defaults_land_where_they_were_published_on_resnet_50():
    network = random_network("resnet50")

    def modules(spec):
        return [site.module for site, _ in bind(spillover.attack(spec).refinements[0], network).rules]

    assert middle_layer(network.sites).module == "layer2"
    assert len(modules("sgm")) == len(modules("llta")) == 12
    assert modules("linbp")[:3] == ["layer3.1.act1", "layer3.1.act2", "layer3.1"]
    assert modules("bpa")[:4] == ["maxpool", "layer3.1.act1", "layer3.1.act2", "layer3.1.act3"]
    assert modules("dhf")[0] == "layer2.0.bn1" and len(modules("dhf")) == 39
    assert bind(parts.SoftenNetwork(), network).settings["scales"] == [0.98, 0.87, 0.73, 0.19]


@pytest.mark.parametrize(
    ("name", "options", "spec"),
    [
        ("densenet121", {"block_config": (2, 2, 2, 2)}, "sgm+linbp+ghost+dhf+fia(samples=1)"),
        ("swin_tiny_patch4_window7_224", {"depths": (2, 1, 1, 1)}, "tgr+gns+linbp+cfm+naa(samples=1)"),
        ("cait_xxs24_224", {"depth": 2}, "tgr+gns+pna(skip=[2])+ghost+fda"),
        ("visformer_tiny", {"depth": (1, 1, 1)}, "tgr+gns+attention-dropout+dhf"),
    ],
)
def test_refinements_keep_images_apart_on_other_architectures(name, options, spec):
    model = spillover.load_model(tiny.randomised(timm.create_model(name, **options)).double())
    images, attack = tiny.pictures(2, size=224).double(), spillover.attack(spec, steps=2)
    assert torch.equal(craft(attack, model, images, LABELS)[1:], craft(attack, model, images[1:], LABELS[1:]))


def test_members_of_other_sizes_each_get_their_own_refinements(data, tmp_path):
    members = [spillover.load_model(VIT, size=32), spillover.load_model(CNN, size=48)]

    def refinements(spec):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        spillover.run(data / "images", members, spillover.attack(spec, steps=1), out=out, limit=1)
        record = json.loads((out / "run.json").read_text())
        return [prepared["refinements"] for prepared in record["prepared"]], " ".join(record["notes"])

    assert refinements("sgm(on=0, decay=0.7)+sgm(on=[1])") == ([[{"decay": 0.7}], [{"decay": 0.2}]], "")
    fitted, notes = refinements("tgr+bpa")
    assert fitted == [[{}], [{"temperature": 10}]] and notes.count("ran without one refinement") == 2
    for spec, message in (
        ("tgr(on=1)", "has none"),
        ("tgr(on=2)", "from 0 to 1"),
        ("sgm+sgm(on=0)", "twice"),
    ):
        with pytest.raises(SpilloverError, match=message):
            refinements(spec)
