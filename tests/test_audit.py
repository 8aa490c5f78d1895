"""Audits of tiny models: the sweep, the checks, the surrogates and the gate."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import CPU, contents, levels
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import spillover
from spillover import SpilloverError
from spillover.auditing import gate, sampling, settings
from spillover.auditing.selection import knows_classes
from spillover.core.statistics import Paired, wilson
from spillover.data.dataset import Item
from spillover.data.images import Framing
from spillover.models.fitted import fitted_head, headless, with_head
from spillover.parts import auto
from spillover.parts.reframing import Reframe

OWN = {"access": "transfer", "surrogate": "tiny:dimmer", "steps": 2, "limit": 40}


@pytest.fixture
def audit(class_folders, tmp_path):
    return lambda model, out="audit", data=class_folders, **options: spillover.audit(
        data, model, out=tmp_path / out, **OWN | options
    )


@pytest.fixture
def tiny_backbones(monkeypatch):
    """Named, so that they count as public: neither knows the classes."""
    monkeypatch.setattr(settings, "QUICK", settings.QUICK._replace(backbones=("tiny:cnn", "tiny:vit")))
    monkeypatch.setattr(settings, "THOROUGH", settings.THOROUGH._replace(backbones=("tiny:cnn", "tiny:vit")))
    monkeypatch.setattr("spillover.models.fitted._SMALL_STEPS", 30)


def test_the_folder_holds_each_images_worst_case_and_is_a_run(audit, tmp_path):
    result, folder = audit(tiny.Brightness()), tmp_path / "audit"

    rates = [row["success"] for row in result["budgets"]]
    assert [round(255 * row["eps"]) for row in result["budgets"]] == [2, 4, 8, 16]
    assert (
        rates == sorted(rates)
        and rates[0] < 0.2
        and rates[-1] > 0.7 > result["budgets"][-1]["noise"]["success"]
    )
    for row in csv.DictReader((folder / "samples.csv").open()):
        change = np.abs(levels(folder / row["adversarial"]) - levels(folder / row["clean"])).max()
        assert change <= round(255 * result["fooled_at"].get(row["source"], [16 / 255])[0])
    audited, again = spillover.evaluate_run(folder, "tiny:labeller")["victims"]
    assert audited["fooled"] == again["fooled"] == len(result["fooled_at"]) == result["budgets"][-1]["fooled"]
    assert result["passed"] and not list(folder.glob(".scoring*"))


def test_the_gate_sets_the_exit_status_and_can_change_without_new_work(class_folders, command, tmp_path):
    def run(model, out, *options):
        job = (
            "audit",
            class_folders,
            "--surrogate",
            "tiny:dimmer",
            "--steps",
            2,
            "--limit",
            40,
            "--queries",
            12,
        )
        return command(*job, "--model", f"tiny:{model}", "--out", tmp_path / out, *options)

    assert run("hardy", "old", "--max-success", "10%")[0] == 0
    made = (tmp_path / "old/summary.json").stat().st_mtime_ns
    status, printed, _ = run("hardy", "old", "--max-success", 0.02)
    assert status == 3 and "too few to decide" in printed and "raise --limit" in printed
    assert (tmp_path / "old/summary.json").stat().st_mtime_ns == made

    status, printed, _ = run("Brightness", "new", "--baseline", tmp_path / "old")
    assert status == 3 and "easier to fool than the baseline" in printed
    assert run("Brightness", "new", "--max-success", 0.2)[0] == 3
    assert run("hardy", "old", "--baseline", tmp_path / "new")[0] == 0
    assert run("hardy", "narrow", "--eps", "4/255", "--baseline", tmp_path / "new")[0] == 0
    for options in (("--max-success", 20), ("--baseline", tmp_path / "old", "--seed", 1), ("--eps", 16)):
        assert run("hardy", "bad", *options)[0] == 2 and not (tmp_path / "bad").exists()
    assert "other settings" in run("Brightness", "old")[2]


def test_a_baseline_from_another_recipe_is_refused_before_any_work(audit, tmp_path, monkeypatch):
    audit(tiny.Brightness(), "old")
    audit(tiny.Brightness(), "old-mi", attack="mi")
    for kind, tuning in auto.GENERAL.items():
        monkeypatch.setitem(auto.GENERAL, kind, replace(tuning, view=Reframe(shrink=0.4)))

    with pytest.raises(SpilloverError, match="the recipe has changed for auto on tiny:dimmer"):
        audit(tiny.Brightness(), "new", baseline=tmp_path / "old")
    assert not (tmp_path / "new").exists()
    assert audit(tiny.Brightness(), "new-mi", attack="mi", baseline=tmp_path / "old-mi")["passed"]


@given(st.integers(1, 500), st.floats(0, 1), st.floats(0, 1))
def test_only_an_upper_bound_within_the_limit_passes(images, share, most):
    fooled = round(share * images)
    low, high = wilson(fooled, images)
    score = {"success": fooled / images, "success_low": low, "success_high": high}
    assert (gate.judge_limit(score, images, most, "16/255")["outcome"] == "pass") == (high <= most)


@given(st.integers(0, 60), st.integers(1, 60), st.integers(0, 60))
def test_the_paired_test_is_mcnemars(gained, lost, same):
    paired = Paired(gained + lost + same, gained, lost)
    assert paired.p_rise == pytest.approx(
        stats.binomtest(gained, gained + lost, alternative="greater").pvalue
    )
    assert paired.interval[0] <= paired.difference <= paired.interval[1]


def stuck_in_training(images):
    return tiny.Brightness()(images - images.mean() + 0.5)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            tiny.Wrapped(tiny.Brightness(), after=lambda logits: logits[:, [0, 1, 2, 4, 3, 6, 5, 7, 8, 9]]),
            "another order.*'d' gets class 4",
        ),
        (tiny.Wrapped(tiny.Brightness(), before=lambda images: images / 255), r"preprocessing.*input=0-255"),
        (tiny.Wrapped(tiny.Brightness(), after=lambda logits: 0 * logits), "near chance"),
        (tiny.Wrapped(tiny.Brightness(), after=nn.functional.dropout), "differently each time"),
        (
            lambda images: tiny.labeller(images + 0.02 * torch.randn(len(images), 1, 1, 1)),
            "differently each time",
        ),
        (stuck_in_training, "training mode"),
        (tiny.three_classes(), "cannot be matched"),
    ],
)
def test_a_failed_check_is_an_invalid_audit_that_writes_nothing(audit, tmp_path, model, cause):
    with pytest.raises(SpilloverError, match=f"(?s)invalid.*{cause}"):
        audit(model, max_success=1)
    assert not (tmp_path / "audit").exists()


def test_a_module_left_in_training_mode_is_audited_in_evaluation_mode(audit):
    model = nn.Sequential(tiny.Brightness(), nn.Dropout()).train()
    assert audit(model)["fooled_at"] == audit(tiny.Brightness(), "plain")["fooled_at"] and model.training


def test_a_file_that_states_no_preprocessing_has_it_found(audit, tmp_path):
    model = tiny.Wrapped(tiny.Brightness(), lambda pixels: pixels.permute(0, 3, 1, 2) / 255).eval()
    torch.onnx.export(model, (torch.zeros(1, 32, 32, 3),), tmp_path / "model.onnx")
    result = audit(tmp_path / "model.onnx")
    assert result["model"].endswith("(input=0-255)")
    assert result["fooled_at"] == audit(tiny.Brightness(), "plain")["fooled_at"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_class_file_puts_the_classes_in_order(audit, tmp_path, encoding):
    def reverse(model):
        return tiny.Wrapped(model, after=lambda logits: logits.flip(1))

    (tmp_path / "classes.txt").write_text(" \r\n".join("jihgfedcba") + "\r\n\r\n", encoding)
    result = audit(
        reverse(tiny.Brightness()), surrogate=reverse(tiny.dimmer()), classes=tmp_path / "classes.txt"
    )
    assert result["budgets"][-1]["success"] > 0.7


def test_a_function_may_answer_with_the_folders_names(audit):
    by_name = audit(lambda images: ["abcdefghij"[label] for label in tiny.labeller(images)])
    assert by_name["fooled_at"] == audit("tiny:labeller", "numbers")["fooled_at"] != {}


def test_a_useless_surrogate_and_a_single_class_are_invalid(audit, class_folders, tmp_path):
    with pytest.raises(SpilloverError, match=r"invalid.*too few clean images"):
        audit(tiny.Brightness(), surrogate="tiny:cnn")
    with pytest.raises(SpilloverError, match=r"invalid.*same class"):
        audit(tiny.Brightness(), data=class_folders / "c")


def test_heads_are_fitted_on_other_images_than_those_audited(audit, class_folders, tiny_backbones, tmp_path):
    result = audit(
        tiny.Brightness(),
        surrogate=(),
        limit=30,
        eps="2/255",
        thorough=True,
        attack="auto",
        fit=class_folders,
    )
    assert json.loads((tmp_path / "audit/run.json").read_text())["data"]["spare"] == 90
    assert [trial["name"] for trial in result["trials"]] == [
        "auto on tiny:cnn with a fitted head",
        "auto on tiny:vit with a fitted head",
        "auto on all of them together",
        "Random noise",
    ]


@pytest.mark.parametrize("options", [{"ignore_labels": True}, {}])
def test_without_labels_or_enough_images_the_attack_is_label_free(
    audit, class_folders, tiny_backbones, tmp_path, options
):
    for file in sorted(class_folders.glob("*/[0-9].png")):
        (tmp_path / "few" / file.parent.name).mkdir(parents=True)
        shutil.copy(file, tmp_path / "few" / file.parent.name)
    result = audit(tiny.Brightness(), data=tmp_path / "few", surrogate=(), eps="2/255", **options)
    assert [trial["attack"] for trial in result["trials"]] == ["auto+fda", "auto+fda", "noise"]
    assert "label-free" in (page := (tmp_path / "audit/report.html").read_text())
    assert ("model-labelled" in page) == bool(options)


def test_a_backbones_own_head_is_not_trusted_for_agreeing_by_luck(class_folders):
    items = [Item(file.name, file) for file in sorted(class_folders.glob("*/?.png"))]
    backbone = spillover.load_model(tiny.Brightness())
    assert not knows_classes(backbone, items, torch.arange(10), Framing((32, 32)), CPU)


def test_a_fitted_head_keeps_its_backbones_architecture_and_leaves_it_alone():
    backbone, images = spillover.load_model(tiny.vit(), size=32), tiny.pictures(12)
    before, trunk = backbone.weights_hash(), headless(backbone, CPU)
    fitted = with_head(trunk, fitted_head(trunk.body(images), torch.arange(12) % 2, 2))
    assert (fitted(images).argmax(1) == torch.arange(12) % 2).float().mean() > 0.7
    assert spillover.sites(fitted).fingerprint() == spillover.sites(backbone).fingerprint()
    assert backbone.weights_hash() == before


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.integers(1, 80))
def test_the_sample_keeps_each_classes_share(labels, count):
    items = [Item(str(number), Path(), label) for number, label in enumerate(labels)]
    chosen = sampling.stratified({item.source: item for item in items}, 0)[:count]
    assert len(set(chosen)) == min(count, len(items))
    for label in set(labels):
        expected = len(chosen) * labels.count(label) / len(labels)
        assert abs(sum(item.label == label for item in chosen) - expected) < 3


def test_an_interrupted_audit_resumes_to_the_same_files(audit, tmp_path):
    class Stop(spillover.core.progress.Progress):
        def start(self, task, total=None, done=0):
            if "8/255" in task:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        audit("tiny:Brightness", progress=Stop())
    assert audit("tiny:Brightness") == audit("tiny:Brightness", "whole")
    assert contents(tmp_path / "audit/adversarial") == contents(tmp_path / "whole/adversarial")


@pytest.mark.parametrize("name", ["old.html", "old.md", "old.csv", "old.tex"])
def test_an_audit_of_the_first_format_opens(tmp_path, name):
    spillover.report(Path(__file__).parent / "formats/audit-1", out=tmp_path / name)
    assert "Someone without this model" in (tmp_path / name).read_text()


@pytest.mark.parametrize("squash", [lambda logit: logit, torch.sigmoid])
def test_a_one_logit_model_has_two_classes(audit, class_folders, tmp_path, squash):
    for name in "ef":
        shutil.copytree(class_folders / name, tmp_path / "two" / name)
    model = tiny.Wrapped(tiny.Brightness(), after=lambda logits: squash(logits[:, 5] - logits[:, 4]))
    surrogate = tiny.Wrapped(tiny.dimmer(), after=lambda logits: logits[:, 4:6])
    result = audit(model, data=tmp_path / "two", surrogate=surrogate)
    assert result["budgets"][0]["fooled"] == 0 and result["budgets"][-1]["fooled"] > 12


def test_swapped_numbered_folders_are_named_and_put_right_by_a_list_of_classes(
    audit, class_folders, tmp_path
):
    for name, number in (("e", "2"), ("f", "10")):
        shutil.copytree(class_folders / name, tmp_path / "two" / number)
    model, surrogate = (
        tiny.Wrapped(each, after=lambda logits: logits[:, [5, 4]])
        for each in (tiny.Brightness(), tiny.dimmer())
    )
    options = {"data": tmp_path / "two", "surrogate": surrogate}
    with pytest.raises(SpilloverError, match="another order"):
        audit(model, classes=["2", "10"], **options)
    assert audit(model, classes=["10", "2"], **options)["fooled_at"]
