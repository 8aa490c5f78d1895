import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.stats
import tiny
import torch
from helpers import even_path, network_of, surrogate_of, with_path
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import spillover
from spillover import BackwardPath, LInf, SpilloverError
from spillover.core.progress import Progress
from spillover.core.tensors import to_levels
from spillover.data.images import Framing
from spillover.parts.losses import CrossEntropy
from spillover.parts.path_rules import RULES, knobs
from spillover.searching import driver
from spillover.searching.objective import Objective, Tally
from spillover.searching.selection import Finalist, choose, differ

IMAGES = tiny.pictures(24)


def objective_for(model, validators, memory=1e9, eps=16 / 255):
    network = network_of(model)
    space = knobs(network.sites, RULES, "ones")
    judges = [surrogate_of(network_of(validator)) for validator in validators]
    data = to_levels(IMAGES), tiny.predicted(validators[0], IMAGES.double()), ["image"] * len(IMAGES)
    return Objective(network, space, judges, data, LInf(eps), "fp32", memory), len(space)


def test_the_score_is_eq_9_averaged_over_validators():
    model, validators = tiny.cnn().double(), [tiny.cnn().double(), tiny.other_cnn().double()]
    objective, size = objective_for(model, validators, eps=3 / 255)
    attack = with_path("fgsm", even_path(objective.network.sites, 0.25), eps=3 / 255)
    adversarial = spillover.craft(attack, model, IMAGES.double(), objective.labels)
    wrong = [
        (tiny.predicted(validator, adversarial) != objective.labels).sum().item() for validator in validators
    ]

    assert wrong[0] != wrong[1]
    assert objective.tally(torch.full((size,), 0.25), range(24)).fooled == sum(wrong) / 2


@pytest.mark.parametrize(("memory", "forward_passes"), [(1e9, 1), (0, 3)])
def test_paths_replay_one_forward_pass_within_the_memory_budget(memory, forward_passes, monkeypatch):
    objective, size = objective_for(tiny.cnn().double(), [tiny.other_cnn().double()], memory)
    paths = torch.rand(3, size, generator=torch.Generator().manual_seed(0))
    fresh = [objective.tally(weights, range(6)) for weights in paths]
    program, calls = objective._program, []
    monkeypatch.setattr(objective, "_program", lambda *inputs: calls.append(1) or program(*inputs))

    assert [objective.tally(weights, range(6), keep=True) for weights in paths] == fresh
    assert len(calls) == forward_passes and len(set(fresh)) == 3


@pytest.mark.parametrize("build", [tiny.cnn, tiny.vit])
def test_the_slope_matches_finite_differences(build):
    validator = tiny.other_cnn().double()
    objective, size = objective_for(build().double(), [validator])
    images, labels, weights = (
        objective.levels[:3].double() / 255,
        objective.labels[:3],
        torch.full((size,), 0.3).double(),
    )

    def gradient_at(values):
        forward = objective._run_forward(objective._images(range(3)), range(3), values)
        return torch.autograd.grad(forward.loss, forward.images)[0]

    step = gradient_at(weights).sign().requires_grad_()
    (pull,) = torch.autograd.grad(
        CrossEntropy()(validator((images + 16 / 255 * step).clamp(0, 1)), labels).mean(), step
    )

    def relaxed(values):
        gradient = gradient_at(values)
        return (pull * (2 * gradient / gradient.abs().mean((1, 2, 3), keepdim=True)).tanh()).sum()

    nudges = 1e-7 * torch.eye(size).double()
    literal = torch.stack([(relaxed(weights + nudge) - relaxed(weights - nudge)) / 2e-7 for nudge in nudges])
    torch.testing.assert_close(objective.slope(weights, range(3)), literal, rtol=2e-3, atol=1e-6)


@given(st.integers(0, 200), st.integers(1, 199))
def test_the_chi_square_test_is_scipys(first, second):
    table = [[first, 200 - first], [second, 200 - second]]
    assert differ(first / 200, second / 200, 200) == (
        scipy.stats.chi2_contingency(table, correction=False)[0] >= 3.841
    )


def finalists(*scores):
    return [Finalist([index], Tally(100, fooled, loss), 0, 0) for index, (fooled, loss) in enumerate(scores)]


def test_loss_decides_only_among_paths_that_the_test_cannot_tell_apart():
    assert choose(finalists((10, 1), (80, 5), (76, 6), (40, 9))).weights == [2]
    assert choose(finalists((50, 1), (49, 9), (50, 1))).weights == [0]


@given(st.lists(st.tuples(st.integers(0, 100), st.floats(0, 9)), min_size=1))
def test_the_choice_never_scores_worse_than_the_unchanged_model(scores):
    assert choose(finalists(*scores)).tally.fooled >= scores[0][0]


class Killer(Progress):
    def __init__(self, after):
        self.left = after

    def advance(self, amount=1, detail=""):
        self.left -= "held out" in detail
        if not self.left:
            raise KeyboardInterrupt


