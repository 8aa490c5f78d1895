"""The commands that show what a model or the library holds."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import spillover
from spillover.cli.commands import Surrogate, command, watched
from spillover.cli.display import print_table, say, show_options
from spillover.core.options import ExplainOptions, ImportOptions, SizeOptions


@command(ExplainOptions)
def explain(
    image: Annotated[Path, Argument(metavar="IMAGE")],
    surrogate: Surrogate,
    out: Annotated[Path, Option(metavar="FILE.png", help="The figure to write.")],
    path: Annotated[Path | None, Option(metavar="PATH.json", help="A searched path to compare.")] = None,
    **options: Any,
) -> None:
    """Draw what a surrogate's gradient looks at, with and without a searched path."""
    watched(spillover.explain, image, surrogate, path, out=out, **options)
    say(f"Figure: {out}")


@command(ImportOptions)
def methods(
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False, **options: Any
) -> None:
    """List the methods that an attack spec can name."""
    watched(spillover.import_methods, options["imports"])
    listed = watched(spillover.list_methods)
    if as_json:
        say(json.dumps(listed, indent=1))
        return
    rows = [
        (
            each["name"],
            f"{each['summary']} ({each['paper']})",
            ", ".join(show_options(each["options"])),
            str(each["gradients"]),
            each["needs"],
        )
        for each in listed
    ]
    print_table(("Name", "What it does", "Options", "Gradients", "Needs"), rows)


@command(SizeOptions)
def sites(
    model: Annotated[str, Argument(metavar="MODEL")],
    every: Annotated[bool, Option("--all", help="List each site, and each module output.")] = False,
    **options: Any,
) -> None:
    """Count the places in a model where a method can act."""
    found = watched(spillover.sites, model, **options)
    if every:
        rows = [(site.name, site.module, "x".join(map(str, site.shape))) for site in found.sites]
        print_table(("Site", "Module", "Shape for one image"), rows)
    spans = [
        (kind, str(count), found.of(kind)[0].module, found.of(kind)[-1].module)
        for kind, count in found.counts().items()
    ]
    print_table(("Kind", "Sites", "First in", "Last in"), spans)
    say("Not classified: " + (", ".join(found.unclassified) or "nothing"))
