"""One method on a device: its agreement with the CPU, and its speed. accelerator.py runs this for each.

Sign steps amplify rounding, so images are compared after one step in fp32, and whole attacks by their effect.
"""

import argparse
import copy
import json
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import timm
import tiny
import torch
import torch.nn.functional as F
from helpers import even_path, with_path
from peer import peer_on
from torch import Tensor

import spillover
from spillover.core.errors import WeakerAttackWarning
from spillover.core.streams import Streams
from spillover.data.images import Framing, bundled_photos
from spillover.graph.hardware import choose_device

MODELS = {"cnn": "resnet50", "transformer": "vit_base_patch16_224"}
SMALL_MODELS = {"cnn": "resnet18", "transformer": "vit_tiny_patch16_224"}
KINDS = {"fpr": ["transformer"], "pas": ["cnn"], "fia": ["cnn"]}
# Room for rounding in a share of pixels, and the part of the CPU's gain in loss that a device must reach.
SLACK, LEAST_GAIN = 0.03, 0.7
_BITS = Streams.bits


def row(check: str, model: str, measured: str, needed: str = "", holds: bool | None = None) -> None:
    verdict = "" if holds is None else "ok" if holds else "FAILED"
    print("row", json.dumps([check, model, measured, needed, verdict]))


def _bits_of_the_cpu(streams: Streams, shape: Sequence[int]) -> Tensor:
    """A device draws other random numbers, which would hide a disagreement. The device tests cover those."""
    return _BITS(replace(streams, on_device=(), device=torch.device("cpu")), shape).to(streams.device)


@dataclass
class Trial:
    method: str
    name: str
    device: torch.device
    small: bool

    def __post_init__(self) -> None:
        side = 96 if self.small else 224
        options = {"img_size": side} if self.name.startswith("vit") else {}
        self.module = tiny.seeded(timm.create_model)(self.name, **options)
        config = self.module.pretrained_cfg
        self.model = spillover.load_model(self.module, mean=config["mean"], std=config["std"], size=side)
        self.photos = bundled_photos(Framing((side, side)), 2)
        self.labels = tiny.predicted(self.model, self.photos)
        self.attack: Callable[..., spillover.Attack] = partial(spillover.attack, self.method)
        if self.method == "pas":
            self.attack = partial(with_path, "mi", even_path(spillover.sites(self.model)))

    def row(self, check: str, *cells: Any) -> None:
        row(f"{self.method}: {check}", self.name, *cells)

    def craft(self, attack: spillover.Attack, **options: Any) -> Tensor:
        return spillover.craft(attack, self.model, self.photos, self.labels, **options)

    def first_step(self, device: torch.device | str, plain: bool = False) -> Tensor:
        attack = spillover.attack("mi", steps=1) if plain else self.attack(steps=1)
        return (self.craft(attack, device=device, precision="fp32") - self.photos).sign()

    @torch.no_grad()
    def gain(self, adversarial: Tensor) -> float:
        before, after = (
            F.cross_entropy(self.model(each), self.labels) for each in (self.photos, adversarial)
        )
        return float(after - before)

    @patch.object(Streams, "bits", _bits_of_the_cpu)
    def compare(self) -> None:
        cpu, here = self.first_step("cpu"), self.first_step(self.device)
        same, least = _agreement(here, cpu), 1 - SLACK
        self.row("first step's signs as on the CPU", f"{same:.3f}", f"at least {least}", same >= least)
        if self.method != "mi":
            changed = 1 - _agreement(here, self.first_step(self.device, plain=True))
            self.row("signs that differ from mi's", f"{changed:.3f}", f"over {SLACK}", changed > SLACK)

        cpu_gain = self.gain(self.craft(self.attack(), device="cpu", precision="fp32"))
        adversarial = self.craft(self.attack(), device=self.device)
        gain, least = self.gain(adversarial), LEAST_GAIN * cpu_gain
        needed = f"at least {least:.3f} (CPU in fp32: {cpu_gain:.3f})"
        self.row("gain in loss, default precision", f"{gain:.3f}", needed, gain >= least > 0)
        largest, allowed = (
            255 * float((adversarial - self.photos).abs().max()),
            255 * self.attack().budget.eps,
        )
        holds = largest <= allowed + 1e-3 and torch.equal(adversarial, adversarial.clamp(0, 1))
        self.row(
            "largest change, in levels", f"{largest:.0f}", f"at most {allowed:.0f}, within [0, 1]", holds
        )

    def time(self) -> None:
        rows = torch.arange(2 if self.small else 64) % len(self.photos)
        images, labels = self.photos[rows], self.labels[rows]
        own = partial(spillover.craft, self.attack(), self.model, device=self.device, batch_size=len(rows))
        peer = peer_on(copy.deepcopy(self.module), self.device)
        ours, theirs = (len(rows) / self.seconds(partial(each, images, labels)) for each in (own, peer))
        self.row(f"images/s, batch of {len(rows)}", f"{ours:.1f} (torchattack's MIFGSM: {theirs:.1f})")

    def seconds(self, job: Callable[[], object]) -> float:
        """The median of three runs, after one that warms up."""
        laps = []
        for _ in range(4):
            start = time.perf_counter()
            job()
            torch.get_device_module(self.device).synchronize()
            laps.append(time.perf_counter() - start)
        return statistics.median(laps[1:])


def _agreement(first: Tensor, second: Tensor) -> float:
    return float((first == second).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true")
    given = parser.parse_args()
    device = choose_device(given.device)
    if given.device == "auto" and device.type == "cpu":
        parser.exit(1, "No accelerator was found. To rehearse without one, pass --device cpu.\n")
    warnings.simplefilter("error", WeakerAttackWarning)
    if given.method == "mi":
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        row("device", "", f"{name}, torch {torch.__version__}")
    names = [(SMALL_MODELS if given.small else MODELS)[kind] for kind in KINDS.get(given.method, MODELS)]
    trials = [Trial(given.method, name, device, given.small) for name in names]
    # Verdicts come first, in case that time runs out.
    for trial in trials:
        trial.compare()
    for trial in trials:
        trial.time()


if __name__ == "__main__":
    main()
