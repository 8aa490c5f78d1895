"""`auto`: its view, its choice of recipe, its tactics and its budget."""

import json
import math
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
import transformers
from helpers import attacked, crafter_of, network_of
from hypothesis import given
from hypothesis import strategies as st

import spillover
from spillover.parts import auto
from spillover.parts.ensembles import TakeTurns
from spillover.parts.feature_mixing import DecayTwice
from spillover.parts.reframing import Reframe, Resample
from spillover.parts.tactics import Setting, tactics_for
from spillover.parts.transforms import NearClean

IMAGES, LABELS = tiny.pictures(2), torch.arange(2)

pytestmark = pytest.mark.usefixtures("own_cache")


@cache
def large_cnn():
    return network_of(tiny.cnn()).sighting._replace(side=224, image_side=224)


def adapted(spec, members=1, **options):
    attack = spillover.attack(spec, **options)
    return attack.refinements[0].adapt(attack, [large_cnn()] * members)[0]


@given(st.lists(st.floats(0, 0.999), min_size=5, max_size=5))
def test_the_view_is_its_literal_map(draws):
    height, width = 9, 12
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    seen = Reframe(shrink=0.3, zoom=0.5, angle=20).apply(
        torch.stack([rows, columns])[None] + 1.0, np.array([draws])
    )[0]
    tall, wide, turn = 0.7 + 0.8 * draws[0], 0.7 + 0.8 * draws[1], math.radians(20 * (2 * draws[4] - 1))
    for row, column in ((0, 0), (4, 6), (8, 3), (2, 11)):
        down = row - (height - 1) / 2 - (draws[2] - 0.5) * (1 - tall) * height
        across = column - (width - 1) / 2 - (draws[3] - 0.5) * (1 - wide) * width
        y = (math.cos(turn) * down + math.sin(turn) * across) / tall + (height - 1) / 2
        x = (math.cos(turn) * across - math.sin(turn) * down) / wide + (width - 1) / 2
        if 0 <= y <= height - 1 and 0 <= x <= width - 1:
            assert seen[:, row, column].tolist() == pytest.approx([y + 1, x + 1], abs=1e-3)
        elif not (-0.6 < y < height - 0.4 and -0.6 < x < width - 0.4):
            assert not seen[:, row, column].any()


@given(st.integers(0, 999), st.sampled_from(["bilinear", "nearest"]), st.sampled_from([1.0, 0.7]))
def test_a_view_without_a_turn_is_the_limit_of_a_slight_one(seed, mode, resolution):
    draws, results = np.random.default_rng(seed).random((2, 5)), []
    for angle in (0, 1e-12):
        images = IMAGES[:, :, :20].double().requires_grad_()
        seen = Resample(shrink=0.4, zoom=0.5, angle=angle, resolution=resolution, mode=mode).apply(
            images, draws
        )
        results.append((seen, torch.autograd.grad(seen.square().sum(), images)))
    torch.testing.assert_close(*results)


def test_a_view_at_a_lower_resolution_is_the_image_resized():
    still = np.zeros((2, 5))
    resized = F.interpolate(IMAGES, 24, mode="bilinear")
    torch.testing.assert_close(Resample(shrink=0, resolution=0.75).apply(IMAGES, still), resized)
    copied = Resample(shrink=0, resolution=0.75, mode="nearest").apply(IMAGES, still)
    assert torch.isin(copied, IMAGES).all() and not torch.isin(resized, IMAGES).all()


@pytest.mark.parametrize(
    ("spec", "models", "side"),
    [
        ("auto", [tiny.cnn], 24),
        ("auto+admix(partners=1)", [tiny.cnn], 24),
        ("auto+fda", [tiny.cnn], 32),
        ("auto", [tiny.cnn, tiny.cnn], 32),
        ("auto", [tiny.vit], 32),
    ],
)
def test_a_recipe_shrinks_only_a_lone_surrogate_that_can_run_smaller(spec, models, side, tmp_path):
    replace(auto.GENERAL["small images"], resolution=0.75).save(file := tmp_path / "recipe.json")
    attack = spillover.attack(spec.replace("auto", f"auto(recipe='{file}', budget=2)"))
    crafter = crafter_of(attack, [model() for model in models], 2)
    assert {each.network.sites.input_side for each in crafter.surrogates} == {side}
    change = attacked(crafter, IMAGES, LABELS).adversarial - IMAGES
    assert (change != 0).float().mean() > 0.5


