"""The audit command."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import spillover
from spillover.cli import options as o
from spillover.cli.display import print_run, progress

_GATE, _SURROGATES = "Gate", "Surrogates"
_GATE_FAILED = 3


def audit(
    data: o.Data,
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="Your model: a name, file, factory or URL.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="The audit's folder. The same command again resumes it.")
    ],
    thorough: Annotated[
        bool, Option("--thorough", help="More images, larger surrogates and more attacks.")
    ] = False,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The model's classes in order, one a line.")
    ] = None,
    eps: Annotated[
        str | None,
        Option(
            help="The largest budget, at which the gate judges.", show_default="16/255", rich_help_panel=_GATE
        ),
    ] = None,
    max_success: Annotated[
        str | None,
        Option(metavar="RATE", help="Exit with 3 unless success is surely no higher.", rich_help_panel=_GATE),
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="DIR", help="Exit with 3 if worse than this earlier audit.", rich_help_panel=_GATE),
    ] = None,
    backbone: Annotated[
        list[str],
        Option(
            metavar="MODEL", help="Add the model that yours was fine-tuned from.", rich_help_panel=_SURROGATES
        ),
    ] = [],  # noqa: B006
    surrogate: Annotated[
        list[str],
        Option(metavar="MODEL", help="Your own, in place of the public ones.", rich_help_panel=_SURROGATES),
    ] = [],  # noqa: B006
    fit: Annotated[
        Path | None,
        Option(
            metavar="DATA", help="Other labelled images to fit surrogates on.", rich_help_panel=_SURROGATES
        ),
    ] = None,
    attack: Annotated[
        list[str],
        Option(metavar="SPEC", help="May be repeated.", show_default="auto", rich_help_panel="Attack"),
    ] = [],  # noqa: B006
    steps: o.Steps = None,
    seed: o.Seed = 0,
    limit: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Audit up to N images.",
            show_default="by effort and size",
            rich_help_panel="Data",
        ),
    ] = None,
    size: o.Size = None,
    resize: o.Resize = "squash",
    label_base: o.LabelBase = None,
    ignore_labels: o.IgnoreLabels = False,
    skip_bad: o.SkipBad = False,
    batch_size: o.BatchSize = None,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
) -> None:
    """Find how easily your model is fooled by someone who does not have it."""
    options = dict(locals())
    with progress() as listener:
        result = spillover.audit(**options, progress=listener)
    print_run(out)
    if not result["passed"]:
        raise Exit(_GATE_FAILED)
