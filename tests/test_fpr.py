import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import logits_and_gradient, network_of, streams_of, surrogate_of
from timm.models.swin_transformer import SwinTransformer

import spillover
from spillover import SpilloverError, parts
from spillover.core.streams import centred

IMAGES, LABELS = tiny.pictures(3).double(), torch.arange(3)


def literal_fpr(model, image, label, blocks, diversity, scale, decay, history=()):
    """Algorithm 1 for one image, with the transformer written out."""
    streams, eps = streams_of(image), 16 / 255
    history, velocity, adversarial = dict(history), 0, image

    def mte(key, tokens):
        blended = decay * history.get(key, 0) + scale * tokens
        history[key] = blended.detach()
        return blended

    for _ in range(10):
        adversarial = adversarial.detach().requires_grad_()
        tokens = model._pos_embed(model.patch_embed(adversarial))
        for index, block in enumerate(model.blocks):
            query, key, value = (
                block.attn.qkv(block.norm1(tokens)).view(1, 17, 3, 2, 16).permute(2, 0, 3, 1, 4)
            )
            attention = (query @ key.mT / 4).softmax(-1)
            if index in blocks:
                uniform = (centred(streams.bits((2, 17, 17)), torch.float64) + 1) / 2
                attention = (attention * (1 - diversity + 2 * diversity * uniform)).softmax(-1)
            tokens = tokens + mte(
                (index, "attention"), block.attn.proj((attention @ value).transpose(1, 2).flatten(2))
            )
            tokens = tokens + mte((index, "mlp"), block.mlp(block.norm2(tokens)))
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(model.head(model.norm(tokens)[:, 0]), label), adversarial
        )
        velocity = velocity + gradient / gradient.abs().sum()
        adversarial = (adversarial + eps / 10 * velocity.sign()).clamp(image - eps, image + eps).clamp(0, 1)
    return adversarial.detach()


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("amd(blocks=[1], diversity=30)", ([1], 30, 1, 0)),
        ("mte(scale=0.6, decay=0.4)", ([], 0, 0.6, 0.4)),
        ("fpr(blocks=[0, 1], scale=0.8, decay=0.3)", ([0, 1], 25, 0.8, 0.3)),
        ("fpr", ([0], 25, 0.7, 0.2)),
    ],
)
def test_fpr_follows_algorithm_1(spec, settings):
    model = tiny.vit().double()
    ours = spillover.craft(spillover.attack(spec), model, IMAGES, LABELS)
    literal = torch.cat([literal_fpr(model, IMAGES[[row]], LABELS[[row]], *settings) for row in range(3)])
    assert (ours - literal).abs().max() <= 0.501 / 255


def test_foreign_history_starts_from_one_pool_photograph():
    model, start = tiny.vit().double(), {}
    ours = spillover.craft(spillover.attack("mte(scale=0.6, decay=0.4, foreign=true)"), model, IMAGES, LABELS)
    pool = network_of(model).pool().images
    for row, draw in enumerate(streams_of(IMAGES).fractions()):
        tokens = model._pos_embed(model.patch_embed(pool[[int(draw * len(pool))]])).detach()
        for index, block in enumerate(model.blocks):
            for key, norm, layer in (("attention", block.norm1, block.attn), ("mlp", block.norm2, block.mlp)):
                output = 0.6 * layer(norm(tokens)).detach()
                tokens, start[index, key] = tokens + output, 2.5 * output / (1 - 0.4)
        literal = literal_fpr(model, IMAGES[[row]], LABELS[[row]], [], 0, 0.6, 0.4, start)
        assert (ours[row] - literal).abs().max() <= 0.501 / 255


def test_windows_stay_with_their_image():
    swin = tiny.seeded(SwinTransformer)(
        32, 4, num_classes=10, embed_dim=16, depths=(2, 2), num_heads=(2, 2), window_size=4
    )
    surrogate = surrogate_of(network_of(swin.double()), *spillover.attack("fpr(blocks=[0, 1])").refinements)
    torch.testing.assert_close(
        logits_and_gradient(surrogate, IMAGES)[1][1:2], logits_and_gradient(surrogate, IMAGES[1:2])[1]
    )


def test_mte_can_be_put_on_named_modules():
    network = network_of(tiny.vit().double())
    by_name = parts.TokenMomentum(modules=("blocks.1.attn", "blocks.1.mlp"))
    found = (
        logits_and_gradient(surrogate_of(network, rule), IMAGES)
        for rule in (by_name, parts.TokenMomentum(blocks=(1,)))
    )
    torch.testing.assert_close(*found)
    with pytest.raises(SpilloverError, match=r"Did you mean 'blocks\.1\.mlp'"):
        parts.TokenMomentum(modules=("block.1.mlp",)).bind(network.sites)


def test_the_general_rule_is_announced_and_blocks_must_exist():
    sites = network_of(tiny.vit()).sites
    assert "Appendix B.3" in parts.DiversifyAttention().bind(sites).note
    assert not parts.DiversifyAttention(blocks=(0,), diversity=5).bind(sites).note
    with pytest.raises(SpilloverError, match="sites 0 to 1"):
        parts.DiversifyAttention(blocks=(0, 2)).bind(sites)
