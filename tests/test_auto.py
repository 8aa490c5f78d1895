"""`auto`: its view, its choice of recipe, its budget, and the search for a recipe."""

import json
import math
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
import transformers
from helpers import CPU, attacked, crafter_of, network_of
from hypothesis import given
from hypothesis import strategies as st

import spillover
from spillover import SpilloverError
from spillover.core.budget import LInf
from spillover.core.progress import Progress
from spillover.core.streams import Streams
from spillover.models.fitted import NearestMean
from spillover.parts import auto
from spillover.parts.ensembles import TakeTurns
from spillover.parts.feature_mixing import DecayTwice
from spillover.parts.losses import CrossEntropy
from spillover.parts.path_rules import knobs
from spillover.parts.reframing import Reframe
from spillover.parts.transforms import NearClean
from spillover.parts.tuning import Edits, Tuning
from spillover.searching.moves import moves
from spillover.searching.objective import Objective, prepared_judges

IMAGES, LABELS = tiny.pictures(2), torch.arange(2)


@cache
def large_cnn():
    return network_of(tiny.cnn()).sighting._replace(side=224, image_side=224)


def adapted(spec, members=1, **options):
    attack = spillover.attack(spec, **options)
    return attack.refinements[0].adapt(attack, [large_cnn()] * members)[0]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLOVER_CACHE", str(tmp_path / "cache"))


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


def test_only_an_untargeted_attack_of_many_steps_rereads_the_clean_image():
    def rereads(spec="auto", **options):
        return any(isinstance(each.refinement, DecayTwice) for each in adapted(spec, **options).refinements)

    assert rereads() and rereads(norm="l2", eps=20)
    assert not rereads(targeted=True)
    assert not (rereads("auto(budget=3)") or rereads("auto(rereads=false)") or rereads("auto+fda"))


@pytest.mark.parametrize(("norm", "small", "large"), [("linf", "4/255", "8/255"), ("l2", 6, 12)])
def test_a_short_attack_damps_only_a_large_perturbation_in_either_norm(norm, small, large):
    assert NearClean(0.4) in adapted("auto(budget=3)", norm=norm, eps=large).transforms
    assert NearClean(0.4) not in adapted("auto(budget=3)", norm=norm, eps=small).transforms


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


def test_a_backbone_validates_through_a_head_fitted_on_the_search_images(data):
    recipe = spillover.tune("tiny:dimmer", "tiny:dimmer", data, images=2, evaluations=0, backbone="tiny:vit")
    assert [each.name for each in recipe.validators] == ["tiny:dimmer", "tiny:vit with a fitted head"]
    assert "--validator tiny:dimmer --backbone tiny:vit --images" in recipe.command

    features, labels = torch.eye(6) + 3, torch.tensor([4, 4, 0, 1, 2, 2])
    scores = NearestMean(features, labels, 7)(features)
    assert torch.equal(scores.argmax(1), labels) and not scores[:, [3, 5, 6]].any()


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


@pytest.mark.parametrize("tuning", auto.shipped(), ids=lambda tuning: tuning.surrogate.name)
def test_a_shipped_recipe_has_its_command_and_serves_other_weights_of_its_architecture(tuning):
    name = tuning.surrogate.name
    sighting = network_of(untrained(name), size=224).sighting
    # The two ResNet-50s are one architecture, which the longer search serves.
    serving = "resnet50.a1_in1k" if name == "hf:microsoft/resnet-50" else name
    (expected,) = (each for each in auto.shipped() if each.surrogate.name == serving)
    assert auto.recipe_for(sighting) == (expected, f"shipped for {serving}")
    own = sighting._replace(weights_hash=tuning.surrogate.weights_hash)
    assert auto.recipe_for(own) == (tuning, f"shipped for {name}")
    assert tuning.command.startswith(f"spillover tune nips-search --surrogate {name} ")
    assert set(tuning.edits.weights) <= {"*", *(site.name for site in sighting.sites.sites)}