def test_its_loss_and_update_are_their_literal_versions():
    model, clean = tiny.cnn().double(), IMAGES.double()
    images = clean.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images) / 0.05, LABELS), images)
    red, green, blue = gradient.split(1, 1)
    literal = (clean + 16 / 255 * (gradient + 1.5 * (red + green + blue) / 3).sign()).clamp(0, 1)

    def crafted(spec):
        return spillover.craft(spillover.attack(spec), model, clean, LABELS)

    assert (
        crafted("fgsm+temper(temperature=0.05)+brightness(weight=1.5)") - literal
    ).abs().max() < 0.501 / 255
    assert (crafted("fgsm+brightness(weight=1.5)") - literal).abs().max() > 16 / 255


def test_another_loss_takes_the_place_of_its_own():
    for other in ("margin", "temper"):
        assert adapted(f"auto+{other}", targeted=True).loss == spillover.attack(other).loss
    assert adapted("auto", targeted=True).loss != adapted("auto").loss == spillover.attack("temper").loss


def test_more_steps_get_a_longer_memory_and_a_wider_view():
    def tactics(family, levels, *counts):
        return [tactics_for(Setting(family, False, levels / 255, steps)) for steps in counts]

    assert [each.momentum for each in tactics("CNNs", 4, 1, 30, 100)] == pytest.approx([0.9, 0.9, 0.97])
    views = [each.view for each in tactics("transformers", 16, 1, 2, 5, 10)]
    assert 0 < views[0] < views[1] < views[2] < views[3] == 1


def test_only_a_long_untargeted_attack_rereads_the_clean_image():
    def rereads(spec="auto(budget=20)", **options):
        refinements = adapted(spec, **{"eps": "4/255"} | options).refinements
        return any(isinstance(each.refinement, DecayTwice) for each in refinements)

    assert rereads() and rereads(norm="l2", eps=6) and rereads(eps="16/255")
    assert not (rereads(targeted=True) or rereads("auto"))
    assert not (rereads("auto(budget=20, rereads=false)") or rereads("auto(budget=20)+fda"))


@pytest.mark.parametrize(("norm", "small", "large"), [("linf", "4/255", "8/255"), ("l2", 6, 12)])
def test_a_short_attack_damps_a_large_perturbation_more_in_either_norm(norm, small, large):
    assert NearClean(0.4) in adapted("auto(budget=3)", norm=norm, eps=large).transforms
    assert NearClean(0.6) in adapted("auto(budget=3)", norm=norm, eps=small).transforms


@given(st.booleans(), st.integers(1, 64), st.integers(1, 300))
def test_every_setting_can_reach_its_budget_and_keeps_its_gradients(targeted, levels, gradients):
    attack = adapted(f"auto(budget={gradients})", eps=levels / 255, targeted=targeted)
    assert attack.steps * attack.copies == gradients
    assert attack.step_size <= attack.budget.eps <= attack.step_size * gradients * (1 + 1e-9)


def test_a_damped_perturbation_and_damped_features_are_their_literal_versions():
    model, clean, eps = tiny.cnn().double(), IMAGES.double(), 16 / 255
    decay, sites = DecayTwice(0.3), network_of(model).sites
    layers = [model.get_submodule(name) for name in decay.bind(sites).settings["layers"]]
    attack = spillover.attack("ifgsm", steps=3)
    attack = replace(attack, transforms=(NearClean(0.4),), refinements=(decay,))
    at_clean, images = {}, clean
    for layer in (literal := deepcopy((model, layers)))[1]:
        layer.register_forward_hook(
            lambda own, _, out: 0.3 * out + 0.7 * at_clean.setdefault(own, out.detach())
        )
    literal[0](clean)
    for _ in range(3):
        seen = (clean + 0.4 * (images - clean)).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(literal[0](seen), LABELS), seen)
        images = (images + eps / 3 * gradient.sign()).clamp(0, 1)

    assert len(at_clean) == 2
    assert (spillover.craft(attack, model, clean, LABELS) - images).abs().max() < 0.501 / 255


