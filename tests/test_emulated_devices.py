"""The faults that CUDA and MPS would bring out, on the CPU."""

import gc
import weakref
from contextlib import nullcontext
from unittest.mock import patch

import devices
import pytest
import tiny
import torch
from helpers import even_path, network_of, pool_like, streams_of, surrogate_of, with_path
from torch.utils._python_dispatch import TorchDispatchMode

import spillover
from spillover.core import numerics
from spillover.core.errors import OutOfMemoryError, WeakerAttackWarning
from spillover.engine.loop import attack_batch
from spillover.engine.memory import Batching
from spillover.graph import hardware
from spillover.graph.cuda import Replayed

IMAGES, LABELS = tiny.pictures(4), torch.arange(4)
PLAIN = {"device": "cpu", "precision": "fp32", "compile": False}
BACKENDS = torch.backends
CUDNN, ONEDNN = BACKENDS.cudnn, BACKENDS.mkldnn
SWITCHES = (BACKENDS, CUDNN, CUDNN.conv, CUDNN.rnn, BACKENDS.cuda.matmul, ONEDNN, ONEDNN.conv, ONEDNN.matmul)
CHEAP = {
    "dhf": "(gate=false)",
    "ops": "(noises=1, operators=30)",
    "llta": "(searches=1, rounds=1, tasks=1)",
    "l2t": "(pairs=20, samples=20)",
    "rap": "(rounds=1, start=0)",
    "ssa": "(copies=1)",
    "ila": "(guide_steps=1)",
    **dict.fromkeys(("bfa", "decowa", "emi"), "(samples=2)"),
}
# The backward kernels that torch 2.11 has for the CPU and for CUDA, but not for MPS.
NOT_ON_MPS = {"grid_sampler_2d_backward", "_upsample_bilinear2d_aa_backward"}


@pytest.fixture(autouse=True)
def torchs_own_operators():
    with devices.without_cpu_kernels():
        yield


def test_a_real_resnet_keeps_its_edits_under_tf32():
    image, attack = tiny.pictures(1, size=224), spillover.attack("auto", steps=1)
    expected = spillover.craft(attack, "resnet18.a1_in1k", image, [1], **PLAIN)
    with devices.tf32_products(), devices.TF32() as mode:
        assert torch.equal(spillover.craft(attack, "resnet18.a1_in1k", image, [1], **PLAIN), expected)
        assert mode.rounded == 0
        tiny.vit()(IMAGES)
    assert mode.rounded > 1


def readings():
    def read(get):
        try:
            return get()
        except RuntimeError:
            return "unreadable"

    older = read(lambda: BACKENDS.cudnn.allow_tf32), read(torch.get_float32_matmul_precision)
    around = torch.is_autocast_enabled("cpu"), torch.get_default_dtype()
    return [switch.fp32_precision for switch in SWITCHES], older, around


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
        lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
        lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
        lambda: torch.set_default_dtype(torch.bfloat16),
    ],
)
def test_the_callers_settings_change_no_result_and_come_back(choose):
    model, attack, seen = tiny.hybrid(), spillover.attack("auto", steps=2), []
    victim = tiny.Wrapped(tiny.hybrid(), after=lambda logits: seen.append(logits) or logits)

    def results():
        adversarial = spillover.craft(attack, model, IMAGES, LABELS, **PLAIN)
        spillover.evaluate(victim, IMAGES, adversarial, LABELS, device="cpu")
        return adversarial, seen[-1]

    expected, untouched = results(), readings()
    # The outer block puts torch back for the other tests.
    with numerics.true_fp32():
        BACKENDS.cudnn.allow_tf32 = True
        choose()
        try:
            with torch.autocast("cpu", torch.bfloat16), devices.TF32():
                before, found = readings(), results()
                assert readings() == before
        finally:
            BACKENDS.fp32_precision = "none"
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert readings() == untouched


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def resizing_model():
    return spillover.load_model(tiny.hybrid(), size=32)


