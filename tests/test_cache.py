"""A warm cache gives what a cold one does, and nothing changed or damaged is ever taken from it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from helpers import CPU, attacked, crafter_of, logits_and_gradient, network_of, surrogate_of
from torch import nn

import spillover
from spillover.engine import surrogate as surrogates
from spillover.graph import capture
from spillover.graph.compiler import compiled_code_kept
from spillover.graph.hardware import abilities
from spillover.models import cache_key
from spillover.store import cache

IMAGES = tiny.pictures(2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    abilities(CPU)
    monkeypatch.setenv("SPILLOVER_CACHE", str(tmp_path))
    return tmp_path / "prepared"


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.fixture
def traces(monkeypatch):
    return counted(monkeypatch, capture, "trace")


def small(after=lambda logits: logits):
    layers = tiny.seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.LeakyReLU(0.1), nn.Flatten()))()
    return tiny.Wrapped(layers, after=after)


def test_a_warm_run_neither_traces_nor_checks_and_gives_the_same(traces, monkeypatch):
    monkeypatch.setattr(surrogates, "_WORTH_KEEPING", 0)
    probes, attack = counted(monkeypatch, surrogates, "_probe"), spillover.attack("auto", steps=2)
    cold, warm = (crafter_of(attack, tiny.hybrid(), 2, precision="bf16") for _ in range(2))
    assert (len(traces), len(probes)) == (1, 2)
    assert warm.surrogates[0].describe() == cold.surrogates[0].describe()
    assert warm.surrogates[0].network.sites == cold.surrogates[0].network.sites
    assert torch.equal(*(attacked(each, IMAGES, torch.arange(2)).adversarial for each in (cold, warm)))

    crafter_of(spillover.attack("sgm", steps=2), tiny.hybrid(), 2, precision="bf16")
    assert (len(traces), len(probes)) == (1, 4)


def test_a_graph_with_constants_comes_back_whole(traces):
    shift = torch.arange(128.0)[::2]
    model = small(
        lambda logits: (logits.double() + shift + torch.ones(logits.shape[0], 1)).float().clamp(-torch.inf)
    )
    for _ in range(2):
        found = logits_and_gradient(surrogate_of(network_of(model)), IMAGES)
        torch.testing.assert_close(found, logits_and_gradient(model, IMAGES))
    assert len(traces) == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_tensor_hook(values):
    if values.requires_grad:
        values.register_hook(torch.neg)
    return values


def patch_forward(monkeypatch, edit):
    forward = nn.Flatten.forward
    monkeypatch.setattr(nn.Flatten, "forward", lambda self, values: edit(forward(self, values)))


CHANGES = {
    "weight": lambda model, patch: model.inner[0].weight.data[0, 0, 0, 0].add_(1e-4),
    "setting": lambda model, patch: setattr(model.inner[1], "negative_slope", 0.2),
    "name": lambda model, patch: model.inner.add_module("last", model.inner._modules.pop("2")),
    "forward hook": lambda model, patch: model.inner.register_forward_hook(lambda *given: None),
    "backward hook": lambda model, patch: model.inner.register_full_backward_hook(lambda *given: None),
    "tensor hook": lambda model, patch: patch_forward(patch, with_tensor_hook),
    "custom function": lambda model, patch: patch_forward(patch, Reversed.apply),
    "library": lambda model, patch: patch.setattr(tiny, "__version__", "2", raising=False),
    "spillover": lambda model, patch: patch.setattr(cache_key, "_own_source", lambda: "another"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_has_another_key(change, monkeypatch):
    model = small()
    before = network_of(model).key
    assert before and network_of(small()).key == before
    CHANGES[change](model, monkeypatch)
    assert network_of(model).key != before


def test_a_graph_that_failed_its_check_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(capture, "differences", lambda *arguments: "other outputs")
    assert network_of(small()).capture_fault and not list(folder.glob("*"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data.replace(b"0.1", b"0.2"), lambda data: b"\xff" * 99]
)
def test_a_damaged_entry_is_made_again(damage, folder, traces):
    assert network_of(small()).graph
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert network_of(small()).graph and len(traces) == 2 and file.read_bytes() == whole


@pytest.mark.parametrize(
    "edit",
    [{"target": "aten.save.default"}, {"target": "aten.from_file.default"}, {"kwargs": {"a=print(1),b": 1}}],
)
def test_an_entry_that_holds_more_than_tensor_operators_is_ignored(edit, traces):
    network = network_of(small())
    assert network.graph
    content = cache.recall(network.key)
    content["nodes"][-2] |= edit
    cache.keep(network.key, content)
    assert network_of(small()).graph and len(traces) == 2


def test_an_unwritable_cache_is_an_empty_one(folder, traces):
    folder.write_text("in the way")
    assert network_of(small()).graph and network_of(small()).graph and len(traces) == 2
    assert cache.own_folder("code") is None


def test_readers_never_see_part_of_an_entry():
    def work(number):
        cache.keep("key", [number] * 20000)
        return cache.recall("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(found is None or found == found[:1] * 20000 for found in pool.map(work, range(20)))


def test_the_longest_unused_entries_make_room(folder, monkeypatch):
    (cache.own_folder("old") / "code").write_bytes(bytes(1000))
    (cache.own_folder("busy") / "code").write_bytes(bytes(1000))
    for key in "abc":
        cache.keep(key, "x" * 900)
    for path in [folder / "old", *folder.glob("*.entry")]:
        os.utime(path, (0, 0))
    cache.recall("a")
    monkeypatch.setattr(cache, "MOST_BYTES", 2000)
    cache.keep("d", 1)
    assert [key for key in "abcd" if cache.recall(key)] == ["a", "d"]
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["busy"]


def test_compiled_code_goes_to_the_cache_unless_the_user_chose_a_place(folder, monkeypatch):
    chosen = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    with compiled_code_kept():
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == chosen
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    with compiled_code_kept():
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith(str(folder))
    assert not os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith(str(folder))
