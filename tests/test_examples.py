"""Audits of real models on real images."""

import json
import runpy
from pathlib import Path

import pytest

import spillover
from spillover.auditing import settings
from spillover.data.images import PHOTOS

EXAMPLE = runpy.run_path(Path(__file__).parents[1] / "examples/fashion_mnist.py")


@pytest.mark.skipif(not EXAMPLE["SOURCE"].exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_fashion_mnist_audit_beats_noise_and_catches_a_swap(tmp_path, command, monkeypatch):
    # The pretrained backbones take most of the time, and add little on such small images.
    monkeypatch.setattr(settings, "QUICK", settings.QUICK._replace(backbones=("tiny:cnn",)))
    monkeypatch.setattr("spillover.models.fitted._SMALL_STEPS", 100)
    EXAMPLE["prepare"](tmp_path, steps=400, kept=500)
    options = {"eps": "8/255", "limit": 100, "queries": 10}
    hardened = spillover.audit(
        tmp_path / "images", tmp_path / "hardened.onnx", out=tmp_path / "old", **options
    )

    job = (
        "audit",
        tmp_path / "images",
        "--model",
        tmp_path / "plain.onnx",
        "--out",
        tmp_path / "new",
        "--json",
    )
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    status, printed, _ = command(*job, *flags, "--baseline", tmp_path / "old", "--max-success", 0.2)

    plain = json.loads(printed)
    assert status == 3 and [each["outcome"] for each in plain["gate"]] == ["fail", "fail"]
    before, now = (each["budgets"][-1] for each in (hardened, plain))
    assert now["success"] >= 3 * now["noise"]["success"] and now["success"] > 1.5 * before["success"]


def test_a_hugging_face_model_is_audited_with_the_public_surrogates_own_heads(tmp_path):
    result = spillover.audit(
        PHOTOS, "hf:microsoft/resnet-50", out=tmp_path / "audit", steps=2, access="transfer"
    )
    assert [trial["name"] for trial in result["trials"][:2]] == [
        f"auto on {name}" for name in settings.QUICK.backbones
    ]
    assert result["budgets"][-1]["fooled"] > result["budgets"][-1]["noise"]["fooled"]
