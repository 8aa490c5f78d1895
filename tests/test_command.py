"""Whole jobs, through the command."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import scipy.stats
import tiny
import torch
from helpers import contents, levels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import spillover
from spillover.core.statistics import wilson
from spillover.store.run_folder import RunFolder

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(command, data, out):
    def go(*more, data=data, out=out, surrogate="tiny:Brightness", attack="mi", victim="tiny:Brightness"):
        models = ["--surrogate", surrogate, "--victim", victim]
        return command("run", data, *models, "--attack", attack, "--size", 32, "--out", out, *more)

    return go


def read(folder, name):
    text = (folder / name).read_text()
    return json.loads(text) if name.endswith(".json") else list(csv.DictReader(text.splitlines()))


def test_a_run_writes_the_documented_folder(run, out):
    status, output, _ = run()
    assert status == 0 and "8/8" in output and "100.0%" in output

    samples, summary = read(out, "samples.csv"), read(out, "summary.json")
    assert list(samples[0]) == ["source", "label", "clean", "adversarial"]
    assert [int(row["label"]) for row in samples] == list(range(1, 9))
    assert all(
        abs(levels(out / row["clean"]) - levels(out / row["adversarial"])).max() == 16 for row in samples
    )
    assert summary["gradients_per_image"] == 10 and summary["seconds_per_image"] > 0
    expected = {
        "images": 8,
        "clean_correct": 8,
        "fooled": 8,
        "success": 1,
        "success_high": 1,
        "error": 1,
        "defense": None,
    }
    assert expected.items() <= summary["victims"][0].items()
    assert len(read(out, "predictions.csv")) == 8 and read(out, "run.json")["format_version"] == 1
    assert "data:image/png" in (out / "report.html").read_text()


def test_noise_fools_nothing_and_costs_no_gradient(run, out):
    run(attack="noise")
    summary = read(out, "summary.json")
    assert (summary["gradients_per_image"], summary["victims"][0]["fooled"]) == (0, 0)


def test_only_the_target_counts_in_a_targeted_run(run, data, out):
    (data / "labels.csv").write_text("filename,label,targeted_label\n1.png,1,2\n2.png,2,9\n3.png,3,\n")
    run("--targeted")
    targets = [int(row["target"]) for row in read(out, "samples.csv")]
    assert targets[:2] == [2, 9] and targets[2] not in (3, 4)
    assert read(out, "summary.json")["victims"][0]["fooled"] == 1


@pytest.mark.parametrize(
    "option",
    [
        ("--eps", "8/255"),
        ("--steps", 2),
        ("--step-size", "1/255"),
        ("--seed", 1),
        ("--limit", 4),
        ("--size", 24),
        ("--resize", "crop"),
        ("--precision", "fp32"),
        ("--targeted",),
        ("--norm", "l2", "--eps", 1),
    ],
)
def test_every_option_is_recorded_and_a_change_of_it_is_refused(option, run, out, tmp_path):
    run()
    before = contents(out)
    status, _, message = run(*option)
    assert status == 2 and "other settings" in message and contents(out) == before
    assert run(*option, out=tmp_path / "other")[0] == 0
    assert read(tmp_path / "other", "run.json") != read(out, "run.json")


def test_changed_images_are_refused(run, data):
    run()
    Image.open(data / "images/1.png").rotate(90).save(data / "images/1.png")
    assert "data.hash was" in run()[2]


def test_the_same_command_resumes_and_redoes_only_what_is_missing(run, out):
    run("--batch-size", 2, attack="pgd")
    whole, files = contents(out / "adversarial"), sorted((out / "adversarial").iterdir())
    untouched = files[0].stat().st_mtime_ns
    for file in (files[5], out / "summary.json"):
        file.unlink()
    assert run(attack="pgd")[0] == 0
    assert contents(out / "adversarial") == whole and files[0].stat().st_mtime_ns == untouched
    assert len(read(out, "predictions.csv")) == 8


def test_a_resumed_run_keeps_its_recorded_precision(run, out):
    run()
    record = read(out, "run.json")
    record["prepared"][0]["plan"]["precision"] = "fp32"
    (out / "run.json").write_text(json.dumps(record))
    (out / "summary.json").unlink()
    assert run()[0] == 0 and read(out, "run.json") == record


def test_a_moved_run_takes_new_victims_and_keeps_the_old(command, data, out, tmp_path):
    command("craft", data, "--surrogate", "tiny:Brightness", "--attack", "mi", "--size", 32, "--out", out)
    moved = out.rename(tmp_path / "moved")
    shutil.rmtree(data)
    assert command("evaluate", moved, "--victim", "tiny:cnn")[0] == 0
    assert command("evaluate", moved, "--victim", "tiny:Brightness", "--victim", "tiny:cnn")[0] == 0
    assert [victim["name"] for victim in read(moved, "summary.json")["victims"]] == [
        "tiny:cnn",
        "tiny:Brightness",
    ]
    assert len(read(moved, "predictions.csv")) == 16


def test_unlabelled_images_take_the_surrogates_prediction_and_say_so(run, data, out):
    _, output, _ = run(data=data / "images")
    assert [int(row["label"]) for row in read(out, "samples.csv")] == list(range(1, 9))
    assert "model-labelled" in output and "model-labelled" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "more", "message"),
    [
        ({"surrogate": "resnet5O"}, (), "Unknown model 'resnet5O'. Did you mean 'resnet5"),
        ({"victim": "resnet18.a1_in2k"}, (), "Did you mean 'resnet18.a1_in1k'"),
        ({"victim": "torchvision:resnet81"}, (), "Did you mean 'resnet18'"),
        ({"victim": "tiny:cn"}, (), "Did you mean 'cnn'"),
        ({"victim": "tiny:three_classes"}, (), "has 3 classes, but the surrogate has 10"),
        ({"victim": "tiny:cnn"}, (), "near chance"),
        ({"attack": "fgms"}, (), "Did you mean 'fgsm'"),
        ({"attack": "fpr"}, (), "needs attention_map sites"),
        ({}, ("--label-base", 1), "near chance. With --label-base 0 it would get 8 right"),
        ({}, ("--eps", 16), "did you mean 16/255?"),
        ({}, ("--precision", "fp16"), "Unknown precision"),
        ({}, ("--device", "gpu"), "cannot be used"),
    ],
)
def test_bad_input_exits_with_one_message_and_writes_nothing(changes, more, message, run, out):
    status, output, error = run(*more, **changes)
    assert (status, output) == (2, "") and message in error and error.count("\n") == 1
    assert not out.exists()


def test_a_missing_folder_gets_its_nearest_neighbour(run, data):
    status, _, error = run(data=data.with_name("date"))
    assert status == 2 and f"Did you mean '{data}'" in error


def test_a_folder_of_other_files_is_never_written_to(run, data):
    before = contents(data)
    assert run(out=data)[0] == run(out=data / "labels.csv")[0] == 2
    assert contents(data) == before


def test_a_second_command_on_one_folder_is_refused(run, out):
    run()
    with RunFolder(out).locked():
        assert "Another spillover command" in run()[2]


def test_a_truncated_image_is_named_up_front_or_skipped(run, data, out):
    file = data / "images/5.png"
    file.write_bytes(file.read_bytes()[:200])
    status, _, error = run()
    assert status == 2 and "5.png" in error and "--skip-bad" in error and not out.exists()
    assert "Skipped as unreadable: 5.png" in run("--skip-bad")[1]
    assert len(read(out, "samples.csv")) == 7


def test_names_stay_text_and_outputs_never_collide(run, data, out):
    for name in ("+SUM(1).png", "+SUM(1).jpg", "!<img src=x onerror=a>[red].png"):
        Image.open(data / "images/1.png").save(data / "images" / name)
    run(data=data / "images")
    samples = read(out, "samples.csv")
    assert len({row["adversarial"] for row in samples}) == 11 and "'+SUM(1).png" in {
        row["source"] for row in samples
    }
    assert "<img src=x" not in (out / "report.html").read_text()
    assert "+SUM(1).png" in {sample.source for sample in RunFolder(out).read_samples()}


def test_a_run_folder_cannot_point_outside_itself(run, out):
    run()
    table = out / "samples.csv"
    table.write_text(table.read_text().replace("adversarial/000000", "../000000"))
    assert "outside" in run()[2]


def test_format_1_opens_whole_and_a_newer_one_is_refused(command, out):
    shutil.copytree(FORMATS / "run-1", out)
    before = read(out, "summary.json")["victims"], read(out, "predictions.csv")
    assert command("evaluate", out, "--victim", "tiny:vit")[0] == 0
    assert (read(out, "summary.json")["victims"][:-1], read(out, "predictions.csv")[:-2]) == before
    assert (
        spillover.attack(f"pas(path={FORMATS / 'path-1.json'})")
        .refinements[0]
        .bind(spillover.sites(tiny.cnn()))
        .rules
    )

    (out / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade spillover" in command("evaluate", out, "--victim", "tiny:vit")[2]


def test_methods_and_sites(command):
    assert {"fgsm", "fpr", "pas"} <= {
        method["name"] for method in json.loads(command("methods", "--json")[1])
    }
    status, output, _ = command("sites", "tiny:vit", "--size", 32, "--all")
    assert status == 0 and "attention_map.1" in output and "blocks.1.mlp" in output


def test_the_demo_fools_real_models(command, out):
    assert command("demo", "--out", out)[0] == 0
    victims = read(out, "summary.json")["victims"]
    assert sum(victim["fooled"] for victim in victims) >= 4 and all(victim["black_box"] for victim in victims)


def test_clean_errors_are_not_successes():
    images = (torch.tensor([0.15, 0.25, 0.35, 0.45])).view(-1, 1, 1, 1).expand(4, 3, 8, 8)
    adversarial = images + torch.tensor([0.1, 0, 0, 0.1]).view(-1, 1, 1, 1)
    score = spillover.evaluate(tiny.Brightness(), images, adversarial, [1, 2, 3, 9])
    assert (score.clean_correct, score.fooled, score.success, score.error) == (3, 1, 1 / 3, 0.5)
    assert spillover.evaluate(tiny.Brightness(), images, adversarial, [9] * 4).success is None


@given(st.integers(0, 500), st.integers(1, 500))
def test_the_interval_is_scipys(hits, more):
    expected = scipy.stats.binomtest(hits, hits + more).proportion_ci(method="wilson")
    assert wilson(hits, hits + more) == pytest.approx(tuple(expected))
