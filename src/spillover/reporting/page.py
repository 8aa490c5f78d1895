"""One run, one audit or a comparison, as a page that needs no other file."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from spillover.core.files import write_text
from spillover.reporting import comparison, figures, findings
from spillover.reporting.audits import AuditWords
from spillover.reporting.commands import command
from spillover.reporting.gallery import gallery
from spillover.reporting.visibility import visibility
from spillover.store.results import Results


@cache
def templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("spillover.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters["victim_row"] = findings.victim_row
    return pages


def write_page(runs: Sequence[Results], file: Path) -> None:
    first, (rows, caveats), is_single = runs[0], comparison.compare(runs), len(runs) == 1
    page = (
        templates()
        .get_template("page.html.jinja")
        .render(
            findings=findings,
            first=first,
            audit=AuditWords(first, first.audit) if is_single and first.audit else None,
            is_single=is_single,
            runs=list(
                zip(comparison.run_names(runs), runs, map(command, runs), map(visibility, runs), strict=True)
            ),
            title=findings.headline(first) if is_single else f"{len(runs)} runs compared",
            verdict=findings.verdict(first) if is_single else _verdict(rows),
            notes=all_notes(runs, caveats),
            compared=[dict(zip(comparison.COLUMNS, row.cells(), strict=True)) for row in rows],
            chart=figures.chart(runs),
            heat_map=figures.heat_map(runs),
            by_class=figures.by_class(runs),
            gallery=gallery(first),
        )
    )
    write_text(file, page)


def all_notes(runs: Sequence[Results], caveats: Sequence[str]) -> list[str]:
    owners: dict[str, list[str]] = {}
    for name, results in zip(comparison.run_names(runs), runs, strict=True):
        for note in (*findings.warnings(results), *findings.notes(results)):
            owners.setdefault(note, []).append(name)
    own = (
        note if len(names) == len(runs) else f"{', '.join(names)}: {note}" for note, names in owners.items()
    )
    return [*caveats, *own]


def _verdict(rows: Sequence[comparison.Row]) -> findings.Verdict:
    paired = [(row, row.paired) for row in rows if row.paired]
    if not paired:
        return findings.Verdict("These runs share no images and victim, so no difference can be tested.", [])
    clear = [
        f"In {row.run}, {findings.victim_name(row.victim)} is fooled {100 * abs(pair.difference):.0f} points "
        f"{'more' if pair.difference > 0 else 'less'} often."
        for row, pair in paired
        if pair.interval[0] > 0 or pair.interval[1] < 0
    ]
    count = f"{len(clear)} of {len(paired)} results differ" if clear else "No result differs"
    count = f"{paired[0][0].run} differs" if len(clear) == len(paired) == 1 else count
    return findings.Verdict(f"{count} clearly from {rows[0].run}, on the same images.", clear[:8])