@pytest.mark.parametrize("name", [each["name"] for each in spillover.list_methods()])
def test_no_method_needs_float64_or_a_kernel_that_mps_lacks(name, resizing_model, monkeypatch):
    asked = set()
    monkeypatch.setattr(numerics, "lacks_kernel", lambda device, operator: asked.add(operator) or True)
    attack = (
        with_path("mi", even_path(spillover.sites(resizing_model)), steps=1)
        if name == "pas"
        else spillover.attack(name + CHEAP.get(name, ""), steps=1)
    )
    models = [resizing_model] * (1 + (name in ("svre", "cwa")))
    with devices.NoFloat64(), Operators() as used:
        spillover.craft(attack, models, tiny.pictures(1, size=40), [0], **PLAIN)
    assert used.names & NOT_ON_MPS <= asked


def test_whole_jobs_need_no_float64(data, class_folders, tmp_path):
    with devices.NoFloat64():
        summary = spillover.run(
            data, "tiny:dimmer", victim="tiny:Brightness", defense="resize-pad", out=tmp_path / "run"
        )
        path = spillover.search("tiny:cnn", "tiny:other_cnn", data / "images", evaluations=6)
        audit = spillover.audit(
            class_folders,
            "tiny:Brightness",
            surrogate="tiny:dimmer",
            limit=20,
            queries=40,
            out=tmp_path / "audit",
        )
    assert summary["victims"][0]["fooled"] and path.result["evaluations"] and audit["fooled_at"]


def test_running_out_of_memory_at_any_stage_is_retried_or_named():
    model, attack = tiny.seeded(SmallestCnn)(), spillover.attack("auto", steps=1)

    def job(mode):
        with mode:
            adversarial = spillover.craft(attack, model, IMAGES, LABELS, **PLAIN)
            return adversarial, spillover.evaluate(model, IMAGES, adversarial, LABELS, device="cpu")

    expected, outcomes = job(counted := devices.RunsOut()), set()
    for at in range(1, counted.calls + 1):
        try:
            adversarial, score = job(devices.RunsOut(at))
        except OutOfMemoryError as error:
            assert "memory" in str(error) and "captured" not in str(error)
            outcomes.add("named")
        else:
            assert (adversarial == expected[0]).float().mean() > 0.99 and score == expected[1]
            outcomes.add("retried")
    assert outcomes == {"named", "retried"}


class SmallestCnn(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 10, 8, 8), torch.nn.ReLU(), torch.nn.Flatten())


def test_a_failed_batch_is_freed_before_the_retry():
    batching, held = Batching(2), []

    def work():
        if held:
            return held[0]()
        cycle = [torch.zeros(1)]
        cycle.append(cycle)
        held.append(weakref.ref(cycle[0]))
        raise RuntimeError("The compiler failed") from torch.OutOfMemoryError()

    gc.disable()
    try:
        assert batching.retry(work) is None and batching.size == 1
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "spec",
    [
        "fia(samples=3)",
        "naa(samples=3)",
        "vmi(samples=2)+mte",
        "dhf+si",
        "ftm(probability=0.5)+vdc+dem(ratios=[1.2, 1.5])",
    ],
)
def test_a_replayed_graph_may_reuse_its_buffers(spec):
    attack = spillover.attack(spec, steps=2)
    on_a_layer = [attack.loss] if hasattr(attack.loss, "bind") else []
    surrogate = surrogate_of(network_of(tiny.hybrid()), *attack.refinements, *on_a_layer)

    def crafted():
        return attack_batch(
            attack, [surrogate], IMAGES, LABELS, streams_of(IMAGES), lambda: pool_like(IMAGES)
        )

    expected, surrogate.forward = crafted().adversarial, Replayed(surrogate.forward)
    with (
        patch.object(torch.cuda, "make_graphed_callables", devices.graphed_with_one_buffer),
        patch.object(torch.cuda, "device", nullcontext),
    ):
        assert (crafted().adversarial == expected).float().mean() > 0.999


@pytest.mark.parametrize("name", ["auto", "cuda", torch.device("cuda")])
def test_each_rank_gets_its_own_gpu(name):
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 4),
        patch.object(torch, "empty") as made,
    ):
        hardware.choose_device(name, local_rank=2)
    assert made.call_args.kwargs["device"] == "cuda:2"


def test_craft_warns_when_a_model_gets_no_edits():
    with pytest.warns(WeakerAttackWarning, match="weaker than auto.*cannot be captured"):
        spillover.craft(spillover.attack("auto", steps=1), tiny.uncapturable(), IMAGES, LABELS)
