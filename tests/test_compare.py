"""From methods and models to a paper's table."""

import csv
import html
import json
import re
import shutil
import subprocess
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tiny
from helpers import contents
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats

import spillover
from spillover.comparing import shelf
from spillover.comparing.significance import holm, paired_p
from spillover.comparing.sweeps import attacks_of
from spillover.core.options import CompareOptions
from spillover.engine import network
from spillover.engine.crafter import Crafter
from spillover.engine.victim import Victim
from spillover.models import loaders
from spillover.reporting import paper_files
from spillover.store.comparisons import COMPARISON
from spillover.store.results import Results

SAVED = Path(__file__).parent / "formats/comparison-1.json"
# Four accurate models whose classes begin at slightly different brightnesses.
MODELS = """import tiny, torch
def shifted(by):
    model = tiny.Brightness()
    model.centres.data += by
    return model
a, b, c, d = (lambda by=by: shifted(by) for by in (-0.01, 0.005, 0.015, 0.02))
def branched():
    return tiny.Wrapped(tiny.dimmer(), before=lambda images: images + 0.001 * torch.relu(images - 0.5))
"""


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a tiny table."""
    monkeypatch.setattr(paper_files, "draw_costs", lambda result, file: file.write_bytes(b""))


@pytest.fixture
def models(tmp_path):
    (tmp_path / "zoo.py").write_text(MODELS)
    return {name: f"{tmp_path / 'zoo.py'}:{name}" for name in ("a", "b", "c", "d", "branched")}


def flags(**lists):
    return [word for name, values in lists.items() for value in values for word in (f"--{name}", value)]


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_loose_method_meets_three_baselines_and_a_new_victim_crafts_nothing(
    data, mine, models, command, tmp_path, no_plot
):
    out, victims = tmp_path / "table", ["tiny:dimmer", models["a"], models["b"], models["c"]]
    attacks = ["noise", "fgsm", "pgd", "contrast"]
    # These models see only brightness, so a second step could undo the first, as rounding decides.
    job = ["compare", data, "--import", mine, "--seeds", 3, "--eps", "12/255", "--steps", 1, "--out", out]
    job += flags(surrogate=["tiny:dimmer", "tiny:Brightness"], attack=attacks, victim=victims)
    with counting(loaders, "_load") as load, counting(Victim, "__call__") as ask:
        status, printed, errors = command(*job)

    assert status == 0 and "mean over 3 seeds" in printed, errors
    assert set(Counter(call.args[0] for call in load.call_args_list).values()) == {1}
    # Each victim sees the clean images once, and each of the 24 runs' adversarial ones.
    assert sum(len(call.args[1]) for call in ask.call_args_list) == 4 * (1 + 24) * 8
    rows = COMPARISON.read(out / "comparison.json")["rows"]
    assert [row["attack"] for row in rows] == attacks * 2
    assert [row["gradients_per_image"] for row in rows[:4]] == [0, 1, 1, 2]
    for row in rows:
        scored = [Results.open(out / run).summary["victims"] for run in row["runs"]]
        rates = np.array([[each["success"] for each in seed] for seed in scored])
        is_black_box = [cell["role"] == "victim" for cell in row["cells"]]
        assert is_black_box == [row["surrogate"] != "tiny:dimmer", True, True, True]
        for rate, seeds in zip(
            (*(cell["success"] for cell in row["cells"]), row["mean"]),
            (*rates.T, rates[:, is_black_box].mean(1)),
            strict=True,
        ):
            assert (rate["mean"], rate["deviation"]) == pytest.approx(
                (seeds.mean(), seeds.std(ddof=1)), abs=1e-9
            )
    assert (
        rows[1]["best"] and not rows[0]["best"] and rows[0]["p"] < 0.05 and rows[2]["mean"]["deviation"] > 0
    )

    with counting(Crafter, "__init__") as craft, counting(Victim, "__call__") as ask:
        printed = command(*job, "--victim", models["d"], "--format", "csv")[1]
    assert not craft.called and {call.args[0].model.name for call in ask.call_args_list} == {models["d"]}
    assert len(list(csv.DictReader(printed.splitlines()))) == 8 * (5 + 1)


def test_a_run_is_that_of_the_run_command_and_only_an_edited_method_is_redone(data, mine, tmp_path, no_plot):
    def table(*attacks):
        with counting(Crafter, "__init__") as craft, counting(Victim, "__call__") as ask:
            result = spillover.compare(
                data, "tiny:dimmer", attacks, "tiny:Brightness", out=data / "table", imports=mine, seed=4
            )
        asked = sum(len(call.args[1]) for call in ask.call_args_list)
        return result, [call.args[1].name for call in craft.call_args_list], asked

    result, crafted, asked = table("di", "contrast")
    assert (crafted, asked) == (["contrast", "di"], 24)
    spillover.run(data, "tiny:dimmer", "di", out=tmp_path / "alone", seed=4)
    run = data / "table" / result["rows"][0]["runs"][0]
    assert contents(run / "adversarial") == contents(tmp_path / "alone/adversarial")
    assert table("di", "contrast", "ti")[1:] == (["ti"], 8)
    mine.write_text(mine.read_text().replace("0.5 + (images - 0.5)", "0.4 + (images - 0.4)"))
    assert table("di", "contrast", "ti")[1:] == (["contrast"], 8)


@pytest.mark.parametrize("stopped", [(Crafter, "by_step"), (Victim, "__call__")])
def test_a_stopped_table_resumes(stopped, data, tmp_path, no_plot):
    def table(name):
        options = {"out": tmp_path / name, "seeds": 2, "batch_size": 4, "at_step": 1, "steps": 2}
        result = spillover.compare(data, "tiny:dimmer", "pgd", "tiny:Brightness", **options)
        images = {file: each for file, each in contents(tmp_path / name).items() if file.suffix == ".png"}
        return [row["cells"] for row in result["rows"]], images

    real, calls = getattr(*stopped), iter(range(3))

    def for_a_while(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with patch.object(*stopped, for_a_while), pytest.raises(KeyboardInterrupt):
        table("broken")
    assert table("broken") == table("whole")


def test_budgets_steps_targets_and_defences_make_their_own_tables_and_columns(data, tmp_path):
    options = {"norm": "l2", "targeted": True, "step_size": 1.5, "defense": "bit-depth(bits=7)", "limit": 4}
    models = "tiny:dimmer", ["ifgsm", "fgsm"], "tiny:Brightness"
    result = spillover.compare(
        data, *models, out=tmp_path / "t", eps=[1, "30"], at_step=2, all_images=True, **options
    )
    found = {(row["budget"]["eps"], row["step"], row["attack"]): row for row in result["rows"]}

    assert [*found][:3] == [(1, 2, "ifgsm"), (1, None, "ifgsm"), (1, None, "fgsm")] and len(found) == 6
    assert (tmp_path / "t/table.md").read_text().count("Targeted success (%) at L2") == 4
    assert [each["defense"] for each in result["columns"]] == [None, "bit-depth(bits=7)"]
    early, late = found[30, 2, "ifgsm"], found[30, None, "ifgsm"]
    assert early["gradients_per_image"] == 2 and early["seconds_per_image"] < late["seconds_per_image"]
    assert early["mean"]["mean"] == early["cells"][0]["success"]["mean"] > 0
    spillover.run(data, "tiny:dimmer", "ifgsm", models[2], out=tmp_path / "short", eps=30, steps=2, **options)
    assert contents(tmp_path / "short/adversarial") == contents(
        tmp_path / "t" / early["runs"][0] / "adversarial"
    )
    assert Image.open(tmp_path / "t/cost.png").size[0] > 500


def test_a_run_is_scored_at_chosen_steps_and_can_gain_one(data, command, tmp_path):
    job = "run", data, "--surrogate", "tiny:dimmer", "--attack", "mi", "--victim", "tiny:Brightness"
    command(*job, "--out", tmp_path / "run")
    stamps = [file.stat().st_mtime_ns for file in tmp_path.glob("run/adversarial/*")]
    printed = command(*job, "--out", tmp_path / "run", "--at-step", 1, "--at-step", 10)[1]

    assert "mi after step 1 on" in printed and printed.count("Report:") == 2
    assert stamps == [file.stat().st_mtime_ns for file in tmp_path.glob("run/adversarial/*")]
    early, late = (Results.open(tmp_path / name).summary for name in ("run/step-1", "run"))
    assert (early["victims"][0]["fooled"], late["victims"][0]["fooled"]) == (0, 8)
    assert early["measured_eps"] == 2 / 255


def test_a_surrogate_is_captured_once_and_a_method_that_misfits_it_is_left_out(
    data, mine, models, tmp_path, no_plot
):
    surrogates = [models["branched"], "tiny:dimmer"]
    with counting(network, "capture") as capture:
        result = spillover.compare(
            data,
            surrogates,
            "leaky",
            surrogates,
            out=tmp_path / "t",
            imports=mine,
            seeds=2,
            sweep="leaky.slope=0.1,1",
        )
    assert capture.call_count == 2
    assert [row["attack"] for row in result["rows"]] == ["leaky(slope=0.1)", "leaky(slope=1)"]
    assert "leaky(slope=1) has no row for tiny:dimmer: leaky needs activation" in " ".join(result["notes"])


def test_models_beyond_the_memory_limit_are_let_go(data, models, tmp_path, monkeypatch, no_plot):
    loaded, alive, load = [], [], loaders._load

    def watched(*arguments):
        alive.append(sum(each() is not None for each in loaded))
        loaded.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(shelf, "_KEPT_BYTES", 0)
    monkeypatch.setattr(shelf.gc, "collect", lambda *_: 0)
    monkeypatch.setattr(loaders, "_load", watched)
    names = list(models.values())
    result = spillover.compare(data, names[:2], "fgsm", names[2:], out=tmp_path / "t", seeds=2)
    assert len(loaded) == 2 * 5 and max(alive) == 0 and result["rows"][0]["mean"]["mean"] > 0.5


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--attack mii", "Did you mean 'mi'"),
        ("--attack fpr", "needs attention_map sites"),
        ("--victim tiny:three_classes", "has 3 classes"),
        ("--victim tiny:nothing", "Unknown factory"),
        ("--seeds 0", "at least one seed"),
        ("--seeds 99999999999", "the limit is 5,000"),
        ("--eps 8", "did you mean 8/255"),
        ("--at-step 11", "which is 10; got 11"),
        ("--sweep di.scale=1,2", "No attack's spec names di"),
        ("--sweep mi.momentun=1,2", "Did you mean 'momentum'"),
        ("--sweep momentum=1", "METHOD.OPTION=VALUES"),
        ("--sweep steps=1.5", "whole number"),
        ("--format pdf", "Unknown format"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(more, cause, data, command, tmp_path):
    job = "compare", data, "--surrogate", "tiny:dimmer", "--attack", "mi", "--victim", "tiny:Brightness"
    status, _, message = command(*job, *more.split(), "--out", tmp_path / "t")
    assert status == 2 and cause in message and not (tmp_path / "t").exists()


def test_names_and_folders_are_never_mixed_up(data, tmp_path, no_plot):
    def refused(cause, attack="mi", victim="tiny:Brightness", out=tmp_path / "t"):
        before = contents(tmp_path)
        with pytest.raises(spillover.SpilloverError, match=cause):
            spillover.compare(data, "tiny:dimmer", attack, victim, out=out)
        assert contents(tmp_path) == before

    refused("holds no comparison", out=data)
    refused("Two victims are named Brightness", victim=[tiny.Brightness(), tiny.dimmer()])
    refused("Two attacks are named mi", ["mi", replace(spillover.attack("mi"), steps=3)])
    spillover.compare(data, "tiny:dimmer", "mi", tiny.Brightness(), out=tmp_path / "t")
    refused("with other weights", ["fgsm", "mi"], tiny.dimmer())


def test_a_sweep_changes_only_the_specs_that_name_its_method():
    sweep = {"amd.blocks": [[0], [0, 1]], "steps": [5]}
    attacks = attacks_of(["mi", "amd(diversity=30)+di"], CompareOptions(sweep=sweep), 1)
    assert [each.name for each in attacks] == [
        "mi, steps=5",
        "amd(diversity=30, blocks=[0])+di, steps=5",
        "amd(diversity=30, blocks=[0, 1])+di, steps=5",
    ]
    expected = spillover.attack("amd(diversity=30, blocks=[0, 1])+di", steps=5)
    assert replace(attacks[2], name=expected.name) == expected


@given(st.integers(0, 400), st.integers(0, 400), st.integers(0, 9))
def test_for_one_victim_the_paired_test_is_mcnemars(gained, lost, same):
    differences = np.repeat([1, -1, 0], [gained, lost, same]) / 7
    expected = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    assert paired_p(differences) == pytest.approx(expected, abs=1e-9)


def test_a_sampled_test_agrees_with_every_case_listed():
    differences = np.random.default_rng(0).normal(0.4, 1, 17)
    signs = 1 - 2 * (np.arange(2**17)[:, None] >> np.arange(17) & 1)
    exact = (np.abs(signs @ differences) >= abs(differences.sum()) - 1e-9).mean()
    assert 0.02 < exact < 0.9 and paired_p(differences) == pytest.approx(exact, abs=0.01)
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A released record whose names would be code in one format or another."""
    name, folder = "=1+<script>|**x** $\\input{x}_&%#^~ [é] 猫", tmp_path_factory.mktemp("awkward")
    text = re.sub(
        r'("(?:surrogate|attack|victim)": ")', lambda key: key[1] + json.dumps(name)[1:-1], SAVED.read_text()
    )
    (folder / "comparison.json").write_text(text)
    paper_files.write_tables(COMPARISON.read(folder / "comparison.json") | {"notes": [f"a\n{name}"]}, folder)
    return name, folder


