"""The search for a recipe: its moves, its slope, and what it leaves behind."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import CPU, network_of, streams_of
from hypothesis import given
from hypothesis import strategies as st

import spillover
from spillover import SpilloverError
from spillover.core.progress import Progress
from spillover.models.fitted import NearestMean
from spillover.parts import auto
from spillover.parts.reframing import Reframe, Resample
from spillover.parts.tuning import Edits, Tuning
from spillover.searching.inputs import SearchInputs
from spillover.searching.moves import moves
from spillover.searching.objective import SearchImages
from spillover.searching.whole_attacks import STEPS, WholeAttacks, unfitted

IMAGES, LABELS = tiny.pictures(2), torch.arange(2)
EPS = 16 / 255

pytestmark = pytest.mark.usefixtures("own_cache")


def unit(values):
    return values / values.abs().mean((1, 2, 3), keepdim=True)


@pytest.mark.parametrize(("targeted", "resolution"), [(False, 1.0), (True, 0.75)])
def test_the_slope_of_a_whole_attack_is_the_literal_one(targeted, resolution):
    judge, data = tiny.other_cnn().double(), SearchImages((255 * IMAGES).round().byte(), LABELS, "ab")
    edits = Edits(weights={"*": {"skip_grad": 0.5}})
    recipe = Tuning(step=1, view=Reframe(shrink=0.2, zoom=0.3), edits=edits, resolution=resolution)
    attack = replace(spillover.attack("auto", targeted=targeted), refinements=(auto.Auto(tuning=recipe),))
    surrogate, validator = map(spillover.load_model, (tiny.cnn().double(), judge))
    inputs = SearchInputs(SimpleNamespace(device=CPU), surrogate, [validator], data)
    objective = WholeAttacks(inputs, attack, recipe.edits, 1, 2)
    skips = [place for place, knob in enumerate(objective.space) if knob.rule == "skip_grad"]
    weights = torch.zeros(len(objective.space), dtype=torch.float64)
    weights[skips] = start = torch.tensor([0.3, 0.6], dtype=torch.float64)
    slope = objective.slope(weights, [0, 1], seed=0)[skips]

    clean, view = data.levels.double() / 255, Resample(shrink=0.2, zoom=0.3, resolution=resolution)
    classes, sign = (1 - LABELS, -1) if targeted else (LABELS, 1)
    streams = streams_of(clean)
    draws = [streams.fractions(5) for _ in range(STEPS)]

    def gradient(model, images, temperature, seen=lambda images: images):
        images = images.clone().requires_grad_()
        loss = F.cross_entropy(model(seen(images)) / temperature, classes)
        return sign * torch.autograd.grad(loss, images)[0]

    def velocity(weights, points):
        model, total = tiny.cnn().double(), 0
        for block, weight in zip(model[4:6], weights.tolist(), strict=True):
            block.branch.register_forward_hook(lambda _, __, out, w=weight: (1 - w) * out + w * out.detach())
        for point, drawn in zip(points, draws, strict=False):
            found = gradient(model, point, 3, lambda images, drawn=drawn: view.apply(images, drawn))
            total = total + unit(found + 2 * found.mean(1, keepdim=True))
        return total

    points = [clean]
    for _ in range(STEPS):
        moved = points[-1] + EPS * velocity(start, points).sign()
        points.append(moved.clamp(clean - EPS, clean + EPS).clamp(0, 1))
    pull = unit(gradient(judge, points.pop(), 1.5))

    def gain(weights):
        found = velocity(weights, points)
        around = F.avg_pool2d(found.abs().mean(1, keepdim=True), 7, 1, 3, count_include_pad=False)
        return (torch.tanh(1.5 * found / (around + 1e-6)) * pull).mean().item()

    literal = [(gain(start + 1e-6 * each) - gain(start - 1e-6 * each)) / 2e-6 for each in torch.eye(2)]
    assert slope.tolist() == pytest.approx(literal, rel=1e-3)


@given(st.lists(st.integers(0, 9), min_size=2).filter(lambda labels: len({*labels}) > 1), st.integers(0, 99))
def test_a_target_is_another_of_the_images_classes(labels, seed):
    targets = SearchImages(None, torch.tensor(labels), ()).goal(True, seed).classes.tolist()
    assert all(target != label and target in labels for target, label in zip(targets, labels, strict=True))


def test_each_goal_and_budget_keeps_its_own_tuned_recipe(data):
    def tuned(**options):
        return spillover.tune("tiny:dimmer", "tiny:dimmer", data, images=2, evaluations=0, **options)

    plain, aimed = tuned(eps="4/255"), tuned(targeted=True, resolution=0.75)
    assert aimed.command.endswith("--targeted --resolution 0.75") and aimed.resolution == 0.75
    model = network_of("tiny:dimmer").sighting
    assert auto.recipe_for(model, False, 8 / 255, True) == (plain, "searched on this machine")
    assert auto.recipe_for(model, True, 4 / 255, True)[0] == aimed
    with pytest.raises(SpilloverError, match="runs only at its own size"):
        spillover.tune("tiny:vit", "tiny:cnn", data, images=2, resolution=0.75, ignore_labels=True)


def test_a_backbone_validates_through_a_head_fitted_on_the_search_images(data):
    recipe = spillover.tune("tiny:dimmer", "tiny:dimmer", data, images=2, evaluations=0, backbone="tiny:vit")
    assert [each.name for each in recipe.validators] == ["tiny:dimmer", "tiny:vit with a fitted head"]
    assert "--validator tiny:dimmer --backbone tiny:vit --images" in recipe.command

    features, labels = torch.eye(6) + 3, torch.tensor([4, 4, 0, 1, 2, 2])
    scores = NearestMean(features, labels, 7)(features)
    assert torch.equal(scores.argmax(1), labels) and not scores[:, [3, 5, 6]].any()


def test_a_fit_leaves_the_attention_cut_and_the_forward_edits():
    edits = replace(auto.GENERAL["transformers"].edits, blocks=(1,))
    assert unfitted(edits) == Edits(blocks=(1,), weights={"*": {"skip_attention": 1.0}})
    assert unfitted(auto.GENERAL["CNNs"].edits) == Edits(weights={})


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
