"""The attackers that use the victim itself."""

import io
import math

import numpy as np
import pytest
import tiny
import torch
from helpers import batch_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import spillover
from spillover import SpilloverError, WeakerAttackWarning
from spillover.attackers.proposals import Windows, _blur
from spillover.parts.white_box import ANY, CosineDecay, Inertia, RivalsLead

IMAGES = (80 + 96 * tiny.pictures(24, size=8)).round() / 255


@tiny.seeded
def linear(classes=5):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, classes, bias=False))


def centred(model):
    return tiny.Wrapped(model, before=lambda images: images - 0.5)


def attackable(model, labels, eps, norm="linf", targets=None):
    """For a linear model the best change for each class is known exactly."""
    weight = model.inner[1].weight.detach()
    leads = model(IMAGES) - model(IMAGES).gather(1, labels[:, None])
    lengths = (weight - weight[labels][:, None]).norm(p=1 if norm == "linf" else 2, dim=2)
    reach = leads + eps * lengths
    return (reach if targets is None else reach.gather(1, targets[:, None])).amax(1) > 0


def fooled(model, labels, judge=None, **options):
    result = spillover.attack_directly(model, IMAGES, labels, **{"eps": 2 / 255} | options)
    return tiny.predicted(judge or model, result.adversarial) != labels


@pytest.mark.parametrize("classes", [2, 3, 12])
def test_the_weights_fool_exactly_the_images_that_can_be_fooled(classes):
    model = centred(linear(classes))
    labels = tiny.predicted(model, IMAGES)
    expected = attackable(model, labels, 2 / 255)
    assert 0 < expected.sum() < len(labels) and torch.equal(fooled(model, labels), expected)


def test_the_weights_reach_a_target_and_keep_to_an_l2_budget():
    model = centred(linear(2))
    labels = tiny.predicted(model, IMAGES)
    assert torch.equal(fooled(model, labels, targets=1 - labels), attackable(model, labels, 2 / 255))
    found = fooled(model, labels, eps=0.15, norm="l2")
    assert (attackable(model, labels, 0.135, "l2") <= found).all() and found.any()
    assert (found <= attackable(model, labels, 0.15, "l2")).all()


def through_numpy(images):
    return torch.from_numpy(np.round(255 * images.numpy()) / 255)