def test_each_format_marks_the_table_and_keeps_names_as_text(awkward):
    name, folder = awkward
    best = next(row for row in COMPARISON.read(SAVED)["rows"] if row["best"])["mean"]
    shown = f"{100 * best['mean']:.1f} ± {100 * best['deviation']:.1f}"
    markdown = MarkdownIt().enable("table").render((folder / "table.md").read_text())
    for page, bold in ((markdown, "strong"), ((folder / "table.html").read_text(), "b")):
        assert "<script" not in page and name in html.unescape(page) and f"<{bold}>{shown}</" in page
        assert re.search(r"\d\*</td>", page)
    lines = list(csv.DictReader((folder / "table.csv").read_text().splitlines()))
    assert all(line["attack"].startswith("'=") for line in lines)
    assert str(best["mean"]) in [line["success"] for line in lines if line["role"] == "mean"]
    latex = (folder / "table.tex").read_text()
    assert r"\input{x}" not in latex and rf"\textbf{{{shown}}}".replace("±", r"$\pm$") in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs pdflatex.")
@pytest.mark.parametrize("file", ["table", "paper"])
def test_the_latex_compiles_alone_and_in_a_paper(awkward, file):
    folder = awkward[1]
    (folder / "paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\typeout{AFTER}\end{document}"
    )
    log = subprocess.check_output(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file], cwd=folder
    )
    assert (folder / f"{file}.pdf").exists() and (
        b"AFTER" in log if file == "paper" else b"Overfull" not in log
    )
