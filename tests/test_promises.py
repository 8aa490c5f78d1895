"""Promises that hold for every method."""

import copy
import random

import numpy as np
import pytest
import tiny
import torch
from helpers import contents, even_path, levels, logits_and_gradient, network_of, surrogate_of
from PIL import Image

import spillover
from spillover import SpilloverError, craft

NAMES = [method["name"] for method in spillover.list_methods()]
SPECS = [*NAMES, "pas+fpr+di+pgd"]
REFINEMENTS = ["amd", "mte", "fpr", "pas"]
IMAGES, LABELS = tiny.pictures(5).double(), torch.arange(5)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    file = tmp_path_factory.mktemp("path") / "vit.json"
    even_path(network_of(tiny.vit()).sites).save(file)
    return lambda spec, **options: spillover.attack(
        spec.replace("pas", f"pas(path={file})"), **{"steps": 3, **options}
    )


@pytest.mark.parametrize("spec", SPECS)
def test_an_image_ignores_batch_mates_batch_size_and_earlier_batches(spec, build):
    attack, model = build(spec), spillover.load_model(tiny.vit().double())
    together = craft(attack, model, IMAGES, LABELS)

    assert torch.equal(craft(attack, model, IMAGES.flip(0), LABELS.flip(0)).flip(0), together)
    assert torch.equal(craft(attack, model, IMAGES, LABELS, batch_size=2), together)
    assert torch.equal(craft(attack, model, IMAGES[3:4], LABELS[3:4]), together[3:4])


@pytest.mark.parametrize("spec", SPECS)
def test_files_keep_the_budget_at_every_grey_level_and_repeat_with_the_seed(spec, build, tmp_path):
    ramp = (np.arange(32 * 32 * 3) % 256).reshape(32, 32, 3).astype(np.uint8)
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    model = spillover.load_model(tiny.vit(), size=32)
    for out in ("first", "second"):
        spillover.run(tmp_path / "ramp.png", model, build(spec, eps=7.6 / 255), out=tmp_path / out, seed=3)

    (saved,) = (tmp_path / "first/adversarial").iterdir()
    assert np.abs(levels(saved) - ramp).max() == 7
    assert contents(tmp_path / "first/adversarial") == contents(tmp_path / "second/adversarial")


@pytest.mark.parametrize("spec", SPECS)
def test_a_targeted_l2_attack_keeps_its_budget_and_leaves_the_caller_untouched(spec, build):
    model = tiny.vit().train()
    weights, images = copy.deepcopy(model.state_dict()), IMAGES.float()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    result = craft(build(spec, norm="l2", eps=1.5, targeted=True), model, images, LABELS, targets=LABELS + 1)

    lengths = (result - images).flatten(1).norm(dim=1)
    assert (lengths <= 1.5 + 1e-5).all() and (lengths > 0.5).all()
    assert torch.equal(result, (result * 255).round() / 255)
    assert torch.equal(images, IMAGES.float())
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all() and random.getstate() == states[2]


@pytest.mark.parametrize("spec", ["noise", "pgd", "di", "amd", "fpr"])
def test_the_seed_matters_to_random_methods(spec, build):
    model = spillover.load_model(tiny.vit().double())
    first, second = (craft(build(spec), model, IMAGES, LABELS, seed=seed) for seed in (0, 1))
    assert not torch.equal(first, second)


def test_the_list_of_refinements_is_whole(build):
    assert {name for name in NAMES if build(name).refinements} == set(REFINEMENTS)


@pytest.mark.parametrize("spec", REFINEMENTS)
def test_every_refinement_changes_the_gradient_or_raises(spec, build):
    network = network_of(tiny.vit().double())
    _, plain = logits_and_gradient(surrogate_of(network), IMAGES)
    _, refined = logits_and_gradient(surrogate_of(network, *build(spec).refinements), IMAGES)
    assert (torch.cosine_similarity(plain.flatten(1), refined.flatten(1)) < 0.9999).all()

    with pytest.raises(SpilloverError, match=r"has none\. It has: 2 branch|another architecture"):
        craft(build(spec), tiny.cnn(), IMAGES, LABELS)


def zero_gradient_when_black(images):
    return images * (images.mean((1, 2, 3), keepdim=True) > 0.2)


def nan_gradient_when_black(images):
    return images * (images.mean((1, 2, 3), keepdim=True) - 0.2).sqrt()


@pytest.mark.parametrize("fault", [zero_gradient_when_black, nan_gradient_when_black])
@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec != "noise"])
def test_a_broken_gradient_is_an_error_that_names_the_image(spec, fault, build):
    images = IMAGES.clone()
    images[3] = 0
    with pytest.raises(SpilloverError, match=r"all zero for image 3\. "):
        craft(build(spec), tiny.Wrapped(tiny.vit().double(), before=fault), images, LABELS, batch_size=2)


def test_a_model_that_gives_no_gradient_is_refused():
    with pytest.raises(SpilloverError, match="gradient"):
        craft(spillover.attack("mi"), tiny.Wrapped(tiny.cnn(), after=torch.Tensor.detach), IMAGES, LABELS)


def test_steps_that_round_away_are_an_error():
    with pytest.raises(SpilloverError, match="round away"):
        craft(spillover.attack("mi", step_size=1e-5), tiny.cnn(), IMAGES, LABELS)