def test_the_searchs_slope_through_a_view_is_the_literal_one():
    network, view = network_of(tiny.cnn().double()), Reframe(shrink=0.2, zoom=0.3)
    space, judge = knobs(network.sites, ["skip_grad"], "ones"), tiny.other_cnn().double()
    judges = prepared_judges([spillover.load_model(judge)], network, (3, 32, 32), 1, "fp32", 2)
    data = (255 * IMAGES).round().byte(), LABELS, "ab"
    weights = torch.tensor([0.3, 0.6], dtype=torch.float64)
    slope = Objective(
        network, space, judges, data, LInf(), "fp32", 0, replace(auto.GENERAL["other models"], view=view)
    ).slope(weights, [0, 1])

    def gradient_at(weights):
        model, images = tiny.cnn().double(), (data[0].double() / 255).requires_grad_()
        for block, weight in zip(model[4:6], weights.tolist(), strict=True):
            block.branch.register_forward_hook(lambda _, __, out, w=weight: (1 - w) * out + w * out.detach())
        seen = view.apply(images, Streams.for_images(images.detach(), 0, CPU).fractions(5))
        return torch.autograd.grad(CrossEntropy()(model(seen), LABELS).sum(), images)[0]

    def loss(weights):
        soft, base = (
            torch.tanh(2 * g / g.abs().mean((1, 2, 3), keepdim=True)) for g in (gradient_at(weights), start)
        )
        moved = data[0].double() / 255 + 16 / 255 * (start.sign() + soft - base)
        return CrossEntropy()(judge(moved.clamp(0, 1)), LABELS).mean().item()

    start = gradient_at(weights)
    literal = [(loss(weights + 1e-6 * unit) - loss(weights - 1e-6 * unit)) / 2e-6 for unit in torch.eye(2)]
    assert slope.tolist() == pytest.approx(literal, rel=0.1)


def test_every_setting_of_a_recipe_has_a_move():
    start = replace(auto.GENERAL["transformers"], edits=Edits(blocks=(0,), diversity=20, weights={"*": {}}))
    rivals = [rival for move in moves(network_of(tiny.vit()).sites) for rival in move(start)]
    for name in ("blocks", "diversity", "scale", "decay", "weights"):
        assert any(getattr(rival.edits, name) != getattr(start.edits, name) for rival in rivals)
    assert any(rival.view != start.view for rival in rivals) and any(
        rival.step != start.step for rival in rivals
    )


def test_a_tuned_recipe_resumes_is_cached_and_is_then_used(data, command, tmp_path):
    class Stop(Progress):
        def start(self, task, total=None, done=0):
            if task == "Racing the fitted path":
                raise KeyboardInterrupt

    options = {"images": 3, "evaluations": 12, "ignore_labels": True}
    with pytest.raises(KeyboardInterrupt):
        spillover.tune("tiny:vit", "tiny:cnn", data, **options, progress=Stop())
    resumed = spillover.tune("tiny:vit", "tiny:cnn", data, **options)
    job = (
        "tune",
        data,
        "--surrogate",
        "tiny:vit",
        "--validator",
        "tiny:cnn",
        "--images",
        3,
        "--evaluations",
        12,
    )
    assert command(*job, "--ignore-labels", "--out", tmp_path / "vit.json")[0] == 0
    assert Tuning.load(tmp_path / "vit.json") == resumed

    summary = spillover.run(data / "images", "tiny:vit", victim="tiny:cnn", out=tmp_path / "run")
    assert "searched on this machine" in (tmp_path / "run/run.json").read_text()
    assert summary["victims"][0]["role"] == "validator"
    with pytest.raises(SpilloverError, match="another architecture"):
        spillover.craft(spillover.attack(f"auto(recipe='{tmp_path}/vit.json')"), tiny.cnn(), IMAGES, LABELS)


def test_a_recipe_of_the_first_format_opens():
    assert Tuning.load(Path(__file__).parent / "formats/recipe-1.json").edits.weights
