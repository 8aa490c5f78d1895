"""The loop and its parts, against literal versions and against torchattack."""

from dataclasses import dataclass, replace

import pytest
import tiny
import torch
import torch.nn.functional as F
import torchattack
from helpers import batch_of, cosine, network_of, streams_of, surrogate_of
from hypothesis import given
from hypothesis import strategies as st

import spillover
from spillover import L2, LInf, SpilloverError, craft, parts
from spillover.engine.loop import attack_batch

IMAGES, LABELS = tiny.pictures(3).double(), torch.arange(3)


def literal(logits_of, steps, momentum, eps=16 / 255, sign=1, labels=LABELS):
    results = []
    for clean, label in zip(IMAGES.split(1), labels.split(1), strict=True):
        images, velocity = clean.clone(), 0
        for _ in range(steps):
            images = images.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(sign * F.cross_entropy(logits_of(images), label), images)
            velocity = momentum * velocity + gradient / gradient.abs().sum()
            images = (clean + (images + eps / steps * velocity.sign() - clean).clamp(-eps, eps)).clamp(0, 1)
        results.append(images.detach())
    return torch.cat(results)


def same_levels(ours, theirs):
    return (ours - theirs).abs().max() <= 0.501 / 255


@pytest.mark.parametrize(
    ("spec", "steps", "momentum"),
    [("fgsm", 1, 0), ("ifgsm", 10, 0), ("mi", 10, 1), ("mi(momentum=0.5)", 10, 0.5)],
)
def test_update_rules_follow_their_equations(spec, steps, momentum):
    model = tiny.cnn().double()
    assert same_levels(craft(spillover.attack(spec), model, IMAGES, LABELS), literal(model, steps, momentum))


def test_a_targeted_attack_descends_the_targets_loss():
    model = tiny.cnn().double()
    ours = craft(spillover.attack("mi", targeted=True), model, IMAGES, LABELS, targets=LABELS + 4)
    assert same_levels(ours, literal(model, 10, 1, sign=-1, labels=LABELS + 4))


def test_several_surrogates_average_their_logits():
    first, second = tiny.cnn().double(), tiny.vit().double()
    ours = craft(spillover.attack("mi"), [first, second], IMAGES, LABELS)
    assert same_levels(ours, literal(lambda images: (first(images) + second(images)) / 2, 10, 1))


def test_mi_matches_torchattack():
    model = tiny.cnn().double()
    theirs = torchattack.MIFGSM(model, device=torch.device("cpu"), eps=16 / 255)(IMAGES, LABELS).detach()
    assert same_levels(craft(spillover.attack("mi"), model, IMAGES, LABELS), theirs)


def test_the_images_kept_at_a_step_are_those_of_a_shorter_run():
    members = [surrogate_of(network_of(tiny.cnn().double()))]

    def outcome(steps, **more):
        attack = spillover.attack("di+si(copies=2)", steps=steps, step_size="2/255")
        return attack_batch(attack, members, IMAGES, LABELS, streams_of(IMAGES), None, **more)

    kept = outcome(3, keep_at=[3, 1]).kept
    assert [(each.step, each.gradients_per_image) for each in kept] == [(1, 2), (3, 6)]
    assert all(torch.equal(each.adversarial, outcome(each.step).adversarial) for each in kept)
    with pytest.raises(SpilloverError, match="steps 1 to 3"):
        outcome(3, keep_at=[4])


@dataclass(frozen=True)
class Dimmed:
    copies: int = 3

    def __call__(self, images, copy, batch):
        return images / 2**copy


def test_a_transforms_copies_are_averaged_and_counted(data, tmp_path):
    model = tiny.cnn().double()
    attack = replace(spillover.attack("fgsm"), transforms=(Dimmed(),))
    images = IMAGES.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(
        sum(F.cross_entropy(model(images / 2**n), LABELS) for n in range(3)), images
    )

    assert same_levels(
        craft(attack, model, IMAGES, LABELS), (IMAGES + 16 / 255 * gradient.sign()).clamp(0, 1)
    )
    summary = spillover.run(
        data / "images", [model, model], replace(attack, steps=2), out=tmp_path / "run", size=32
    )
    assert summary["gradients_per_image"] == 12


def test_pgd_starts_anywhere_in_the_budget():
    change = craft(spillover.attack("pgd", steps=1, step_size=1e-4), tiny.cnn(), IMAGES, LABELS) - IMAGES
    assert len((change * 255).round().unique()) == 33
    assert spillover.attack("pgd").resolved_step_size == pytest.approx(2 / 255)


