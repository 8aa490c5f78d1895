"""The Python API speaks with one voice, and its examples run."""

import ast
import doctest
import inspect
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import tiny
import torch
import typer
from helpers import contents

import spillover
from spillover import SpilloverError
from spillover.cli.main import app
from spillover.core.options import RunOptions

FUNCTIONS = [name for name in spillover.__all__ if inspect.isfunction(getattr(spillover, name))]
GRID = """format_version = 1
title = "Mine"
models = { Mine = "model.py:build" }
columns = [{ name = "Other", victims = ["other.py:build"] }]
rows = [{ surrogates = ["Mine"], name = "MI", attacks = ["mi"] }]
"""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_explains_its_arguments_and_its_example_runs(
    name, class_folders, mine, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("images").symlink_to(class_folders)
    Path("grid.toml").write_text(GRID)
    for file, factory in (("model", "Brightness"), ("other", "dimmer"), ("cnn", "cnn")):
        Path(f"{file}.py").write_text(f"from tiny import {factory} as build\n")
    images, function = tiny.pictures(4), getattr(spillover, name)
    names = {"spillover": spillover, "images": images, "labels": tiny.labeller(images)}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
    assert all(f"  {each}: " in function.__doc__ for each in inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "name", ["run", "compare", "audit", "check", "search", "tune", "reproduce", "explain", "sites"]
)
def test_a_flag_is_a_keyword_with_the_same_default(name):
    keywords = inspect.signature(getattr(spillover, name)).parameters
    for flag in typer.main.get_command(app).commands[name].params:
        if flag.name in keywords and keywords[flag.name].default not in (None, (), inspect.Parameter.empty):
            assert flag.default == keywords[flag.name].default
    flags = {flag.name for flag in typer.main.get_command(app).commands[name].params}
    assert keywords.keys() - flags <= {"progress", "distributed"}


def test_a_mistyped_keyword_gets_its_nearest():
    assert "label_base" in {field.name for field in fields(RunOptions)}
    with pytest.raises(TypeError, match="Did you mean 'label_base'"):
        spillover.run("images", out="run", labelbase=1)


def test_an_attack_is_a_spec_or_an_object_everywhere(data, class_folders, tmp_path):
    images, built = tiny.pictures(2), spillover.attack("mi+di")
    assert torch.equal(*(spillover.craft(each, "tiny:cnn", images, [0, 1]) for each in ("mi+di", built)))
    for name, attack in (("spec", "mi+di"), ("object", built)):
        spillover.run(data, "tiny:dimmer", attack, out=tmp_path / name / "run")
        options = {"surrogate": tiny.dimmer(), "attack": attack, "limit": 20, "access": "transfer"}
        spillover.audit(class_folders, tiny.Brightness(), out=tmp_path / name / "audit", **options)
    for folder in ("run/adversarial", "audit/adversarial"):
        assert contents(tmp_path / "spec" / folder) == contents(tmp_path / "object" / folder)
    with pytest.raises(SpilloverError, match="already built; give eps"):
        spillover.run(data, "tiny:dimmer", built, out=tmp_path / "other", eps="8/255")


def test_errors_name_keywords_in_python_and_flags_in_a_shell(data, command, tmp_path):
    job = "craft", data, "--surrogate", "tiny:dimmer", "--label-base", 1, "--out", tmp_path / "run"
    assert "With --label-base 0 it" in command(*job)[2]
    with pytest.raises(SpilloverError, match="With label_base=0 it"):
        spillover.run(data, "tiny:dimmer", out=tmp_path / "run", label_base=1)


def test_a_report_needs_no_torch(tmp_path):
    script = "import sys, spillover; spillover.report(sys.argv[1:3], out=sys.argv[3])"
    script += "; assert 'torch' not in sys.modules"
    runs = [Path(__file__).parent / "formats" / name for name in ("run-1", "audit-1")]
    subprocess.run([sys.executable, "-c", script, *runs, tmp_path / "page.html"], check=True)


def test_no_function_takes_more_than_eight_parameters():
    trees = {file: ast.parse(file.read_text()) for file in Path(spillover.__file__).parent.rglob("*.py")}
    long = {
        f"{file.stem}.{node.name}"
        for file, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and len([each for each in (*node.args.args, *node.args.kwonlyargs) if each.arg != "self"]) > 8
    }
    assert long == {"classifier.__init__"}  # It is public, and its parameters are a model's settings.
