"""Audits at each level of access: what they find, when they doubt themselves, and what they leave for CI."""

import json
import shutil
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
import torch
from helpers import contents, levels

import spillover
from spillover import SpilloverError
from spillover.auditing import settings, surrogates
from spillover.jobs.attempt import Attempt

QUICK = {"surrogate": "tiny:dimmer", "steps": 2, "limit": 30, "queries": 25}


@pytest.fixture
def audit(class_folders, tmp_path):
    return lambda model, out="audit", data=class_folders, **options: spillover.audit(
        data, model, out=tmp_path / out, **QUICK | options
    )


def secretly_fragile():
    """Like `hardy`, but a checkerboard that the surrogate ignores moves its first class."""
    board = (torch.arange(32)[:, None] + torch.arange(32)) % 2 * 2.0 - 1
    first = torch.eye(10)[0]

    def scores(images):
        return tiny.hardy()(images) + 4000 * first * (images[:, :, 12:] * board[12:]).mean((1, 2, 3))[:, None]

    return tiny.Wrapped(torch.nn.Identity(), after=scores)


def test_the_default_is_the_strongest_access_and_catches_what_transfer_misses(audit, tmp_path):
    assert audit(secretly_fragile(), "old", access="transfer", max_success=0.4)["passed"]
    result = audit(secretly_fragile(), max_success=0.4, min_accuracy=0.5)
    last = result["budgets"][-1]
    assert result["access"] == "weights" and [each["outcome"] for each in result["gate"]] == ["fail", "fail"]
    counts = [last["by_access"][level]["fooled"] for level in ("transfer", "queries", "weights")]
    assert counts == sorted(counts) and counts[-1] == last["fooled"] == 30
    assert (result["clean_accuracy"], last["robust_accuracy"], result["warnings"]) == (1, 0, [])
    page = (tmp_path / "audit/report.html").read_text()
    assert "Someone without" not in page and "What was not tested" in page
    assert json.loads((tmp_path / "audit/summary.json").read_text())["victims"][0]["weights_hash"] in page


def test_a_function_is_queried_within_its_allowance(audit):
    asked = []

    def model(images):
        asked.extend(map(bytes, (255 * images).round().byte().numpy()))
        return tiny.hardy()(images)

    audit(model, "transfer", eps="2/255", access="transfer")
    before = len(asked)
    result = audit(model, eps="2/255", min_accuracy=0.8)
    assert result["access"] == "queries" and result["passed"]
    assert 30 * 15 < len(asked) - 2 * before <= 30 * (25 - 3)
    with pytest.raises(SpilloverError, match="answers alone"):
        audit(model, "weights", access="weights")


def test_masked_gradients_are_flagged_and_cannot_pass(audit):
    result = audit("tiny:masking", max_success=1)
    texts = " ".join(each["text"] for each in result["warnings"] if each["kind"] == "masked-gradients")
    assert "gradient is zero" in texts and "attackers without them fool" in texts
    assert result["gate"][0]["outcome"] == "undecided" and result["budgets"][-1]["success"] > 0.7


def test_gradients_that_fail_without_a_bound_are_flagged(audit):
    def misleading(images):
        return (2 * images).detach() - images

    result = audit(tiny.Wrapped(tiny.hardy(), before=misleading), eps="2/255", max_success=1)
    assert "no bound" in result["warnings"][0]["text"] and not result["passed"]


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "l2", "eps": 4},
        {"targeted": True, "eps": "40/255"},
        {"defense": ["jpeg", "bit-depth(bits=6)"]},
    ],
)
def test_every_level_takes_a_norm_a_target_and_a_defence(options, audit, tmp_path):
    result = audit("tiny:Brightness", limit=20, **options)
    assert [*result["budgets"][-1]["by_access"]] == ["transfer", "queries", "weights"]
    assert result["trials"][-1]["fooled"][-1] > 0 and not result["warnings"]
    run = spillover.store.results.Results.open(tmp_path / "audit")
    assert sum(run.outcomes(run.summary["victims"][0]).values()) == result["budgets"][-1]["fooled"]
    for sample in run.samples:
        change = (levels(run.folder.path / sample.adversarial) - levels(run.folder.path / sample.clean)) / 255
        assert np.linalg.norm(change.ravel(), 2 if "norm" in options else np.inf) <= run.eps + 1e-6


