import gc
import getpass
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import settings
from PIL import Image

from spillover.cli.main import main
from spillover.methods.registry import METHODS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# Tests run side by side, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Compiling takes minutes, so that cache alone outlives a session. Torch keys it by the code itself.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/spillover-tests-{getpass.getuser()}"


def pytest_configure(config):
    """The tests compare with a CPU's arithmetic and random draws, so only the device tests may see CUDA."""
    if not any("test_accelerators" in each for each in config.args):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPILLOVER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def data(tmp_path):
    """Eight images that `tiny.Brightness` classifies as `labels.csv` says, close to the next class."""
    folder = tmp_path / "data"
    (folder / "images").mkdir(parents=True)
    for label in range(1, 9):
        noise = np.random.default_rng(label).integers(-20, 21, (tiny.SIZE, tiny.SIZE, 3))
        Image.fromarray((25.5 * label + 18 + noise).astype(np.uint8)).save(folder / "images" / f"{label}.png")
    (folder / "labels.csv").write_text("filename,label\n" + "".join(f"{n}.png,{n}\n" for n in range(1, 9)))
    return folder


@pytest.fixture
def mine(tmp_path):
    """The manual's methods in a loose file. Whatever a test registers is forgotten afterwards."""
    page, known = (Path(__file__).parents[1] / "docs/adding-a-method.md").read_text(), set(METHODS)
    (tmp_path / "mine.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    yield tmp_path / "mine.py"
    for name in METHODS.keys() - known:
        del METHODS[name]


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process, and return its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spillover", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        gc.unfreeze()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def class_folders(tmp_path_factory):
    """120 images in folders a to j, which `tiny.Brightness` and `tiny.hardy` both get right."""
    root, stream = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for number in range(120):
        label = number % tiny.CLASSES
        pixels = 25.5 * label + stream.uniform(6, 19) + stream.integers(-5, 6, (tiny.SIZE, tiny.SIZE, 3))
        pixels[: tiny.CLASSES, 0], pixels[label, 0] = 0, 255
        (root / "abcdefghij"[label]).mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            root / "abcdefghij"[label] / f"{number}.png"
        )
    return root


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLOVER_CACHE", str(tmp_path / "cache"))
