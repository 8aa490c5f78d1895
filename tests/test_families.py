"""One small model for each design that capture or the search for sites must take care over."""

import pytest
import tiny
import torch
from helpers import cosine, even_path, logits_and_gradient, network_of, surrogate_of
from timm.layers.halo_attn import HaloAttn
from timm.models import (
    coat,
    convnext,
    efficientformer,
    efficientvit_mit,
    eva,
    levit,
    metaformer,
    mobilevit,
    mvitv2,
    sknet,
    volo,
    xcit,
)
from torch import nn
from torchvision.models import SwinTransformer

import spillover
from spillover import SpilloverError, parts
from spillover.core.sites import Kind

WIDTH = 16


def around(*blocks):
    """Blocks that work on an 8x8 feature map, as a classifier."""
    head = nn.Flatten(), nn.Linear(WIDTH * 64, tiny.CLASSES)
    return nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), *blocks, *head)


class OnTokens(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, maps):
        return self.block(maps.flatten(2).mT, [8, 8])


class ChannelsLast(nn.Module):
    def forward(self, maps):
        return maps.permute(0, 2, 3, 1)


def factorised():
    return coat.FactorAttnConvRelPosEnc(WIDTH, 2, shared_crpe=coat.ConvRelPosEnc(8, 2, 3))


class WithClassToken(OnTokens):
    def forward(self, maps):
        tokens = maps.flatten(2).mT
        return self.block(torch.cat([tokens[:, :1], tokens], 1), [8, 8])[:, 1:]


def small_xcit():
    return xcit.Xcit(tiny.SIZE, 8, embed_dim=WIDTH, depth=1, num_heads=2, cls_attn_layers=1)


def small_levit():
    model = levit.Levit(tiny.SIZE, embed_dim=(WIDTH,), key_dim=8, depth=(1,), num_heads=2)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            nn.init.ones_(module.weight)
    return model


def small_mvit():
    config = mvitv2.MultiScaleVitCfg(depths=(1,), embed_dim=WIDTH, stride_q=((1, 1),))
    return mvitv2.MultiScaleVit(config, (tiny.SIZE, tiny.SIZE))


def small_eva():
    return eva.Eva(tiny.SIZE, 8, embed_dim=WIDTH, depth=1, num_heads=2, use_rot_pos_emb=True)


# The model, its attention maps and its branches.
DESIGNS = {
    "xcit": (small_xcit, 2, 5),
    "writes to a slice": (small_mvit, 1, 3),
    "rotary embedding": (small_eva, 1, 2),
    "mask from new_zeros": (lambda: SwinTransformer([4, 4], WIDTH, [2], [2], [4, 4]), 2, 4),
    "linear attention": (lambda: around(efficientvit_mit.EfficientVitBlock(WIDTH, head_dim=8)), 1, 3),
    "position terms": (lambda: around(HaloAttn(WIDTH, num_heads=2, block_size=4, halo_size=1)), 1, 0),
    "factorised": (lambda: around(WithClassToken(factorised())), 1, 1),
    "outlook": (lambda: around(ChannelsLast(), volo.Outlooker(WIDTH, 3, 1)), 1, 2),
    "separable": (lambda: around(mobilevit.LinearTransformerBlock(WIDTH)), 1, 2),
    "normalised pool": (lambda: around(metaformer.MetaFormerBlock(WIDTH)), 0, 2),
    "scaled pool": (lambda: around(efficientformer.MetaBlock2d(WIDTH, layer_scale_init_value=0.5)), 0, 2),
    "response norm": (lambda: around(convnext.ConvNeXtBlock(WIDTH, use_grn=True, ls_init_value=1)), 0, 1),
}


@pytest.mark.parametrize(("build", "maps", "branches"), DESIGNS.values(), ids=DESIGNS)
def test_sites_are_found_and_take_edits(build, maps, branches):
    model, images = tiny.seeded(build)(), tiny.pictures(3)
    network = network_of(model)
    sites = network.sites
    assert (len(sites.of(Kind.ATTENTION_MAP)), len(sites.of(Kind.BRANCH))) == (maps, branches)
    assert not sites.unclassified

    logits, gradient = logits_and_gradient(model, images)
    assert cosine(logits_and_gradient(surrogate_of(network), images[:1])[1], gradient[:1]) > 0.999
    for rule, count in (("skip_attention", maps), ("skip_grad", branches)):
        if count:
            edited = surrogate_of(network, even_path(sites, 1.0, [rule]))
            same, rerouted = logits_and_gradient(edited, images)
            torch.testing.assert_close(same, logits, atol=1e-4, rtol=1e-4)
            assert (rerouted - gradient).norm() > 0.001 * gradient.norm()
    if maps:
        diverse = logits_and_gradient(surrogate_of(network, parts.DiversifyAttention()), images)[0]
        assert diverse.isfinite().all() and not torch.allclose(diverse, logits)


@pytest.mark.parametrize("build", [small_xcit, small_levit])
def test_one_image_is_attacked_as_it_is_in_a_batch(build):
    model, images = spillover.load_model(tiny.seeded(build)()), tiny.pictures(3)
    one, three = (
        spillover.craft(spillover.attack("sgm", steps=1), model, batch, [0] * len(batch), precision="fp32")
        for batch in (images[:1], images)
    )
    assert (one != images[:1]).float().mean() > 0.9
    assert (one == three[:1]).float().mean() > 0.99


def test_detaching_linear_attention_leaves_the_gradient_of_its_values():
    attention = efficientvit_mit.LiteMLA(WIDTH, WIDTH)
    model, images = tiny.seeded(around)(attention), tiny.pictures(2)
    edited = surrogate_of(network_of(model), parts.DetachAttention())
    gradient = logits_and_gradient(edited, images)[1]
    attention.kernel_func.register_forward_hook(lambda module, inputs, output: output.detach())
    assert cosine(gradient, logits_and_gradient(model, images)[1]) > 0.9999


def test_torchs_batch_norm_is_replaced_in_a_model_that_writes_through_a_view():
    model, images = tiny.Wrapped(tiny.cnn(), before=lambda x: (x * 2).mT.mul_(0.5)), tiny.pictures(2)
    network = network_of(model)
    assert not [node for node in network.graph.nodes if "batch_norm" in str(node.target)]
    torch.testing.assert_close(
        logits_and_gradient(surrogate_of(network), images), logits_and_gradient(model, images)
    )


def test_a_choice_among_paths_is_no_attention():
    sites = network_of(tiny.seeded(around)(sknet.SelectiveKernel(WIDTH))).sites
    assert not sites.of(Kind.ATTENTION_MAP)
    assert sites.unclassified == ("softmax in 1.attn",)


def test_a_model_that_treats_one_image_differently_is_refused():
    model = tiny.Wrapped(tiny.cnn(), before=lambda images: images if images.shape[0] > 1 else -images)
    with pytest.raises(SpilloverError, match="other outputs for one image"):
        spillover.sites(model, size=tiny.SIZE)


def test_outputs_too_faint_to_compare_are_accepted():
    model = nn.Sequential(*tiny.cnn()[:2], nn.Flatten())
    with torch.no_grad():
        model[0].weight *= 1e-43
        for values in (model[0].bias, model[1].bias, model[1].running_mean):
            values.zero_()
    assert spillover.sites(model, size=tiny.SIZE).counts() == {Kind.CONV: 1}
