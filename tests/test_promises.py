"""Promises that hold for every method, and for random combinations."""

import copy
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import attacked, contents, crafter_of, even_path, levels, network_of
from PIL import Image

import spillover
from spillover import SpilloverError, craft

METHODS = {method["name"]: method for method in spillover.list_methods()}
IMAGES, LABELS = tiny.pictures(5).double(), torch.arange(5)
CHEAP = {
    **dict.fromkeys(("vmi", "gra", "mef", "pgn", "fia", "naa", "bfa", "emi"), "(samples=2)"),
    **dict.fromkeys(("si", "sia", "bsr"), "(copies=2)"),
    "ssa": "(copies=1)",
    "decowa": "(samples=1)",
    "dem": "(ratios=[1.2, 1.5])",
    "l2t": "(pairs=2, samples=2)",
    "rap": "(rounds=1)",
    "ila": "(guide_steps=2)",
    "admix": "(partners=1, scales=2)",
    "ops": "(noises=2, operators=1)",
    "llta": "(searches=1, rounds=1, tasks=1)",
    "svre": "(rounds=3)",
    **dict.fromkeys(("cfm", "ftm"), "(probability=0.5)"),
}
FOR_ENSEMBLES = {"svre", "cwa"}
# These cost as much in each part of a run as in any other, so a short run shows their cost.
SHORTER = {
    "rap": 4,
    **dict.fromkeys(("s4st", "ftm", "tmdi", "ilpd", "l2t", "decowa", "ssa", "emi", "dem"), 1),
}


def spec_of(names, path):
    options = {**CHEAP, "pas": f"(path='{path}')"}
    return "+".join(name + options.get(name, "") for name in names.split("+"))


def random_combinations(count):
    stream, found = random.Random(0), []
    while len(found) < count:
        names = "+".join(stream.sample(sorted(METHODS), 4))
        with suppress(SpilloverError):
            spillover.attack(spec_of(names, Path(__file__).parent / "formats/path-1.json"), steps=3)
            found.append(names)
    return found


SPECS = [*METHODS, "pas+fpr+di+pgd", "fpr(foreign=true)", *random_combinations(10)]
REFINEMENTS = [name for name in METHODS if name == "pas" or spillover.attack(name).refinements]
REFINEMENTS.remove("auto")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    file = tmp_path_factory.mktemp("path") / "hybrid.json"
    even_path(network_of(tiny.hybrid()).sites).save(file)
    return lambda names, **options: spillover.attack(spec_of(names, file), **{"steps": 3, **options})


@pytest.fixture(scope="module")
def model():
    return spillover.load_model(tiny.hybrid().double(), size=32)


def surrogates(names, model):
    if FOR_ENSEMBLES.isdisjoint(names.split("+")):
        return model
    return [model, tiny.Wrapped(model, after=lambda logits: logits.roll(1, 1))]


@pytest.mark.parametrize("names", SPECS)
def test_an_image_ignores_batch_mates_batch_size_and_earlier_batches(names, build, model):
    attack, model = build(names), surrogates(names, model)
    together = craft(attack, model, IMAGES, LABELS)

    assert torch.equal(craft(attack, model, IMAGES.flip(0), LABELS.flip(0), batch_size=2).flip(0), together)
    assert torch.equal(craft(attack, model, IMAGES[3:4], LABELS[3:4]), together[3:4])


@pytest.mark.parametrize("names", SPECS)
def test_files_keep_the_budget_at_every_grey_level_and_repeat_with_the_seed(names, build, model, tmp_path):
    ramp = (np.arange(32 * 32 * 3) % 256).reshape(32, 32, 3).astype(np.uint8)
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    attack = build(names, eps=7.6 / 255)
    for out in ("first", "second"):
        spillover.run(tmp_path / "ramp.png", surrogates(names, model), attack, out=tmp_path / out, seed=3)

    (saved,) = (tmp_path / "first/adversarial").iterdir()
    assert np.abs(levels(saved) - ramp).max() == 7
    assert contents(tmp_path / "first/adversarial") == contents(tmp_path / "second/adversarial")


@pytest.fixture(scope="module")
def training():
    network = tiny.hybrid().train()
    return network, spillover.load_model(network), copy.deepcopy(network.state_dict())