@pytest.mark.parametrize(("algorithm", "after"), [("gradient", 9), ("tpe", 12), ("random", 5)])
def test_an_interrupted_search_resumes_to_the_same_path(algorithm, after, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_SECONDS_BETWEEN_SAVES", 0)
    inputs = tiny.cnn(), tiny.other_cnn(), IMAGES
    options = {"algorithm": algorithm, "evaluations": 96 if algorithm == "gradient" else 300}
    unbroken = spillover.search(*inputs, **options)
    with pytest.raises(KeyboardInterrupt):
        spillover.search(*inputs, **options, out=tmp_path / "path.json", progress=Killer(after))
    with pytest.raises(SpilloverError, match="seed was 0 and is now 1"):
        spillover.search(*inputs, **options, out=tmp_path / "path.json", seed=1)
    steps = Killer(-1)
    resumed = spillover.search(*inputs, **options, out=tmp_path / "path.json", progress=steps)

    assert resumed == unbroken == BackwardPath.load(tmp_path / "path.json")
    assert resumed.result["history"] == unbroken.result["history"]
    assert [file.name for file in tmp_path.iterdir()] == ["path.json"]
    assert algorithm != "gradient" or -1 - steps.left == 16 - after


def test_a_killed_command_resumes_and_a_finished_path_is_never_overwritten(data, tmp_path, command):
    out = tmp_path / "path.json"
    arguments = [
        "search",
        data / "images",
        "--surrogate",
        "tiny:cnn",
        "--validator",
        "tiny:other_cnn",
        "--size",
        32,
        "--out",
        out,
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "spillover", *map(str, arguments)], cwd=Path(__file__).parent
    )
    while process.poll() is None and not out.with_name("path.json.unfinished").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0 and not out.exists()

    assert command(*arguments)[0] == 0
    saved = out.read_bytes()
    assert command(*arguments)[0] == 0
    status, _, message = command(*arguments, "--space", "paper")
    assert status == 2 and "space was full and is now paper" in message and out.read_bytes() == saved


def test_a_search_that_finds_nothing_says_so_and_its_path_is_refused(data, tmp_path, command):
    out = tmp_path / "path.json"
    unfoolable = ["--surrogate", "tiny:cnn", "--validator", "tiny:blind", "--size", 32]
    status, output, _ = command("search", data / "images", *unfoolable, "--evaluations", 12, "--out", out)
    assert status == 0 and "found nothing" in output
    with pytest.raises(SpilloverError, match="changes nothing"):
        spillover.craft(spillover.attack(f"pas(path={out})"), tiny.cnn(), IMAGES[:1], [0])


def test_scoring_a_path_on_its_validator_is_not_black_box(data, tmp_path):
    found = spillover.search("tiny:cnn", "tiny:other_cnn", data / "images", size=32, evaluations=6)
    replace(found, weights={"branch.0": {"skip_grad": 0.5}}).save(tmp_path / "path.json")
    attack = spillover.attack(f"pas(path={tmp_path / 'path.json'})+mi+di")
    victims = ["tiny:cnn", "tiny:other_cnn", "tiny:vit"]
    summary = spillover.run(data / "images", "tiny:cnn", attack, victims, out=tmp_path / "run", size=32)

    roles = [(victim["role"], victim["black_box"]) for victim in summary["victims"]]
    assert roles == [("surrogate", False), ("validator", False), ("victim", True)]
    assert "validator: not black-box" in (tmp_path / "run/report.html").read_text()


def test_a_path_fits_other_weights_sizes_and_heads_but_no_other_architecture():
    path = even_path(network_of(tiny.cnn()).sites)
    assert path.bind(network_of(tiny.cnn(classes=3, seed=2), 48).sites).rules
    with pytest.raises(SpilloverError, match="another architecture"):
        path.bind(network_of(tiny.vit()).sites)
    with pytest.raises(SpilloverError, match=r"no place for soft_pool at branch\.0"):
        replace(path, weights={"branch.0": {"soft_pool": 1}}).bind(network_of(tiny.cnn()).sites)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade spillover"),
        ({"format_version": None}, "no format version"),
        ({"weights": {"branch.0": {"skip_grad": 1.5}}}, r"must lie in \[0, 1\]"),
        ({"weights": {"branch.0": {"skip_grad": float("nan")}}}, r"must lie in \[0, 1\]"),
        ({"weights": {"branch.0": {"skipgrad": 1}}}, "Did you mean 'skip_grad'"),
        ({"surrogate": 3}, "not a valid path file: surrogate"),
    ],
)
def test_a_damaged_path_file_is_refused(change, message, tmp_path):
    content = json.loads((Path(__file__).parent / "formats/path-1.json").read_text())
    (tmp_path / "path.json").write_text(json.dumps(content | change))
    with pytest.raises(SpilloverError, match=message):
        BackwardPath.load(tmp_path / "path.json")


def test_explain_attributes_the_logit_and_draws_both_forms(data, tmp_path):
    model, image = tiny.cnn(), data / "images/4.png"
    path = even_path(network_of(model).sites)
    plain, searched = spillover.explain(image, model, path, out=tmp_path / "figure.png", size=32).values()

    pixels = Framing((32, 32)).read_all([image])
    logits = model(torch.cat([pixels, 0 * pixels])).detach()
    rise = (logits[0] - logits[1])[logits[0].argmax()]
    assert plain.sum().item() == pytest.approx(rise.item(), rel=0.05)
    assert not torch.allclose(plain, searched) and Image.open(tmp_path / "figure.png").width > 1000
    with pytest.raises(SpilloverError, match="the image itself"):
        spillover.explain(image, model, out=image)
