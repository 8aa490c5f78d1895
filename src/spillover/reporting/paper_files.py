"""A comparison's files: its tables in four formats, and its plot. Users' text stays text in each."""

from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path

from spillover.core.files import as_csv, write_text
from spillover.reporting.cost_plot import draw_costs
from spillover.reporting.page import templates
from spillover.reporting.paper_table import WORDS, Entry, Table, notes_of, tables_of
from spillover.reporting.tables import latex_text, markdown_text
from spillover.store.comparisons import Comparison, OverSeeds

PLOT = "cost.png"
# Once a document has begun, LaTeX makes \documentclass an error, which tells the two cases apart.
_LATEX_START = r"""% \input this file into a paper, or compile it alone. It needs no package.
\def\spilloverend{}
\expandafter\ifx\csname @notprerr\endcsname\documentclass\else
\def\spilloverend{\end{document}}"""


def write_tables(result: Comparison, folder: Path) -> None:
    for suffix, written in (("md", _markdown), ("csv", _spreadsheet), ("tex", _latex)):
        write_text(folder / f"table.{suffix}", written(result), durable=False)
    draw_costs(result, folder / PLOT)
    page = (
        templates()
        .get_template("table.html.jinja")
        .render(
            tables=list(tables_of(result)),
            words=len(WORDS),
            notes=notes_of(result),
            plot=b64encode((folder / PLOT).read_bytes()).decode(),
        )
    )
    write_text(folder / "table.html", page, durable=False)


def _markdown(result: Comparison) -> str:
    def line(entries: list[Entry]) -> str:
        cells = (
            f"**{markdown_text(text)}**" if is_bold else markdown_text(text) for text, is_bold in entries
        )
        return f"| {' | '.join(cells)} |"

    lines = []
    for table in tables_of(result):
        rule = "|---" * len(WORDS) + "|--:" * (len(table.columns) - len(WORDS)) + "|"
        lines += [markdown_text(table.caption), "", line(list(map(Entry, table.columns))), rule]
        lines += [*(line(row) for block in table.blocks for row in block), ""]
    return "\n".join([*lines, *(f"{markdown_text(note)}\n" for note in notes_of(result))])


def _latex(result: Comparison) -> str:
    tables, (legend, *notes) = list(tables_of(result)), notes_of(result)
    width, height = (min(round(max(sides)), 500) for sides in zip(*map(_centimetres, tables), strict=True))
    lines = [
        _LATEX_START,
        rf"\documentclass{{article}}\usepackage[paperwidth={width}cm,paperheight={height}cm,margin=1cm]{{geometry}}",
        r"\begin{document}",
        r"\fi",
    ]
    for table in tables:
        lines += _latex_table(table, legend)
    return "\n".join([*lines, *(f"% {latex_text(note)}" for note in notes), r"\spilloverend", ""])


def _centimetres(table: Table) -> tuple[float, float]:
    """A page that is surely large enough for it. TeX allows five metres."""
    rows = [table.columns, *([entry.text for entry in row] for block in table.blocks for row in block)]
    return 2 + sum(0.5 + 0.2 * max(map(len, column)) for column in zip(*rows, strict=True)), 8 + len(rows) / 2


def _latex_table(table: Table, legend: str) -> Iterator[str]:
    def line(entries: list[Entry]) -> str:
        cells = (
            rf"\textbf{{{latex_text(text)}}}" if is_bold else latex_text(text) for text, is_bold in entries
        )
        return " & ".join(cells) + r" \\"

    yield r"\begin{table*}[tp]\centering\small"
    yield rf"\caption{{{latex_text(f'{table.caption} {legend}')}}}"
    yield rf"\begin{{tabular}}{{{'l' * len(WORDS)}{'r' * (len(table.columns) - len(WORDS))}}}"
    for block in ([list(map(Entry, table.columns))], *table.blocks):
        yield from (r"\hline", *map(line, block))
    yield from (r"\hline", r"\end{tabular}", r"\end{table*}")


def _spreadsheet(result: Comparison) -> str:
    """A line for each cell, and one for each row's mean, which has no victim. Rates are fractions."""

    def rate(over: OverSeeds | None) -> tuple[float | None, float | None]:
        return (over["mean"], over["deviation"]) if over else (None, None)

    header = ("surrogate", "attack", "norm", "eps", "targeted", "steps", "seeds", "victim", "defense", "role")
    costs = ("gradients_per_image", "seconds_per_image", "precision", "weakened")
    lines: list[list[object]] = []
    for row in result["rows"]:
        budget, spent = row["budget"], [row.get(key) for key in costs]
        start = [row["surrogate"], row["attack"], budget["part"].lower(), budget["eps"], result["targeted"]]
        start += [row["steps"], len(result["seeds"])]
        for column, cell in zip(result["columns"], row["cells"], strict=True):
            names = column["victim"], column["defense"], cell["role"]
            lines.append(
                [*start, *names, cell["images"], *rate(cell["success"]), cell["best"], None, *spent, ""]
            )
        lines.append(
            [*start, None, None, "mean", None, *rate(row["mean"]), row["best"], row["p"], *spent, ""]
        )
    lines[0][-1] = " ".join(notes_of(result))
    return as_csv((*header, "images", "success", "deviation", "best", "p", *costs, "notes"), lines)