def test_a_model_that_is_random_on_purpose_is_not_fooled_by_luck(audit):
    noisy = tiny.Wrapped(tiny.hardy(), after=lambda logits: logits + 14 * torch.randn_like(logits))
    with pytest.raises(SpilloverError, match="random=True"):
        audit(noisy)
    assert audit(noisy, random=True, eps="2/255", queries=60)["budgets"][-1]["success"] < 0.1


def test_a_finished_audit_takes_more_without_redoing_the_rest(audit, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "QUICK", settings.QUICK._replace(backbones=("tiny:cnn",)))
    options = {"surrogate": (), "attack": "mi"}
    audit("tiny:Brightness", eps="4/255", access="transfer", **options)
    with (
        patch.object(Attempt, "craft", autospec=True, side_effect=Attempt.craft) as craft,
        patch.object(surrogates, "fitted_head", side_effect=AssertionError),
    ):
        grown = audit("tiny:Brightness", **options)
    tasks = [call.args[1] for call in craft.call_args_list]
    assert any("head, at 8/255" in task for task in tasks) and not any(
        "head, at 4/255" in task for task in tasks
    )
    assert grown == audit("tiny:Brightness", "fresh", **options)
    assert contents(tmp_path / "audit/adversarial") == contents(tmp_path / "fresh/adversarial")

    spillover.evaluate_run(tmp_path / "audit", "tiny:dimmer")
    with pytest.raises(SpilloverError, match="other victims' scores"):
        audit("tiny:Brightness", eps="8/255", **options)


def test_a_class_that_always_falls_is_named(audit, tmp_path):
    def scores(images):
        logits = tiny.hardy()(images)
        return torch.cat([logits[:, :3], logits[:, 3:4] - 48, logits[:, 4:]], 1)

    result = audit(tiny.Wrapped(torch.nn.Identity(), after=scores))
    assert [each["label"] for each in result["classes"] if each["fooled"]] == [3]
    assert "these classes falls: d (3 of 3)" in (tmp_path / "audit/report.html").read_text()


def test_a_weak_attack_or_missing_labels_cannot_pass(audit, class_folders, tmp_path, monkeypatch):
    assert (
        audit("tiny:hardy", ignore_labels=True, surrogate="tiny:hardy", max_success=1)["gate"][0]["outcome"]
        == "undecided"
    )
    monkeypatch.setattr(settings, "QUICK", settings.QUICK._replace(backbones=("tiny:cnn",)))
    few = {"surrogate": (), "max_success": 1, "eps": "2/255"}
    assert audit("tiny:hardy", "few", access="transfer", **few)["warnings"][0]["kind"] == "weak-surrogates"
    assert audit("tiny:hardy", "few", **few)["passed"]


def test_a_surrogate_that_is_the_model_is_not_called_someone_without_it(audit, tmp_path):
    audit("tiny:dimmer", access="transfer")
    assert "Someone without" not in (tmp_path / "audit/report.html").read_text()


def test_ci_gets_a_configuration_json_junit_and_markdown(class_folders, command, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import tiny\ndef build():\n    print('Loading')\n    return tiny.hardy()\n"
    )
    (config := tmp_path / "audit.toml").write_text(
        f"model = '{tmp_path}/noisy.py:build'\nsurrogate = 'tiny:dimmer'\nlimit = 30\nqueries = 9\n"
        "size = 32\nmax-success = 0.5\nmin_accuracy = '99%'\neps = '16/255'\nskip-bad = true\n"
    )
    job = "audit", class_folders, "--config", config, "--out", tmp_path / "audit", "--json"
    status, printed, _ = command(*job, "--eps", "2/255")
    assert status == 3 and json.loads(printed) == json.loads((tmp_path / "audit/audit.json").read_text())
    assert len(json.loads(printed)["budgets"]) == 1
    suite = ElementTree.parse(tmp_path / "audit/junit.xml").getroot()
    assert [(case.get("name"), len(case)) for case in suite] == [
        ("checks", 0),
        ("max_success", 0),
        ("min_accuracy", 1),
    ]
    assert (tmp_path / "audit/summary.md").read_text().startswith("## The gate did not pass.")

    config.write_text("max-sucess = 0.5")
    status, _, message = command(*job)
    assert status == 2 and "Did you mean 'max-success'" in message


def test_check_validates_and_writes_nothing(class_folders, command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(class_folders, tmp_path / "images"))
    before = contents(tmp_path)
    status, printed, _ = command("check", ".", "--model", "tiny:labeller")
    assert status == 0 and "access 'queries'" in printed and "120 of 120" in printed
    assert command("check", ".", "--model", "tiny:cnn")[0] == 2 and contents(tmp_path) == before
