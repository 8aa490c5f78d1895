"""Compare runs, in the format that the file's name asks for."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from spillover.core.errors import Problems, require
from spillover.core.files import require_replaceable, write_text
from spillover.reporting import findings, tables
from spillover.reporting.audits import AuditWords
from spillover.reporting.comparison import compare, run_names
from spillover.reporting.page import all_notes, write_page
from spillover.store.results import Results

_TABLES = {".md": tables.as_markdown, ".csv": tables.as_spreadsheet, ".tex": tables.as_latex}
# How each format begins.
_REPORT = re.compile(
    rb"\| Run \| Attack \| Budget \||run,attack,surrogates,norm,"
    rb"|\\begin\{tabular\}\S*\s\\hline\sRun & Attack & "
    rb"|\s*<!doctype html>.*Every setting is in run\.json",
    re.DOTALL,
)


def report(runs: str | Path | Sequence[str | Path], *, out: str | Path) -> None:
    """Write runs or audits side by side, with paired differences from the first.

    Args:
        runs: Finished folders.
        out: The file to write. Its name ends in .html, .md, .csv or .tex.

    Example:
        >>> _ = spillover.run("images", "model.py:build", "fgsm", "other.py:build", out="fgsm", limit=4)
        >>> spillover.report("fgsm", out="table.md")
        >>> open("table.md").read().startswith("| Run |")
        True
    """
    file, opened, problems = Path(out), [], Problems()
    kind = file.suffix.lower()
    with problems:
        require(
            kind in (".html", *_TABLES),
            f"The report's name must end in .html, .md, .csv or .tex; got {file}.",
        )
        require_replaceable(file, _REPORT.match)
    for run in [runs] if isinstance(runs, str | Path) else runs:
        with problems:
            opened.append(Results.open(run))
    problems.raise_any()
    require(opened, "Give at least one run.")
    if kind == ".html":
        write_page(opened, file)
        return
    rows, caveats = compare(opened)
    require(rows, "These runs have no victims yet. Score some with spillover evaluate.")
    write_text(
        file, _TABLES[kind](rows, [*_audits_in_words(opened), *all_notes(opened, caveats), findings.CAVEAT])
    )


def _audits_in_words(runs: Sequence[Results]) -> Iterator[str]:
    """A table's row holds only an audit's largest budget."""
    for name, results in zip(run_names(runs), runs, strict=True):
        if results.audit:
            rows = AuditWords(results, results.audit).table()[1]
            sweep = ", ".join(f"{rate} at {budget} (noise {noise})" for budget, _, rate, *_, noise in rows)
            yield f"{name}: {findings.verdict(results).headline} By budget: {sweep}."
