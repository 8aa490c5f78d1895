"""Whole runs on an emulated accelerator, beside plain ones: TF32, no float64, and torch's own kernels."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

from common import VICTIMS, row

import spillover

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import devices

PAIRS = (("auto", "resnet50.a1_in1k"), ("fpr", "vit_base_patch16_224.augreg2_in21k_ft_in1k"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    row("Attack", "Surrogate", "Device", "Precision", "Edits", "Success")
    for spec, surrogate in PAIRS:
        for device in ("emulated", "CPU"):
            with ExitStack() as stack:
                out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                if device == "emulated":
                    emulation = devices.tf32_products(), devices.TF32(), devices.NoFloat64()
                    for each in (devices.without_cpu_kernels(bf16=True), *emulation):
                        stack.enter_context(each)
                summary = spillover.run(
                    options.data,
                    surrogate,
                    spillover.attack(spec),
                    VICTIMS,
                    out=out,
                    limit=options.limit,
                    device="cpu",
                    compile=False,
                )
                record = json.loads((out / "run.json").read_text())
            success = 100 * mean(victim["success"] for victim in summary["victims"])
            edits = len(record["prepared"][0]["refinements"])
            row(spec, surrogate, device, record["precision"], edits, success)


if __name__ == "__main__":
    main()