def test_noise_uses_the_whole_budget_with_even_signs():
    change = (
        craft(spillover.attack("noise"), tiny.cnn(), torch.full_like(IMAGES, 128 / 255), LABELS) - 128 / 255
    )
    assert (change * 255).round().unique().tolist() == [-16, 16]
    assert change.sign().mean().abs() < 0.06


def test_di_leaves_half_the_images_alone_and_pads_the_rest_with_black():
    white = torch.ones(200, 3, 32, 32)
    views = parts.DiverseInput()(white, 0, batch_of(tiny.pictures(200)))
    untouched = (views == 1).flatten(1).all(1)
    assert 75 < untouched.sum() < 125
    assert (views[~untouched].mean((1, 2, 3)) > (32 / 35) ** 2 - 0.01).all() and (
        views[:, :, 16, 16] > 0.999
    ).all()


@given(st.integers(2, 12), st.floats(0.1, 3), st.integers(0, 999))
def test_cross_entropy_is_torchs(classes, scale, seed):
    logits = (
        (scale * torch.randn(4, classes, generator=torch.Generator().manual_seed(seed)))
        .double()
        .requires_grad_()
    )
    labels = torch.arange(4) % classes
    ours, theirs = parts.CrossEntropy()(logits, labels), F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


def test_the_direction_survives_saturation():
    logits = torch.tensor([[500.0, 1, 0]], requires_grad=True)
    (gradient,) = torch.autograd.grad(parts.CrossEntropy()(logits, torch.tensor([0])).sum(), logits)
    assert cosine(gradient, torch.tensor([[-1, *torch.tensor([1.0, 0]).softmax(0)]])) > 0.99999


@given(st.floats(1, 64), st.booleans(), st.integers(0, 999))
def test_rounding_keeps_an_linf_budget(levels, on_grid, seed):
    generator = torch.Generator().manual_seed(seed)
    clean = tiny.pictures(2, seed) if on_grid else torch.rand(2, 3, 8, 8, generator=generator)
    budget = LInf(levels / 255)
    result = budget.to_grid(
        budget.project(clean + torch.randn(clean.shape, generator=generator), clean), clean
    )
    assert levels - 1.002 < (result - clean).abs().max() * 255 <= levels + 2e-3
    assert torch.equal(result, (result * 255).round() / 255) and result.min() >= 0 and result.max() <= 1


@given(st.floats(0.03, 5), st.integers(0, 999))
def test_rounding_neither_breaks_nor_wastes_an_l2_budget(eps, seed):
    clean, budget = 0.25 + tiny.pictures(2, seed) / 2, L2(eps)
    clean = (clean * 255).round() / 255
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))
    lengths = (budget.to_grid(budget.project(clean + noise / 8, clean), clean) - clean).flatten(1).norm(dim=1)
    assert (lengths <= eps * (1 + 1e-5)).all() and (lengths > 0.97 * eps).all()


def test_random_bits_are_uniform():
    noise = streams_of(IMAGES).uniform(IMAGES)
    assert (
        noise.abs().max() < 1 and noise.mean().abs() < 0.02 and noise.var() == pytest.approx(1 / 3, abs=0.02)
    )


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES * 4 - 2, LABELS, "unnormalised"),
        (IMAGES * torch.nan, LABELS, "must lie in"),
        ((IMAGES * 255).byte(), LABELS, "Divide by 255"),
        (IMAGES.permute(0, 2, 3, 1), LABELS, "must be shaped"),
        (IMAGES, LABELS[:2], "3 whole numbers"),
        (IMAGES, LABELS + 8, "classes are 0 to 9"),
    ],
)
def test_bad_tensors_are_refused_with_advice(images, labels, message):
    with pytest.raises(SpilloverError, match=message):
        craft(spillover.attack("fgsm"), tiny.cnn(), images, labels)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_crafting_works_where_gradients_are_off_and_forgives_rounding(mode):
    model = tiny.cnn().double()
    expected = craft(spillover.attack("fgsm"), model, IMAGES, LABELS)
    with mode():
        assert torch.equal(craft(spillover.attack("fgsm"), model, IMAGES - 3e-8, LABELS.tolist()), expected)


def test_a_model_trained_between_calls_is_prepared_again():
    model = tiny.cnn()
    loaded, attack = spillover.load_model(model), spillover.attack("fgsm")
    before = craft(attack, loaded, IMAGES, LABELS)
    model[0].weight.data.neg_()
    after = craft(attack, loaded, IMAGES, LABELS)
    assert not torch.equal(after, before) and torch.equal(after, craft(attack, model, IMAGES, LABELS))
