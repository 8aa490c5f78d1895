"""A prepared attack inside a training loop."""

import copy
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import nn

import spillover
from spillover import SpilloverError, WeakerAttackWarning


@pytest.mark.parametrize(("spec", "exports"), [("ifgsm", 0), ("sgm+ghost", 1)])
def test_each_call_attacks_the_model_as_it_is_now_and_leaves_it_alone(spec, exports):
    model, attack = tiny.cnn().double().train(), spillover.attack(spec, steps=2, eps="8/255", step_size=0.011)
    model[1].eval()
    optimiser, prepared = torch.optim.SGD(model.parameters(), 0.1), spillover.prepare(attack, model)
    modes, first = [each.training for each in model.modules()], copy.deepcopy(model)
    with patch("torch.export.export", side_effect=torch.export.export) as export:
        for size in (4, 1, 3):
            images, labels = tiny.pictures(size, size).double(), torch.arange(size)
            now = copy.deepcopy(model)
            gradients = [None if each.grad is None else each.grad.clone() for each in model.parameters()]
            adversarial = prepared(images, labels)
            torch.testing.assert_close(model.state_dict(), now.state_dict(), rtol=0, atol=0)
            torch.testing.assert_close([each.grad for each in model.parameters()], gradients, rtol=0, atol=0)
            F.cross_entropy(model(adversarial), labels).backward()
            optimiser.step()
    assert export.call_count == exports and modes == [each.training for each in model.modules()]
    assert all(each.requires_grad for each in model.parameters()) and not adversarial.requires_grad

    def afresh(other):
        again = spillover.prepare(attack, other)
        again.calls = 2
        return again(images, labels)

    assert torch.equal(adversarial, afresh(now)) and not torch.equal(adversarial, afresh(first))
    assert (adversarial - images).abs().max() <= 8 / 255 + 1e-12 and (
        255 * adversarial
    ).frac().median() > 0.01


def test_a_change_that_is_in_no_tensor_is_seen_too():
    power = [1]
    model = tiny.Wrapped(tiny.cnn(), before=lambda images: images ** power[0])
    attack, images = spillover.attack("sgm", steps=1), tiny.pictures(2)
    prepared = spillover.prepare(attack, model)
    before, power[0] = prepared(images, [0, 1]), 3
    after = prepared(images, [0, 1])
    assert torch.equal(after, spillover.prepare(attack, model)(images, [0, 1])) and not torch.equal(
        after, before
    )


def test_draws_are_fresh_for_each_call_and_follow_the_seed():
    model, images, state = tiny.cnn(), tiny.pictures(2), torch.get_rng_state()

    def calls(seed):
        prepared = spillover.prepare(spillover.attack("pgd", steps=1), model, seed=seed)
        return torch.stack([prepared(images, [0, 1]) for _ in range(2)])

    first = calls(0)
    assert not torch.equal(*first) and torch.equal(first, calls(0)) and not torch.equal(first, calls(1))
    assert torch.equal(state, torch.get_rng_state())


def test_the_callers_surroundings_and_wrappers_change_nothing():
    model, images, attack = tiny.cnn(), tiny.pictures(2), spillover.attack("mi", steps=2, targeted=True)
    plain = spillover.prepare(attack, model)(images, [0, 1], targets=[2, 3])
    with torch.inference_mode(), torch.autocast("cpu"):
        wrapped = spillover.prepare(attack, nn.DataParallel(model))
        assert torch.equal(wrapped(images.clone(), torch.tensor([0, 1]), targets=[2, 3]), plain)
    assert plain.is_contiguous() and F.cross_entropy(model(plain), torch.tensor([2, 3])) < F.cross_entropy(
        model(images), torch.tensor([2, 3])
    )
    halved = spillover.prepare(attack, model, precision="bf16")(images, [0, 1], targets=[2, 3])
    assert halved.dtype == torch.float32 and 0.7 < (halved == plain).float().mean() < 1
    with pytest.raises(SpilloverError, match="Give targets="):
        wrapped(images, [0, 1])


def test_a_broken_gradient_never_passes_in_silence():
    images, model = tiny.pictures(2), tiny.cnn()
    with pytest.raises(SpilloverError, match="all zero for 2 of 2 images"):
        spillover.prepare("fgsm", tiny.blind())(images, [0, 1])
    with pytest.warns(WeakerAttackWarning):
        assert torch.equal(spillover.prepare("fgsm", tiny.blind(), strict=False)(images, [0, 1]), images)
    prepared = spillover.prepare("fgsm", model)
    prepared(images, [0, 1])
    model[-1].weight.data[0, 0] = torch.nan
    with pytest.raises(SpilloverError, match="NaN"):
        prepared(images, [0, 1])


def test_the_manuals_loop_trains():
    page = (Path(__file__).parents[1] / "docs/training.md").read_text()
    model, images = tiny.cnn(), tiny.pictures(4)
    names = {"model": model, "loader": [(images, torch.arange(4))] * 2, "device": "cpu"}
    before = copy.deepcopy(model.state_dict())
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["attack"].calls == 2 and not torch.equal(before["0.weight"], model[0].weight)
