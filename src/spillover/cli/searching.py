"""The commands that search: for a backward path, and for a whole recipe."""

from pathlib import Path
from typing import Annotated

from typer import Option

import spillover
from spillover.cli import options as o
from spillover.cli.display import IS_DISTRIBUTED, progress, say


def search(
    data: o.Data,
    surrogate: o.Surrogate,
    validator: o.Validators,
    out: Annotated[Path, Option(metavar="PATH.json", help="The path file. The same command again resumes.")],
    algorithm: Annotated[str, Option(metavar="gradient|tpe|random", help="How to search.")] = "gradient",
    space: Annotated[
        str, Option(metavar="paper|full", help="The rules to weight, or their names joined by +.")
    ] = "full",
    skip_kernel: Annotated[
        str, Option(metavar="ones|printed|summed|centre", help="SkipConv's kernel.")
    ] = "ones",
    evaluations: Annotated[
        int | None, Option(help="Image evaluations to spend.", show_default="by algorithm")
    ] = None,
    seconds: Annotated[
        float | None, Option(help="Stop after this long. The result then varies with the machine.")
    ] = None,
    memory_gb: Annotated[
        float, Option(help="Memory for the forward passes that tpe and random replay.")
    ] = 2.0,
    eps: o.Eps = None,
    seed: o.Seed = 0,
    limit: o.Limit = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    label_base: o.LabelBase = None,
    ignore_labels: o.IgnoreLabels = False,
    skip_bad: o.SkipBad = False,
    batch_size: o.BatchSize = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Search a backward path for a surrogate, to use as pas(path=PATH.json)."""
    options = dict(locals())
    with progress() as listener:
        result = spillover.search(**options, distributed=IS_DISTRIBUTED, progress=listener).result
    scores = f"{result['unchanged_success']:.0%} unchanged"
    spent = f"{result['evaluations']} image evaluations in {result['seconds']:.0f} s"
    if result["found"]:
        say(
            f"One-step success on {result['held_out_images']} held-out images: {result['success']:.0%}, "
            f"against {scores} ({spent})."
        )
        if not result["significant"]:
            say("That is within chance of the unchanged model: the search may have found nothing real.")
        say(f"Use it with --attack 'pas(path={out})'")
    else:
        say(
            f"The search found nothing better than the unchanged model ({scores}; {spent}). "
            f"{out} holds an empty path."
        )


def tune(
    data: o.Data,
    surrogate: o.Surrogate,
    validator: o.Validators,
    out: Annotated[
        Path | None, Option(metavar="RECIPE.json", help="Save it here.", show_default="in the cache")
    ] = None,
    images: Annotated[int, Option(help="Images that recipes race on.")] = 32,
    evaluations: Annotated[int, Option(help="Image evaluations for the backward path.")] = 360,
    eps: Annotated[str | None, Option(help="The budget to search at.", show_default="8/255")] = None,
    seed: o.Seed = 0,
    limit: o.Limit = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    label_base: o.LabelBase = None,
    ignore_labels: o.IgnoreLabels = False,
    skip_bad: o.SkipBad = False,
    device: o.Device = "auto",
) -> None:
    """Search a whole recipe for a surrogate, which auto then uses."""
    options = dict(locals())
    with progress() as listener:
        result = spillover.tune(**options, progress=listener).result
    say(
        f"Success on the {result['images']} images that chose it: {result['success']:.0%}, "
        f"against {result['general_success']:.0%} for the general recipe."
    )
    say(f"Use it with --attack 'auto(recipe={out})'" if out else "auto now uses it for these weights.")
