"""The commands that attack, score and report."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import spillover
from spillover.cli.commands import Data, Defenses, RunOut, Victims, app, command, watched
from spillover.cli.display import print_run, print_table, say
from spillover.core.errors import SpilloverError, require, some
from spillover.core.keywords import flag_of
from spillover.core.options import (
    DEFAULT_SURROGATE,
    EvaluateImagesOptions,
    EvaluateRunOptions,
    ReproduceOptions,
    RunOptions,
)

_GRIDS = "fpr-table-2 to 6, 8 or 9; fpr-figure-3 or 4; pas-table-1 to 4; pas-figure-7 or 8; or a grid file."
Surrogates = Annotated[
    list[str], Option(metavar="MODEL", help="Several make an ensemble.", show_default=DEFAULT_SURROGATE)
]
Spec = Annotated[str, Option(metavar="SPEC", help="Methods joined by +, such as fpr or mi+di.")]


@command()
def demo(out: RunOut = Path("spillover-demo")) -> None:
    """Attack a small pretrained model on four bundled photographs, and write a report."""
    watched(spillover.demo, out)
    print_run(out)


@command(RunOptions)
def run(
    context: Context,
    data: Data,
    out: RunOut,
    surrogate: Surrogates = [],
    attack: Spec = "auto",
    victim: Victims = [],
    defense: Defenses = [],
    **options: Any,
) -> None:
    """Make adversarial images on a surrogate, and score victims on them."""
    require(
        victim or context.info_name == "craft", "run needs a --victim. To make the images alone, use craft."
    )
    watched(spillover.run, data, surrogate, attack, victim, out=out, defense=defense, **options)
    for step in sorted(set(options["at_step"])):
        if (out / f"step-{step}").is_dir():
            print_run(out / f"step-{step}")
    print_run(out)


app.command("craft", help="Make adversarial images on a surrogate, to score later.")(run)


@command(EvaluateImagesOptions)
def evaluate(
    run: Annotated[
        Path,
        Argument(metavar="RUN|ADVERSARIAL", help="A finished run, or with --clean another tool's images."),
    ],
    victim: Victims,
    clean: Annotated[
        Path | None, Option(metavar="DATA", help="The images that those were made from.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="With --clean, the run folder to write.")] = None,
    defense: Defenses = [],
    **options: Any,
) -> None:
    """Score more victims on a run's images, or score images that another tool made."""
    if clean:
        if out is None:
            raise SpilloverError("With --clean, give --out: the run folder to write.")
        watched(spillover.evaluate_images, run, clean, victim, out=out, defense=defense, **options)
    else:
        own = {name: options.pop(name) for name in options.keys() & vars(EvaluateRunOptions())}
        usual: dict[str, object] = vars(EvaluateImagesOptions()) | {"surrogate": [], "out": None}
        given = [flag_of(name) for name, value in (options | {"out": out}).items() if value != usual[name]]
        require(
            not given, f"Only images that another tool made take {some(given)}. For those, give --clean too."
        )
        watched(spillover.evaluate_run, run, victim, defense=defense, **own)
    print_run(out or run)


@command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Finished runs or audits.")],
    out: Annotated[Path, Option(metavar="FILE", help="Ends in .html, .md, .csv or .tex.")],
) -> None:
    """Compare runs or audits, with paired differences from the first."""
    spillover.report(runs, out=out)
    say(f"Report: {out}")


@command(ReproduceOptions)
def reproduce(
    name: Annotated[str, Argument(metavar="NAME", help=_GRIDS)],
    data: Data,
    out: RunOut,
    use: Annotated[list[str], Option(metavar="NAME=SPEC", help="Supply a model or a defence.")] = [],
    **options: Any,
) -> None:
    """Run a table or figure of FPR or PAS, and show it beside the published values."""
    from spillover.reporting.reproductions import table

    require(all("=" in each for each in use), "Write --use as NAME=SPEC, as in --use RN-18=resnet18.a1_in1k.")
    result = watched(
        spillover.reproduce, name, data, out=out, use=dict(each.split("=", 1) for each in use), **options
    )
    say(result["title"])
    print_table(*table(result))
    for note in result["notes"]:
        say(f"Note: {note}")
    if not result["dry_run"]:
        say(f"Saved in {out}")