@pytest.mark.parametrize("names", [names for names in SPECS if not {"pi", "pd", "fda"} & {*names.split("+")}])
def test_a_targeted_l2_attack_keeps_its_budget_and_leaves_the_caller_untouched(names, build, training):
    (network, model, weights), images = training, IMAGES.float()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    attack = build(names, norm="l2", eps=1.5, targeted=True)
    result = craft(attack, surrogates(names, model), images, LABELS, targets=LABELS + 1)

    lengths = (result - images).flatten(1).norm(dim=1)
    assert (lengths <= 1.5 + 1e-5).all() and (lengths > 0.5).all()
    assert torch.equal(result, (result * 255).round() / 255)
    assert torch.equal(images, IMAGES.float())
    assert all(module.training and not module._forward_hooks for module in network.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    assert all(torch.equal(value, weights[name]) for name, value in network.state_dict().items())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all() and random.getstate() == states[2]


@pytest.mark.parametrize("names", [name for name in METHODS if name not in ("mi", "fgsm")])
def test_every_method_differs_from_its_base(names, build, model):
    base = "ifgsm" if names == "pi" else "mi"
    # The same step and momentum on both sides, so that only the method's own parts differ.
    own = f"{names}+mi" if names in ("sgm", "iaa") else names
    results = (
        craft(build(each, step_size=4 / 255), surrogates(names, model), IMAGES, LABELS)
        for each in (own, base)
    )
    assert torch.ne(*results).flatten(1).any(1).sum() >= 4


@pytest.mark.parametrize(
    "names",
    [
        *("noise", "pgd", "di", "amd", "vmi", "gra", "mef", "pgn", "ops", "admix", "sia", "bsr", "ghost"),
        *("dhf", "cfm", "llta", "pna", "attention-dropout", "fia", "naa", "svre", "auto", "reframe"),
        *("s4st", "ssa", "ftm", "decowa", "att", "ilpd", "rap", "l2t", "dem", "tmdi"),
    ],
)
def test_the_seed_matters_to_random_methods(names, build, model):
    first, second = (
        craft(build(names), surrogates(names, model), IMAGES, LABELS, seed=seed) for seed in (0, 1)
    )
    assert not torch.equal(first, second)


@pytest.mark.parametrize("names", [*REFINEMENTS, "fia", "bfa", "ila"])
def test_a_refinement_with_nowhere_to_act_raises(names, build):
    with pytest.raises(SpilloverError, match=r"has none|another architecture"):
        craft(build(names), tiny.Brightness(), IMAGES, LABELS)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "pas"])
def test_the_listed_cost_is_what_the_engine_counts(name, model):
    attack, steps = spillover.attack(name, steps=SHORTER.get(name)), spillover.attack(name).steps
    crafter = crafter_of(attack, [model] * (1 + (name in FOR_ENSEMBLES)), 1)
    counted = attacked(crafter, IMAGES[:1], LABELS[:1]).gradients
    assert counted * steps == METHODS[name]["gradients"] * attack.steps


@pytest.fixture(scope="module", params=[0.0, torch.nan])
def faulty(request):
    """The gradient of a batch's fourth image is zero or NaN."""

    def spoil(images):
        return images * torch.where(torch.arange(images.shape[0]) == 3, request.param, 1).view(-1, 1, 1, 1)

    return spillover.load_model(tiny.Wrapped(tiny.hybrid().double(), before=spoil))


@pytest.mark.parametrize("names", [names for names in SPECS if names != "noise"])
def test_a_broken_gradient_is_an_error_that_names_the_image(names, faulty, build):
    with pytest.raises(SpilloverError, match=r"all zero for .*image 3"):
        craft(build(names, steps=2), surrogates(names, faulty), IMAGES, LABELS)


def test_a_model_that_gives_no_gradient_is_refused():
    with pytest.raises(SpilloverError, match="gradient"):
        craft(spillover.attack("mi"), tiny.Wrapped(tiny.cnn(), after=torch.Tensor.detach), IMAGES, LABELS)


def test_steps_that_round_away_are_an_error():
    with pytest.raises(SpilloverError, match="round away"):
        craft(spillover.attack("mi", step_size=1e-5), tiny.cnn(), IMAGES, LABELS)
