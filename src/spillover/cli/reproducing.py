"""The reproduce command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import spillover
from spillover.cli import options as o
from spillover.cli.display import print_table, progress, say
from spillover.core.errors import require

_NAMES = "fpr-table-2 to 6, 8 or 9; fpr-figure-3 or 4; pas-table-1 to 4; pas-figure-7 or 8; or a grid file."


def reproduce(
    name: Annotated[str, Argument(metavar="NAME", help=_NAMES)],
    data: o.Data,
    out: Annotated[Path, Option(metavar="DIR", help="Grids that share it share their work. It resumes.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the cost.")] = False,
    only: Annotated[list[str], Option(metavar="PATTERN", help="Rows to run, such as 'ViT-B *'.")] = [],  # noqa: B006
    stand_ins: Annotated[
        bool, Option("--stand-ins", help="Use similar weights where the exact ones do not load.")
    ] = False,
    use: Annotated[list[str], Option(metavar="NAME=SPEC", help="Supply a model or a defence.")] = [],  # noqa: B006
    search_data: Annotated[
        Path | None,
        Option(metavar="DATA", help="Images to search paths on.", show_default="the last of DATA"),
    ] = None,
    search_algorithm: Annotated[
        str | None, Option(metavar="gradient|tpe|random", help="In place of the grid's.")
    ] = None,
    search_evaluations: Annotated[int | None, Option(help="In place of the grid's.")] = None,
    seed: o.Seed = 0,
    limit: o.Limit = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    label_base: o.LabelBase = None,
    ignore_labels: o.IgnoreLabels = False,
    skip_bad: o.SkipBad = False,
    batch_size: o.BatchSize = None,
    device: o.Device = "auto",
) -> None:
    """Run a table or figure of FPR or PAS, and show it beside the published values."""
    options = dict(locals())
    require(all("=" in each for each in use), "Write --use as NAME=SPEC, as in --use RN-18=resnet18.a1_in1k.")
    options["use"] = dict(each.split("=", 1) for each in use)
    with progress() as listener:
        result = spillover.reproduce(**options, progress=listener)
    from spillover.workflows.reproducing.display import table

    say(result["title"])
    print_table(*table(result))
    for note in result["notes"]:
        say(f"Note: {note}")
    if not dry_run:
        say(f"Saved in {out}")
