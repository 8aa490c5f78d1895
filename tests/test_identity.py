"""An edit to what a model or a method computes is noticed, and nothing else is."""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from helpers import CPU, contents
from torch import nn

import spillover
from spillover import SpilloverError
from spillover.methods.description import describe
from spillover.parts import auto

MODEL = """import torch, tiny
from torch import nn
GAIN = 1.0
def helper(images): return images + 0.0
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.squash, self.shift = tiny.Brightness(), nn.ReLU(), torch.zeros(1)
    def forward(self, images):
        if images.min() > 0.99: return self.inner(images * 1)
        return GAIN * self.inner(self.squash(helper(images)) + self.shift)
def build(): return Net()
"""
METHOD = """from dataclasses import dataclass
SETTINGS = {"gain": 0.9}
def helper(images): return images + 0.0
@dataclass(frozen=True)
class View:
    copies: int = 1
    def __call__(self, images, copy, batch): return SETTINGS["gain"] * helper(images) * 1
UNRELATED = 5
"""


def identity(model):
    return spillover.load_model(model).describe((3, 32, 32), CPU)["identity"]


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [
        ("GAIN = 1.0", "GAIN = 2.0", True),
        ("images + 0.0", "images + 0.01", True),
        ("ReLU", "Tanh", True),
        ("zeros(1)", "ones(1)", True),
        ("images * 1", "images * 0", True),
        ("GAIN = 1.0", "# A comment.\n\nGAIN = 1.0\ndef unused(): pass", False),
    ],
)
def test_a_models_identity_covers_its_code(old, new, is_noticed, tmp_path):
    (tmp_path / "old.py").write_text(MODEL)
    (tmp_path / "new.py").write_text(MODEL.replace(old, new))
    assert (identity(f"{tmp_path}/old.py:build") != identity(f"{tmp_path}/new.py:build")) == is_noticed


def test_identity_covers_the_size_but_not_the_mode_or_the_process():
    noisy = tiny.Wrapped(nn.Sequential(tiny.vit(), nn.Dropout()), before=lambda x: x + torch.rand(1).item())
    assert identity(noisy.train()) == identity(noisy.eval())
    assert identity("tiny:cnn(size=16)") != identity("tiny:cnn")
    script = "import test_identity; print(test_identity.identity('tiny:uncapturable'))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True)
    assert printed.strip() == identity("tiny:uncapturable")


@pytest.mark.parametrize(
    ("old", "new", "is_noticed"),
    [("0.9", "0.8", True), ("+ 0.0", "- 0.0", True), ("* 1", "* 2", True), ("= 5", "= 6  # Six.", False)],
)
def test_a_methods_identity_covers_its_code(old, new, is_noticed, data, tmp_path):
    def attack(source):
        names = {"__name__": __name__}
        exec(source, names)
        return replace(spillover.attack("fgsm"), transforms=(names["View"](),))

    spillover.run(data, "tiny:dimmer", attack(METHOD), out=tmp_path / "run")
    assert "code" not in describe(spillover.attack("auto+fia"))
    if is_noticed:
        with pytest.raises(SpilloverError, match="the code of fgsm has changed"):
            spillover.run(data, "tiny:dimmer", attack(METHOD.replace(old, new)), out=tmp_path / "run")
    else:
        assert spillover.run(data, "tiny:dimmer", attack(METHOD.replace(old, new)), out=tmp_path / "run")


def test_every_job_refuses_the_results_of_other_code(data, class_folders, tmp_path):
    def jobs(source, file):
        (tmp_path / file).write_text(source)
        model = spillover.load_model(runpy.run_path(tmp_path / file)["build"](), name="mine")
        yield lambda: spillover.run(data, model, "fgsm", out=tmp_path / "surrogate")
        yield lambda: spillover.run(data, "tiny:dimmer", "fgsm", model, out=tmp_path / "victim")
        yield lambda: spillover.audit(
            class_folders, model, surrogate="tiny:dimmer", limit=20, queries=5, out=tmp_path / "audit"
        )
        yield lambda: spillover.search(
            "tiny:cnn", model, data / "images", evaluations=6, out=tmp_path / "path.json"
        )

    for job in jobs(MODEL, "old.py"):
        job()
    for job in jobs(MODEL.replace("GAIN = 1.0", "GAIN = 2.0"), "new.py"):
        with pytest.raises(SpilloverError, match="the code of mine has changed"):
            job()


def test_a_tuned_recipe_ends_with_its_release(monkeypatch):
    before = auto.cached_folder()
    monkeypatch.setattr(auto, "version", lambda name: "99")
    assert auto.cached_folder() != before


@pytest.mark.parametrize("weights", [None, "from a hub"])
def test_an_interrupted_run_without_identities_is_finished_or_refused(weights, data, tmp_path):
    model, out = spillover.load_model("tiny:dimmer").variant(weights=weights), tmp_path / "run"
    spillover.run(data, model, "mi", out=out)
    whole, record = contents(out / "adversarial"), json.loads((out / "run.json").read_text())
    del record["surrogates"][0]["identity"]
    (out / "run.json").write_text(json.dumps(record))
    (out / "summary.json").unlink()
    shutil.rmtree(out / "adversarial")
    if weights:
        spillover.run(data, model, "mi", out=out)
        assert contents(out / "adversarial") == whole
    else:
        before = contents(out)
        with pytest.raises(SpilloverError, match="did not record the code of tiny:dimmer"):
            spillover.run(data, model, "mi", out=out)
        assert contents(out) == before