@pytest.mark.parametrize(
    "mask",
    [
        {"before": lambda images: (255 * images).round() / 255},
        {"before": lambda images: (255 * images + 0.5).floor_() / 255},
        {"before": lambda images: (255 * images + 0.5) // 1 / 255},
        {"before": lambda images: (255 * images + 0.5).to(torch.uint8) / 255},
        {"before": through_numpy},
        {"after": lambda logits: 1000 * logits},
        {"after": lambda logits: (1e5 * logits).softmax(1)},
        {"after": lambda logits: (1e4 * logits).round()},
    ],
)
def test_masking_hides_nothing(mask):
    model = centred(linear())
    labels = tiny.predicted(model, IMAGES)
    assert torch.equal(
        fooled(tiny.Wrapped(model, **mask), labels, access="weights"), attackable(model, labels, 2 / 255)
    )


def jpeg(images):
    def round_trip(levels):
        content = io.BytesIO()
        Image.fromarray(levels).save(content, "JPEG", quality=95)
        return np.asarray(Image.open(content))

    levels = (255 * images).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.tensor(np.stack([*map(round_trip, levels)])).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("defense", ["jpeg", "bit-depth(bits=5)", "resize-pad", "inside", "noise"])
def test_the_weights_get_past_a_defence(defense):
    images, model = 0.4 + 0.1 * tiny.pictures(6), tiny.Brightness()
    own = {"inside": jpeg, "noise": lambda images: images + 0.01 * torch.randn(len(images), 1, 1, 1)}
    victim, spec = (tiny.Wrapped(model, own[defense]), None) if defense in own else (model, defense)
    adversarial = spillover.attack_directly(
        victim, images, [4] * 6, access="weights", eps=24 / 255, defense=spec or ()
    ).adversarial
    score = spillover.evaluate(victim, images, adversarial, [4] * 6, defense=spec, seed=9)
    assert score.fooled == score.clean_correct == 6


def test_where_a_gradient_cannot_be_bridged_queries_take_over():
    images = torch.full((4, 3, 8, 8), 115 / 255)
    with pytest.warns(WeakerAttackWarning, match="gradient is zero"):
        result = spillover.attack_directly(tiny.masking(), images, [4] * 4, access="weights", queries=200)
    assert 4 not in tiny.labeller(result.adversarial)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_onnx_file_is_attacked_through_its_weights(dynamic, tmp_path):
    model = centred(linear()).eval()
    free = {"dynamic_shapes": ({0: "batch"},)} if dynamic else {}
    torch.onnx.export(model, (IMAGES[:5],), tmp_path / "model.onnx", **free)
    labels = tiny.predicted(model, IMAGES)
    found = fooled(tmp_path / "model.onnx", labels, model, access="weights")
    assert torch.equal(found, attackable(model, labels, 2 / 255))


def test_a_function_has_no_weights():
    with pytest.raises(SpilloverError, match=r"answers alone.*access='queries'"):
        spillover.attack_directly(tiny.labeller, IMAGES, [4] * 24, access="weights")


@pytest.mark.parametrize("surrogate", [(), centred(linear(seed=0))])
def test_scores_find_most_of_what_the_weights_do(surrogate):
    model = centred(linear())
    labels = tiny.predicted(model, IMAGES)
    found = fooled(
        lambda images: model(images), labels, queries=10 if surrogate else 1000, surrogate=surrogate
    )
    assert found.sum() >= 0.75 * attackable(model, labels, 2 / 255).sum()


def test_labels_alone_beat_noise():
    images = (0.44 + 0.02 * tiny.pictures(6)).mul(255).round() / 255
    result = spillover.attack_directly(tiny.labeller, images, [4] * 6, eps=20 / 255, queries=400)
    noise = spillover.craft(spillover.attack("noise", eps=20 / 255), "tiny:dimmer", images, [4] * 6)
    assert tiny.labeller(noise) == [4] * 6 and tiny.labeller(result.adversarial).count(4) <= 1


@settings(max_examples=12)
@given(st.integers(1, 40), st.booleans(), st.booleans(), st.booleans(), st.sampled_from(["linf", "l2"]))
def test_queries_are_counted_and_never_exceeded(queries, gives_labels, is_guided, targeted, norm):
    model, asked = centred(linear()), []

    def victim(images):
        assert images.min() >= 0 and images.max() <= 1
        asked.append(len(images))
        return model(images).argmax(1) if gives_labels else model(images)

    images, eps = IMAGES[:3], 1 / 255 if norm == "linf" else 0.05
    labels = tiny.predicted(model, images)
    options = {
        "surrogate": [centred(linear(seed=1))] * is_guided,
        "targets": (labels + 1) % 5 if targeted else None,
    }
    result = spillover.attack_directly(victim, images, labels, eps=eps, norm=norm, queries=queries, **options)
    assert sum(asked) <= result.queries.sum() and result.queries.max() <= queries
    assert (result.adversarial - images).flatten(1).norm(
        p=math.inf if norm == "linf" else 2, dim=1
    ).max() <= eps + 1e-6
    assert torch.equal(result.adversarial, (255 * result.adversarial).round() / 255)


@pytest.mark.parametrize("access", ["queries", "weights"])
def test_an_images_result_ignores_its_batch_mates_and_the_callers_state(access):
    model, images = tiny.cnn().double(), tiny.pictures(4).double()
    labels, state = tiny.predicted(model, images), torch.get_rng_state()
    options = {"eps": 1 / 255, "access": access, "queries": 20}
    whole = spillover.attack_directly(model, images, labels, **options)
    alone = spillover.attack_directly(model, images[2:3], labels[2:3], **options)
    assert torch.equal(whole.adversarial[2:3], alone.adversarial) and whole.gradients[2] == alone.gradients
    assert torch.equal(state, torch.get_rng_state()) and all(each.grad is None for each in model.parameters())


def test_an_image_is_dropped_once_it_is_fooled():
    model = centred(linear())
    labels = tiny.predicted(model, IMAGES)
    spent, falls = (
        spillover.attack_directly(model, IMAGES, labels, eps=2 / 255).gradients,
        attackable(model, labels, 2 / 255),
    )
    assert spent[falls].median() == 2 and spent[~falls].min() >= 15 + 4 * 5


def test_the_parts_match_their_equations():
    logits, pairs = torch.tensor([[1.0, 4.0, 2.0]] * 2), torch.tensor([[1, 0], [1, ANY]])
    scaled = 3 * logits[0] / logits[0].std()
    literal = [scaled[0] - scaled[1], (scaled[0].exp() + scaled[2].exp()).log() - scaled[1]]
    torch.testing.assert_close(RivalsLead(3)(logits, pairs), torch.stack(literal))

    clean, direction = IMAGES[:1], tiny.pictures(1, 1, 8) - 0.5
    now, before = clean + 0.01, clean - 0.02
    batch = batch_of(clean, current=now, step_size=0.2, progress=0.5)
    torch.testing.assert_close(CosineDecay(0.1)(direction, None, batch)[0], 0.55 * direction)
    reached = batch.budget.project(now + 0.2 * direction, clean)
    expected = now + 0.75 * (reached - now) + 0.25 * (now - before)
    torch.testing.assert_close(now + 0.2 * Inertia()(direction, before, batch)[0], expected)


def test_the_linear_model_learns_as_a_gaussian_process_does():
    windows, change = Windows(spillover.LInf(), IMAGES[:1], 0, 0.3), tiny.pictures(1, 2, 8) - 0.5
    windows.learn(change, torch.tensor([0.7]), True)
    covariance = torch.kron(torch.eye(3) + 1 / 3, torch.kron(_blur(8), _blur(8)))
    seen = change.flatten()
    torch.testing.assert_close(
        windows.slope.flatten(), covariance @ seen * 0.7 / (2 * seen @ covariance @ seen)
    )
