"""Lower precision, packed kernels and compilation give the plain model's gradient, or step aside."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from helpers import (
    CPU,
    attacked,
    cosine,
    crafter_of,
    even_path,
    logits_and_gradient,
    network_of,
    surrogate_of,
    with_path,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import spillover
from spillover.core.sites import Window
from spillover.engine import plan as plans
from spillover.engine.plan import Plan, Workload
from spillover.engine.predictor import Predictor
from spillover.graph import fast_layers, hardware
from spillover.graph.hardware import Abilities, abilities
from spillover.graph.kernels import Int8Kernel, Kernel
from spillover.graph.layers import Layer, layer_of
from spillover.graph.precision import Lowering, lower
from spillover.models.preprocessing import Preprocessing

IMAGES, LABELS = tiny.pictures(5), torch.arange(5)


def needs(ability):
    if not getattr(abilities(CPU), ability):
        pytest.skip(f"this CPU lacks {ability}")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def crafter_for(spec, model, count=5, **options):
    return crafter_of(spillover.attack(spec, steps=2), model, count, **options)


@pytest.mark.parametrize(
    ("kernel", "ability", "tolerance"), [(Kernel, "packed", 1e-5), (Int8Kernel, "exact_int8", 0.04)]
)
@given(
    window=st.builds(Window, pairs(1, 5), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 2])),
    size=pairs(9, 14),
)
def test_packed_layers_match_torch_forward_backward_and_twice_backward(
    kernel, ability, tolerance, window, size
):
    needs(ability)
    generator = torch.Generator().manual_seed(0)
    layer = Layer(
        torch.randn(16, 8 // window.groups, *window.kernel, generator=generator), torch.ones(16), window
    )
    assume(fast_layers.supports(layer))
    values = torch.randn(2, 8, *size, generator=generator).requires_grad_()
    above = torch.randn(layer(values).shape, generator=generator).requires_grad_()
    results = []
    for function in (layer, fast_layers.FastLayer(layer, kernel, backward=True)):
        output = function(values)
        (gradient,) = torch.autograd.grad(output, values, above, create_graph=True)
        results.append((output, gradient, *torch.autograd.grad(gradient, above, values.detach())))
    for exact, fast in zip(*results, strict=True):
        assert (fast - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("model", [tiny.cnn, tiny.vit])
@pytest.mark.parametrize(
    ("precision", "ability", "least"),
    [("fp32", "packed", 0.99999), ("bf16", "packed_bf16", 0.95), ("int8", "exact_int8", 0.9)],
)
def test_each_precision_keeps_the_gradient_and_ignores_batch_mates(model, precision, ability, least):
    needs(ability)
    surrogate = surrogate_of(network_of(model()), plan=Plan(precision, captured=True))
    _, gradient = logits_and_gradient(surrogate, IMAGES)
    assert cosine(gradient, logits_and_gradient(model(), IMAGES)[1]) > least

    loud_mates = torch.cat([IMAGES[:1], 50 * IMAGES[1:]])
    assert torch.equal(logits_and_gradient(surrogate, loud_mates)[1][0], gradient[0])


@pytest.mark.parametrize(
    ("model", "spec", "precision"), [(tiny.cnn, "mi", "fp32"), (tiny.vit, "fpr", "int8")]
)
def test_compiled_blocks_match_eager_ones_and_a_short_batch_compiles_nothing(model, spec, precision):
    needs("exact_int8" if precision == "int8" else "packed")
    attack = spillover.attack(spec, steps=2)
    if spec == "mi":
        attack = with_path(spec, even_path(network_of(model()).sites), steps=2)
    compiled, eager = (
        crafter_of(attack, model(), 5, precision=precision, batch_size=3, compile=flag)
        for flag in (True, False)
    )
    assert compiled.surrogates[0].plan == Plan(precision, True, True), compiled.surrogates[0].notes

    with torch.compiler.set_stance("fail_on_recompile"):
        result = attacked(compiled, IMAGES, LABELS).adversarial
    assert (result == attacked(eager, IMAGES, LABELS).adversarial).float().mean() > (
        0.99 if precision == "fp32" else 0.85
    )


def run_command(data, out, *arguments, **environment):
    base = [
        sys.executable,
        "-m",
        "spillover",
        "craft",
        data / "images",
        "--surrogate",
        "tiny:vit",
        "--attack",
        "fpr",
    ]
    result = subprocess.run(
        [*base, "--size", "32", "--out", out, "--device", "cpu", *arguments],
        cwd=Path(__file__).parent,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return json.loads((out / "run.json").read_text())


def test_without_a_compiler_the_run_goes_on(data, tmp_path):
    missing = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    record = run_command(data, tmp_path / "run", "--compile", **missing)
    assert not record["prepared"][0]["plan"]["compiled"] and "did not run in compiled" in " ".join(
        record["notes"]
    )


@pytest.mark.parametrize(
    ("mask", "precision"),
    [
        ({"ONEDNN_MAX_CPU_ISA": "AVX2"}, "auto"),
        ({"ATEN_CPU_CAPABILITY": "default"}, "int8"),
        ({"ONEDNN_MAX_CPU_ISA": "SSE41"}, "int8"),
    ],
)
def test_with_fast_instructions_masked_off_the_run_is_in_fp32(mask, precision, data, tmp_path):
    assert run_command(data, tmp_path / "run", "--precision", precision, **mask)["precision"] == "fp32"


def test_int8_does_not_saturate_without_vnni():
    needs("exact_int8")
    script = (
        "import torch; from spillover.graph.kernels import Int8Kernel, Window; "
        "print(Int8Kernel(torch.ones(64, 64, 1, 1), Window((1, 1)))(torch.ones(1, 4, 4, 64)).min().item())"
    )
    masked = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=masked)) == pytest.approx(64)


def test_the_verdict_on_a_cpu_is_measured_once(monkeypatch):
    first = abilities.__wrapped__(CPU)
    monkeypatch.setattr(hardware, "_measure_cpu", lambda: pytest.fail("measured again"))
    assert abilities.__wrapped__(CPU) == first


def test_a_cpu_is_timed_on_one_thread_and_gets_its_threads_back(monkeypatch):
    def seconds():
        assert torch.get_num_threads() == 1
        return {"plain": 4, "fp32": 4, "bf16": float("inf"), "int8": 2}

    monkeypatch.setattr(hardware, "_best_seconds", seconds)
    torch.set_num_threads(2)
    try:
        assert hardware._measure_cpu() == Abilities(
            packed=True,
            exact_int8=True,
            fast_int8=True,
            wide_vectors=torch.backends.cpu.get_cpu_capability() == "AVX512",
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("machine", "width", "passes", "expected"),
    [
        (Abilities(True, True, True, False, True), 256, 10, Plan("int8", True)),
        (Abilities(True, True, True, False, True, True), 256, 1e9, Plan("int8", True, True)),
        (Abilities(True, False, True, False, True), 256, 1e9, Plan("int8", True)),
        (Abilities(True, True, True, False, True), 16, 10, Plan("fp32", True)),
        (Abilities(True, True, True, True, True), 256, 10, Plan("bf16", True)),
        (Abilities(True, True, True, True, True), 1024, 10, Plan("int8", True)),
        (Abilities(True, True, True, True, False), 1024, 10, Plan("bf16", True)),
        (Abilities(True), 1024, 1e9, Plan("fp32", True)),
    ],
)
def test_auto_follows_the_machine_the_model_and_the_job(machine, width, passes, expected, monkeypatch):
    monkeypatch.setattr(plans, "abilities", lambda device: machine)
    model = nn.Sequential(
        nn.Conv2d(3, width, 1, 16), nn.Conv2d(width, width, 1), nn.Flatten(), nn.Linear(4 * width, 2)
    )
    assert plans.candidates(Workload(CPU, passes, 1), network_of(model).graph, 0, "auto", None)[0] == expected


def test_a_faulty_kernel_is_caught_by_the_gradient_check(monkeypatch):
    needs("exact_int8")
    correct = Int8Kernel.__call__
    monkeypatch.setattr(Int8Kernel, "__call__", lambda *arguments: correct(*arguments).flip(3))
    (surrogate,) = crafter_for("mi", tiny.cnn(), precision="int8").surrogates
    assert surrogate.plan.precision != "int8" and "cosine" in surrogate.notes[0]


def test_the_head_stays_in_floating_point():
    needs("exact_int8")
    graph = lower(network_of(tiny.cnn()).graph, Lowering(torch.float32, packed=True, int8_from=0))
    kernels = [type(layer.adjoint.kernel) for node in graph.nodes if (layer := layer_of(node))]
    assert kernels == [Int8Kernel] * 5 + [Kernel]


def fits_two(images):
    if len(images) > 2:
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.")
    return images


def test_the_batch_halves_when_memory_runs_out_and_the_result_is_the_same():
    attack, model, images = spillover.attack("mi+di", steps=2), tiny.cnn().double(), IMAGES.double()
    cramped = tiny.Wrapped(model, before=fits_two)
    adversarial = spillover.craft(attack, cramped, images, LABELS, batch_size=8)
    assert torch.equal(adversarial, spillover.craft(attack, model, images, LABELS))
    assert spillover.evaluate(cramped, images, adversarial, LABELS) == spillover.evaluate(
        model, images, adversarial, LABELS
    )


@pytest.mark.parametrize(
    "model", [tiny.cnn, tiny.vit, lambda: tiny.Wrapped(tiny.cnn(), lambda x: x.view(len(x), -1).view_as(x))]
)
@pytest.mark.parametrize("count", [1, 10**12])
def test_victims_predict_as_a_plain_loop_does(model, count):
    images = tiny.pictures(40) * torch.linspace(0, 1, 40).view(-1, 1, 1, 1)
    predict = Predictor(spillover.load_model(model()), (3, 32, 32), count, CPU)
    assert torch.equal(predict(images), tiny.predicted(model(), images))


def test_help_and_methods_never_import_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules))"
    script += "; import spillover.__main__"
    for argument in ("--help", "methods"):
        output = subprocess.run(
            [sys.executable, "-c", script, argument], capture_output=True, text=True, check=True
        )
        assert output.stdout.endswith("False\n")


def test_a_prepared_victim_serves_another_preprocessing():
    model, other = spillover.load_model(tiny.cnn()), Preprocessing((0.1, 0.5, 0.9), (0.2, 0.3, 0.4), bgr=True)
    predict = Predictor(model, (3, 32, 32), 10**12, CPU)
    with torch.no_grad():
        torch.testing.assert_close(
            predict.with_preprocessing(other).outputs(IMAGES), model.variant(other)(IMAGES)
        )
        torch.testing.assert_close(predict.outputs(IMAGES), model(IMAGES))
