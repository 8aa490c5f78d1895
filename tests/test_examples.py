"""Audits of real models on real images."""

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
    monkeypatch.setattr("spillover.models.fitted._SMALL_STEPS", 200)
    EXAMPLE["prepare"](tmp_path, steps=1000, kept=2000)
    hardened = spillover.audit(tmp_path / "images", tmp_path / "hardened.onnx", out=tmp_path / "old")

    job = "audit", tmp_path / "images", "--model", tmp_path / "plain.onnx"
    status, printed, _ = command(*job, "--out", tmp_path / "new", "--baseline", tmp_path / "old")

    assert status == 3 and "easier to fool than the baseline" in printed
    plain = spillover.audit(tmp_path / "images", tmp_path / "plain.onnx", out=tmp_path / "new")
    before, now = (each["budgets"][-1] for each in (hardened, plain))
    assert now["success"] >= 3 * now["noise"]["success"] and now["success"] > 1.5 * before["success"]


def test_a_hugging_face_model_is_audited_with_the_public_surrogates_own_heads(tmp_path):
    result = spillover.audit(PHOTOS, "hf:microsoft/resnet-50", out=tmp_path / "audit", steps=2)
    assert [trial["name"] for trial in result["trials"][:2]] == [
        f"auto on {name}" for name in settings.QUICK.backbones
    ]
    assert result["budgets"][-1]["fooled"] > result["budgets"][-1]["noise"]["fooled"]