def test_surrogates_take_turns():
    asked, state = [], None

    def gradient_at(images, member):
        asked.append(member)

    gradient_at.members = 3
    for _ in range(5):
        _, state = TakeTurns()(gradient_at, IMAGES, state, None)
    assert asked == [0, 1, 2, 0, 1]
    assert (adapted("auto", 2).estimator, adapted("auto", 2).steps) == (TakeTurns(), 10)
    assert adapted("auto+ni", 2).steps == 5


@pytest.mark.parametrize(("budget", "members", "spent"), [(1, 1, 1), (7, 1, 7), (10, 2, 10), (50, 1, 50)])
def test_a_budget_is_spent_and_never_exceeded(budget, members, spent):
    models = [spillover.load_model(tiny.cnn())] * members
    result = attacked(crafter_of(spillover.attack(f"auto(budget={budget})"), models, 2), IMAGES, LABELS)
    assert (result.adversarial - IMAGES).abs().max() == pytest.approx(16 / 255)
    assert result.gradients.tolist() == [spent] * 2


def test_it_is_the_default_and_the_users_step_wins(data, command, tmp_path):
    job = "craft", data / "images", "--surrogate", "tiny:vit"
    assert "general, for small images. spillover tune" in command(*job, "--out", tmp_path / "default")[1]
    command(*job, "--steps", 3, "--step-size", "1/255", "--out", tmp_path / "own")
    default, own = (json.loads((tmp_path / name / "run.json").read_text()) for name in ("default", "own"))
    assert default["attack"]["name"] == "auto" and default["attack"]["step_size"] == 4 / 255
    assert default["prepared"][0]["refinements"][0]["recipe"] == "general, for small images"
    assert (own["attack"]["steps"], own["attack"]["step_size"]) == (3, 1 / 255)


def test_a_model_that_cannot_be_captured_still_runs_and_says_so(data, class_folders, command, tmp_path):
    weak, models = "weaker than auto", ("--surrogate", "tiny:uncapturable")
    assert weak in command("run", data, *models, "--victim", "tiny:dimmer", "--out", tmp_path / "run")[1]
    spillover.report(tmp_path / "run", out=tmp_path / "run/table.tex")
    assert all(
        weak in (tmp_path / "run" / name).read_text() for name in ("report.html", "summary.json", "table.tex")
    )

    gate = "--model", "tiny:hardy", "--max-success", 0.5, "--limit", 20, "--steps", 2, "--queries", 5
    status, printed, _ = command("audit", class_folders, *models, *gate, "--out", tmp_path / "audit")
    assert status == 3 and weak in printed and "did not pass" in printed


def untrained(name):
    if not name.startswith("hf:"):
        return timm.create_model(name, num_classes=3)
    config = transformers.AutoConfig.for_model("vit" if "vit" in name else "resnet")
    return transformers.AutoModelForImageClassification.from_config(config)


@pytest.mark.parametrize("name", sorted({tuning.surrogate.name for tuning in auto.shipped()}))
def test_a_shipped_recipe_has_its_command_and_serves_other_weights_of_its_architecture(name):
    sighting = network_of(untrained(name), size=224).sighting
    for tuning in (each for each in auto.shipped() if each.surrogate.name == name):
        setting = tuning.search.get("targeted", False), tuning.search["eps"], True
        assert auto.recipe_for(sighting, *setting)[0].fingerprint == tuning.fingerprint
        own = sighting._replace(weights_hash=tuning.surrogate.weights_hash)
        assert auto.recipe_for(own, *setting) == (tuning, f"shipped for {name}")
        assert tuning.command.startswith(f"spillover tune nips-search --surrogate {name} ")
        assert set(tuning.edits.weights) <= {"*", *(site.name for site in sighting.sites.sites)}


def test_the_goal_and_the_budget_choose_among_a_models_recipes():
    model = network_of(untrained("resnet50"), size=224).sighting

    def chosen(targeted, levels, may_shrink=True, side=224):
        tuning = auto.recipe_for(model._replace(side=side), targeted, levels / 255, may_shrink)[0]
        return tuning.search.get("targeted", False), round(255 * tuning.search["eps"])

    assert chosen(False, 2) == chosen(False, 5) == (False, 4)
    assert chosen(False, 12) == chosen(False, 32) == (False, 16)
    assert chosen(True, 4) == (True, 16)
    assert (False, 16) not in (chosen(False, 16, may_shrink=False), chosen(False, 16, side=128))
