"""The commands that search: for a backward path, and for a whole recipe."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import spillover
from spillover.cli.commands import Data, Surrogate, Validators, command, watched
from spillover.cli.display import say
from spillover.core.options import SearchOptions, TuneOptions


@command(SearchOptions)
def search(
    data: Data,
    surrogate: Surrogate,
    validator: Validators,
    out: Annotated[Path, Option(metavar="PATH.json", help="The path file. The same command again resumes.")],
    **options: Any,
) -> None:
    """Search a backward path for a surrogate, to use as pas(path=PATH.json)."""
    result = watched(spillover.search, surrogate, validator, data, out=out, **options).result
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


@command(TuneOptions)
def tune(
    data: Data,
    surrogate: Surrogate,
    validator: Validators,
    out: Annotated[Path | None, Option(metavar="RECIPE.json", help="Save it here, not in the cache.")] = None,
    **options: Any,
) -> None:
    """Search a whole recipe for a surrogate, which auto then uses."""
    result = watched(spillover.tune, surrogate, validator, data, out=out, **options).result
    say(
        f"Success on the {result['images']} images that chose it: {result['success']:.0%}, "
        f"against {result['general_success']:.0%} for the general recipe."
    )
    say(f"Use it with --attack 'auto(recipe={out})'" if out else "auto now uses it for these weights.")
