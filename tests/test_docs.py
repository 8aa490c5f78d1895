"""The manual's examples run, and its generated page is current."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import spillover
from spillover.auditing import settings
from spillover.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("[A-Z]*.md")), *sorted(ROOT.glob("docs/*.md"))]


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("name", ["methods", "api"])
def test_a_generated_page_is_current(name):
    script = runpy.run_path(ROOT / f"docs/{name}_page.py")
    assert script["page"]() == script["PAGE"].read_text()


def test_the_python_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(example("running.md"))
    names = runpy.run_path(tmp_path / "example.py")
    assert (
        names["score"].images == 2 and 7 < 255 * (names["adversarial"] - names["images"]).abs().max() < 8.01
    )


def test_the_peers_example_runs(tmp_path):
    (tmp_path / "example.py").write_text(example("coming-from.md"))
    names = runpy.run_path(tmp_path / "example.py")
    assert 7 < 255 * (names["adversarial"] - names["images"]).abs().max() < 8.01


def test_the_audit_example_runs(class_folders, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "QUICK", settings.QUICK._replace(backbones=("tiny:cnn",)))
    monkeypatch.chdir(tmp_path)
    Path("images").symlink_to(class_folders)
    Path("example.py").write_text(example("audit.md"))
    assert runpy.run_path("example.py")["result"]["gate"][0]["test"] == "max_success"


def test_the_grid_example_runs(data, tmp_path):
    (tmp_path / "mine.toml").write_text(example("reproducing.md", "toml"))
    use = {"RN50": "tiny:dimmer", "DN": "tiny:Brightness", "Swin": "tiny:labeller"}
    result = spillover.reproduce(tmp_path / "mine.toml", data, out=tmp_path / "out", use=use)
    assert all(cell["measured"]["error"] > 0.5 for row in result["rows"] for cell in row["cells"])


def test_every_command_in_the_manual_parses():
    blocks = (
        block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    )
    lines = [line for block in blocks for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("spillover ")]
    assert len(commands) > 15
    for name, *arguments in commands:
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        if isinstance(spec := given.get("attack"), str) and "path=" not in spec:
            spillover.attack(spec)


def test_a_method_from_another_package_joins_a_spec(data, tmp_path):
    (tmp_path / "jitter.py").write_text(example("adding-a-method.md"))
    installed = tmp_path / "jitter-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: jitter\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text("[spillover.methods]\njitter = jitter\n")
    job = "craft", data / "images", "--surrogate", "tiny:vit", "--attack", "fpr+contrast(copies=3)"
    subprocess.run(
        [sys.executable, "-m", "spillover", *job, "--out", tmp_path / "run"],
        cwd=ROOT / "tests",
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        check=True,
    )
    assert json.loads((tmp_path / "run/summary.json").read_text())["gradients_per_image"] == 30


def test_the_papers_specs_are_valid():
    table = (ROOT / "docs/method-notes.md").read_text().partition("| In the papers")[2].partition("\n\n")[0]
    assert len([spillover.attack(spec) for spec in re.findall(r"`([a-z].*?)`", table)]) == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
