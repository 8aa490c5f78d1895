"""The command that makes a paper's table."""

from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Option

import spillover
from spillover.cli.commands import Data, Defenses, RunOut, Victims, command, watched
from spillover.cli.display import console, print_table, say
from spillover.core.errors import unknown
from spillover.core.options import CompareOptions

_FORMATS = ("html", "md", "csv", "tex")


@command(CompareOptions)
def compare(
    data: Data,
    surrogate: Annotated[list[str], Option(metavar="MODEL", help="A block of rows. May be repeated.")],
    attack: Annotated[list[str], Option(metavar="SPEC", help="A row in each block. May be repeated.")],
    victim: Victims,
    out: RunOut,
    defense: Defenses = [],
    format: Annotated[
        str | None, Option(metavar="|".join(_FORMATS), help="Print this file alone. All four are written.")
    ] = None,
    **options: Any,
) -> None:
    """Run attacks from surrogates against victims, over seeds and budgets, and write a paper's table."""
    from spillover.reporting.paper_table import WORDS, notes_of, tables_of

    if format is not None and format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    result = watched(spillover.compare, data, surrogate, attack, victim, out=out, defense=defense, **options)
    if format:
        if not console.quiet:
            console.file.write(Path(out, f"table.{format}").read_text("utf-8"))
        return
    for table in tables_of(result):
        say(table.caption)
        rows = (row for block in table.blocks for row in block)
        cells = ([Text(text, "bold" * is_bold) for text, is_bold in row] for row in rows)
        print_table(table.columns, cells, numbers=len(WORDS))
    legend, *notes = notes_of(result)
    say("\n".join([legend, *(f"Note: {note}" for note in notes)]))
    say(f"Table: {out / 'table.html'}, and beside it as .md, .csv and .tex")
