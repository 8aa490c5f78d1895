"""CUDA and MPS. Each test is skipped where its device is missing. For CUDA, name this file to pytest."""

import pytest
import tiny
import torch
from helpers import (
    attacked,
    crafter_of,
    even_path,
    network_of,
    pool_like,
    streams_of,
    surrogate_of,
    with_path,
)
from torch.utils._python_dispatch import TorchDispatchMode

import spillover
from spillover.engine.loop import attack_batch
from spillover.graph.cuda import Replayed

IMAGES, LABELS = tiny.pictures(5), torch.arange(5)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
DEVICES = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


def on_cuda(attack, model, **options):
    return crafter_of(attack, model, 5, torch.device("cuda", 0), batch_size=3, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_agrees_with_the_cpu_and_leaves_the_model_there(device):
    model, attack = tiny.vit(), spillover.attack("mte", steps=2)
    result = spillover.craft(attack, model, IMAGES, LABELS, device=device, precision="fp32")
    assert result.is_cpu and next(model.parameters()).is_cpu
    assert (
        result == spillover.craft(attack, model, IMAGES, LABELS, device="cpu", precision="fp32")
    ).float().mean() > 0.85
    assert spillover.evaluate(model, IMAGES, result, LABELS, device=device) == spillover.evaluate(
        model, IMAGES, result, LABELS, device="cpu"
    )


@pytest.mark.parametrize("device", DEVICES)
def test_masks_are_drawn_on_the_device_per_image(device):
    bits = streams_of(IMAGES.to(device)).bits((100,))
    assert bits.device.type == device and not torch.equal(bits[0], bits[1])
    assert torch.equal(streams_of(IMAGES[2:3].to(device)).bits((100,)), bits[2:3])


@needs_cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("model", "spec"), [(tiny.vit, "fpr"), (tiny.cnn, "mi"), (tiny.cnn, "dhf+fia(samples=2)")]
)
def test_cuda_graphs_match_eager_execution(model, spec, precision):
    attack = with_path(spec, even_path(network_of(model()).sites), steps=3)
    replayed, eager = (on_cuda(attack, model(), precision=precision, compile=flag) for flag in (True, False))
    assert isinstance(replayed.surrogates[0].forward, Replayed), replayed.surrogates[0].notes
    assert (
        attacked(replayed, IMAGES, LABELS).adversarial == attacked(eager, IMAGES, LABELS).adversarial
    ).float().mean() > 0.8


@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
def test_the_loop_never_waits_for_the_device(compile):
    attack = with_path("fpr+di+pgd", even_path(network_of(tiny.vit()).sites))
    crafter = on_cuda(attack, tiny.vit(), precision="auto", compile=compile)
    clean, labels = IMAGES[:3].cuda(), LABELS[:3].cuda()
    streams = streams_of(clean)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = attack_batch(attack, crafter.surrogates, clean, labels, streams, lambda: pool_like(clean))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not outcome.broken.any()


class ForbidHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags), (
            function
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("spec", "gradients"),
    [("fpr+di+pgd", 2), ("pna+tgr+gns+bpa+dhf+ti+pi+sia(copies=1)+bsr(copies=1)+gra(samples=1)", 4)],
)
def test_the_loop_uses_no_operator_that_would_wait_for_a_device(spec, gradients):
    network = network_of(tiny.hybrid())
    attack = with_path(spec, even_path(network.sites), steps=2)
    surrogate = surrogate_of(network, *attack.refinements)
    with ForbidHostReads():
        outcome = attack_batch(
            attack, [surrogate], IMAGES, LABELS, streams_of(IMAGES), lambda: pool_like(IMAGES)
        )
    assert outcome.gradients_per_image == gradients
