"""Wall seconds of every command and public function, on a small and a large folder of JPEG files.

The files are unlabelled random crops of scikit-image's photographs. Attacks take two steps, so that the time
around the model shows. A command starts a process; a function runs in this one, with its imports done.
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
from common import SPILLOVER, row
from PIL import Image

import spillover
from spillover.data.images import Framing

SURROGATE, VICTIM, LATER_VICTIM = "efficientnet_b0.ra_in1k", "resnet18.a1_in1k", "deit_tiny_patch16_224"
GRID = f"""format_version = 1
title = "Three rows"
steps = 2
columns = [{{ name = "JPEG", victims = ["{VICTIM}", "{LATER_VICTIM}"], defense = "jpeg" }}]
rows = [
  {{ surrogates = ["{SURROGATE}"], name = "MI", attacks = ["mi"] }},
  {{ surrogates = ["{SURROGATE}"], name = "NI", attacks = ["ni"] }},
  {{ surrogates = ["{SURROGATE}"], name = "DI", attacks = ["di"] }},
]
"""


def write_crops(folder: Path, count: int) -> None:
    photos = [
        getattr(skimage.data, name)() for name in ("astronaut", "immunohistochemistry", "hubble_deep_field")
    ]
    stream = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        (top, left), side = stream.integers(200, size=2), stream.integers(100, 300)
        crop = Image.fromarray(photos[index % len(photos)][top : top + side, left : left + side])
        crop.resize((500, 375)).save(folder / f"{index}.jpg", quality=90)


def jobs(data: Path, out: Path, count: int) -> dict[str, tuple[list, partial]]:
    """Each job's arguments for the command, and its call. The two write to folders of their own."""
    two_steps, grid = spillover.attack("auto", steps=2), out / "grid.toml"
    grid.write_text(GRID)
    own, searched = ["--surrogate", SURROGATE], ["--surrogate", SURROGATE, "--validator", VICTIM]
    effort = {"evaluations": max(count // 2, 6)}
    racing = effort | {"images": max(count // 32, 2)}

    def job(name, arguments, function, *given, suffix="", **options):
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        words = [*arguments, *flags, "--out", out / f"{name}{suffix}"]
        return name, (words, partial(function, *given, **options, out=out / f"{name}-api{suffix}"))

    return dict(
        [
            job("craft", [data, *own, "--steps", 2], spillover.run, data, SURROGATE, two_steps),
            job(
                "run",
                [data, *own, "--steps", 2, "--victim", VICTIM],
                spillover.run,
                data,
                SURROGATE,
                two_steps,
                VICTIM,
            ),
            (
                "evaluate",
                (
                    [out / "run", "--victim", LATER_VICTIM],
                    partial(spillover.evaluate_run, out / "run-api", LATER_VICTIM),
                ),
            ),
            job(
                "report",
                [out / "run", out / "run-api"],
                spillover.report,
                [out / "run", out / "run-api"],
                suffix=".html",
            ),
            job(
                "audit",
                [data],
                spillover.audit,
                data,
                model=VICTIM,
                surrogate=VICTIM,
                steps=2,
                limit=count,
                queries=10,
            ),
            ("check", ([data, "--model", VICTIM], partial(spillover.check, data, VICTIM))),
            job(
                "search",
                [data, *searched],
                spillover.search,
                SURROGATE,
                VICTIM,
                data,
                suffix=".json",
                **effort,
            ),
            job("tune", [data, *searched], spillover.tune, SURROGATE, VICTIM, data, suffix=".json", **racing),
            job("reproduce", [grid, data], spillover.reproduce, grid, data),
        ]
    )


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*words: object) -> float:
    return seconds(partial(subprocess.run, [*SPILLOVER, *map(str, words)], check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[8, 128])
    parser.add_argument("--only", nargs="+", help="Commands to time. evaluate and report need run.")
    options = parser.parse_args()
    spillover.sites(VICTIM)

    row("Workload", "Input", "Command, s", "Function, s")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "data"), Path(scratch)
            write_crops(data, count)
            for name, (words, call) in jobs(data, out, count).items():
                if name in (options.only or [name]):
                    row(name, count, command(name, *words), seconds(call))
            if not options.only:
                time_tensors(Framing((224, 224)).read_all(sorted(data.iterdir())))
    if not options.only:
        time_models()


def time_tensors(images) -> None:
    count, labels, model = len(images), [0] * len(images), spillover.load_model(SURROGATE)
    for name, call in {
        "craft()": partial(spillover.craft, spillover.attack("auto", steps=2), model, images, labels),
        "attack_directly()": partial(spillover.attack_directly, model, images, model(images).argmax(1)),
        "evaluate()": partial(spillover.evaluate, model, images, images, labels),
        "defense()": partial(spillover.defense("jpeg+resize-pad"), images),
    }.items():
        row(name, count, "", seconds(call))


def time_models() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        write_crops(out / "data", 1)
        for model in (VICTIM, "vit_base_patch16_224"):
            row("load_model()", model, "", seconds(partial(spillover.load_model, model)))
            row("sites", model, command("sites", model), seconds(partial(spillover.sites, model)))
            image, figure = out / "data/0.jpg", out / "figure.png"
            call = partial(spillover.explain, image, model, out=figure)
            row(
                "explain",
                model,
                command("explain", image, "--surrogate", model, "--out", figure),
                seconds(call),
            )
        row(
            "demo",
            "",
            command("demo", "--out", out / "demo"),
            seconds(partial(spillover.demo, out / "demo-api")),
        )
    row("methods", "", command("methods"), seconds(spillover.list_methods))
    row("attack()", "", "", seconds(partial(spillover.attack, "fpr+di")))


if __name__ == "__main__":
    main()
