"""Methods in a loose file, as the manual writes them."""

import json
import shlex
import sys
from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from helpers import contents

import spillover
from spillover.methods.recipe import METHODS
from spillover.reporting.commands import command as command_of
from spillover.store.results import Results


@pytest.mark.parametrize("name", ["contrast", "top-margin", "leaky", "shaken"])
def test_each_example_of_the_manual_acts_and_does_not_depend_on_its_batch(name, mine):
    spillover.import_methods(mine)
    model, images = spillover.load_model(tiny.cnn().double()), tiny.pictures(3).double()

    def crafted(spec, **options):
        return spillover.craft(spillover.attack(spec, steps=2), model, images, [0, 1, 2], **options)

    whole = crafted(name)
    assert not torch.equal(whole, crafted("mi")) and torch.equal(whole, crafted(name, batch_size=2))
    assert torch.equal(whole, crafted(name, seed=1)) == (name in ("top-margin", "leaky"))


@dataclass(frozen=True)
class Noisy:
    draw: object
    copies: int = 1

    def __call__(self, images, copy, batch):
        return images + 0.1 * self.draw(images)


@pytest.mark.parametrize(
    ("draw", "is_per_image"),
    [
        (torch.rand_like, True),
        (lambda images: torch.randn(images.shape), True),
        (lambda images: torch.randint(-3, 3, images.shape), True),
        (lambda images: torch.randint_like(images, high=3), True),
        (lambda images: torch.empty_like(images).uniform_(-1, 1), True),
        (lambda images: torch.rand(images.shape[2:]), False),
    ],
)
def test_torchs_own_draws_follow_the_seed_and_leave_the_generator_alone(draw, is_per_image):
    attack = replace(spillover.attack("mi", steps=2), transforms=(Noisy(draw),))
    model, images = spillover.load_model(tiny.cnn().double()), tiny.pictures(3).double()
    before = torch.get_rng_state()
    first, again, other, apart = (
        spillover.craft(attack, model, images, [0, 1, 2], **options)
        for options in ({}, {}, {"seed": 1}, {"batch_size": 1})
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(first, apart) == is_per_image and torch.equal(before, torch.get_rng_state())


def test_a_run_imports_records_and_notices_an_edit(mine, data, command, tmp_path):
    mine.write_text(mine.read_text() + "\nfrom tiny import dimmer as build\n")
    job = "craft", data, "--surrogate", f"{mine}:build", "--attack", "contrast", "--out", tmp_path / "run"
    assert "Unknown attack 'contrast'" in command(*job)[2]
    assert command(*job, "--import", mine)[0] == 0 == command(*job, "--import", mine)[0]
    assert f"--import {shlex.quote(str(mine))}" in command_of(Results.open(tmp_path / "run"))

    before = contents(tmp_path / "run")
    mine.write_text(mine.read_text().replace("0.5 + (images - 0.5)", "0.4 + (images - 0.4)"))
    assert "the code of contrast has changed" in command(*job, "--import", mine)[2]
    assert contents(tmp_path / "run") == before


def test_the_other_commands_import_too(mine, data, class_folders, command, tmp_path):
    def first_time(*arguments):
        METHODS.pop("contrast", None)
        return command(*arguments, "--import", mine)

    assert "contrast" in [each["name"] for each in json.loads(first_time("methods", "--json")[1])]
    models = "--model", "tiny:Brightness", "--surrogate", "tiny:dimmer", "--access", "transfer", "--limit", 10
    assert (
        first_time("audit", class_folders, *models, "--attack", "contrast", "--out", tmp_path / "a")[0] == 0
    )
    (tmp_path / "grid.toml").write_text(
        """format_version = 1
        title = "Mine"
        columns = [{ name = "V", victims = ["tiny:Brightness"] }]
        rows = [{ surrogates = ["tiny:dimmer"], name = "Mine", attacks = ["contrast"] }]"""
    )
    assert first_time("reproduce", tmp_path / "grid.toml", data, "--out", tmp_path / "grid")[0] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\ny = z\n", "mine.py, line 2, could not be imported (NameError"),
        ("def f(:\n", "SyntaxError"),
        ("raise SystemExit(0)\n", "SystemExit"),
        ("import spillover\n@spillover.method()\ndef mi(): pass\n", "already has a method named 'mi'"),
        (None, "does not exist"),
    ],
)
def test_a_bad_file_gets_one_message(text, cause, mine, command):
    mine.write_text(text) if text else mine.unlink()
    status, _, message = command("methods", "--import", mine)
    assert status == 2 and cause in message and len(message.splitlines()) == 1


def test_a_module_that_python_has_imported_is_not_run_twice(mine, monkeypatch):
    monkeypatch.syspath_prepend(mine.parent)
    module = __import__("mine")
    try:
        spillover.import_methods(mine)
    finally:
        del sys.modules["mine"]
    assert isinstance(spillover.attack("contrast").transforms[0], module.Contrast)
