"""Wall seconds of every command and public function, on a small and a large folder of JPEG files.

The files are unlabelled random crops of scikit-image's photographs. Attacks take two steps, so that the time
around the model shows. A command starts a process; a function runs in this one, with its imports done.
The rows weights() and queries() are `attack_directly` with that access.
"""

import argparse
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
from common import SPILLOVER, row, seconds, state_machine
from PIL import Image

import spillover
from spillover.data.images import Framing
from spillover.engine.predictor import Predictor
from spillover.graph.hardware import choose_device

GRID = """format_version = 1
title = "Three rows"
steps = 2
columns = [{{ name = "JPEG", victims = ["{victim}", "{later}"], defense = "jpeg" }}]
rows = [
  {{ surrogates = ["{surrogate}"], name = "MI", attacks = ["mi"] }},
  {{ surrogates = ["{surrogate}"], name = "NI", attacks = ["ni"] }},
  {{ surrogates = ["{surrogate}"], name = "DI", attacks = ["di"] }},
]
"""
ON_TENSORS = {
    "craft()": lambda *given: spillover.craft(spillover.attack("auto", steps=2), *given),
    "weights()": lambda *given: spillover.attack_directly(*given, access="weights"),
    "queries()": lambda *given: spillover.attack_directly(*given, access="queries", queries=10, surrogate=[]),
    "evaluate()": lambda model, images, labels: spillover.evaluate(model, images, images, labels),
    "defense()": lambda model, images, labels: spillover.defense("jpeg+resize-pad")(images),
}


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


def jobs(data: Path, out: Path, count: int, models: list[str]) -> dict[str, tuple[list, partial]]:
    """Each job's arguments for the command, and its call. The two write to folders of their own."""
    two_steps, grid = spillover.attack("auto", steps=2), out / "grid.toml"
    surrogate, victim, later = models
    grid.write_text(GRID.format(surrogate=surrogate, victim=victim, later=later))
    own, searched = ["--surrogate", surrogate], ["--surrogate", surrogate, "--validator", victim]
    effort = {"evaluations": max(count // 2, 6)}
    racing = effort | {"images": max(count // 32, 2)}

    def job(name, arguments, function, *given, suffix="", **options):
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        words = [*arguments, *flags, "--out", out / f"{name}{suffix}"]
        return name, (words, partial(function, *given, **options, out=out / f"{name}-api{suffix}"))

    return dict(
        [
            job("craft", [data, *own, "--steps", 2], spillover.run, data, surrogate, two_steps),
            job(
                "run",
                [data, *own, "--steps", 2, "--victim", victim],
                spillover.run,
                data,
                surrogate,
                two_steps,
                victim,
            ),
            (
                "evaluate",
                (
                    [out / "run", "--victim", later],
                    partial(spillover.evaluate_run, out / "run-api", later),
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
                model=victim,
                surrogate=victim,
                steps=2,
                limit=count,
                queries=10,
            ),
            ("check", ([data, "--model", victim], partial(spillover.check, data, victim))),
            job(
                "search",
                [data, *searched],
                spillover.search,
                surrogate,
                victim,
                data,
                suffix=".json",
                **effort,
            ),
            job("tune", [data, *searched], spillover.tune, surrogate, victim, data, suffix=".json", **racing),
            job(
                "compare",
                [data, *own, "--attack", "mi", "--attack", "di", "--victim", victim],
                spillover.compare,
                data,
                surrogate,
                ["mi", "di"],
                victim,
                steps=2,
            ),
            job("reproduce", [grid, data], spillover.reproduce, grid, data),
        ]
    )


def command(*words: object) -> float:
    return seconds(partial(subprocess.run, [*SPILLOVER, *map(str, words)], check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[8, 2000])
    parser.add_argument("--only", nargs="+", help="Rows to time, or models. evaluate and report need run.")
    parser.add_argument(
        "--models",
        nargs=3,
        default=["efficientnet_b0.ra_in1k", "resnet18.a1_in1k", "deit_tiny_patch16_224"],
        help="A surrogate, a victim and a later victim. Options such as (size=64) make everything short.",
    )
    options = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return name in (options.only or [name])

    spillover.load_model(options.models[0])
    state_machine()
    row("Workload", "Input", "Command, s", "Function, s")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as scratch:
            data, out = Path(scratch, "data"), Path(scratch)
            write_crops(data, count)
            for name, (words, call) in jobs(data, out, count, options.models).items():
                if is_wanted(name):
                    row(name, count, command(name, *words), seconds(call))
            if names := list(filter(is_wanted, ON_TENSORS)):
                time_tensors(names, data, spillover.load_model(options.models[0]))
    if is_wanted("models"):
        time_models(options.models[1])


def time_tensors(names: list[str], data: Path, model: spillover.Classifier) -> None:
    images = Framing(model.size).read_all(sorted(data.iterdir()))
    labels = Predictor(model, images.shape[1:], len(images), choose_device())(images)
    for name in names:
        row(name, len(images), "", seconds(partial(ON_TENSORS[name], model, images, labels)))


def time_models(victim: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        write_crops(out / "data", 1)
        for model in (victim, "vit_base_patch16_224"):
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
