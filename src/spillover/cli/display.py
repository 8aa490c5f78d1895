"""Progress bars and tables. Markup is off, so that users' text stays text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from spillover.core.progress import SILENT, Progress

# Under torchrun, only the first process speaks, unless another has an error.
IS_DISTRIBUTED = "MASTER_ADDR" in os.environ and "RANK" in os.environ and os.getenv("WORLD_SIZE", "1") != "1"
_IS_SILENT = IS_DISTRIBUTED and os.environ["RANK"] != "0"

console = Console(markup=False, highlight=False, emoji=False, quiet=_IS_SILENT)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
_LOG_LINES = 10


class _Bars(Progress):
    """One live bar on a terminal; in a log file, a line for every tenth of a task."""

    def __init__(self, display: bars.Progress) -> None:
        self.display = display

    def start(self, task: str, total: int | None = None, done: int = 0) -> None:
        for finished in self.display.task_ids:
            self.display.remove_task(finished)
        self.display.add_task(task, total=total, completed=done, detail="")

    def advance(self, amount: int = 1, detail: str = "") -> None:
        task = self.display.tasks[-1]
        before = task.percentage // _LOG_LINES
        self.display.update(task.id, advance=amount, detail=detail or task.fields["detail"])
        if (
            not errors.is_terminal
            and task.percentage // _LOG_LINES > before
            and not task.finished
            and (task.elapsed or 0) > 2
        ):
            left = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            line = f"{task.description}: {task.completed:.0f}/{task.total}{left}. {task.fields['detail']}"
            errors.print(line.strip(), soft_wrap=True)


@contextmanager
def progress() -> Iterator[Progress]:
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn("{task.completed:.0f}/{task.total}"),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=errors,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=_IS_SILENT or not errors.is_terminal,
    )
    with display:
        yield SILENT if _IS_SILENT else _Bars(display)


def say(text: str) -> None:
    console.print(text, soft_wrap=True)


def show_options(options: dict[str, object]) -> Iterator[str]:
    for name, default in options.items():
        shown = f"{default:.3g}" if isinstance(default, float) else str(default).lower()
        yield name if default in (None, ()) else f"{name}={shown}"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str | Text]], numbers: int = 0) -> None:
    """`numbers` is the first column that is set to the right, if any is."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if 0 < numbers <= index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    wide = Console(markup=False, highlight=False, emoji=False, quiet=_IS_SILENT, width=200)
    (console if console.is_terminal else wide).print(table)


def print_run(path: Path) -> None:
    from spillover.reporting import findings
    from spillover.reporting.audits import AuditWords
    from spillover.store.results import Results

    results = Results.open(path)
    say(f"{findings.headline(results)}\n{findings.cost(results)}")
    victims, words = results.summary["victims"], results.audit and AuditWords(results, results.audit)
    if words:
        print_table(*words.table(), numbers=1)
    if len(victims) > bool(words):
        print_table(findings.COLUMNS, map(findings.victim_row, victims), numbers=1)
    if words:
        say("\n".join([words.verdict().headline, *words.verdict().details, findings.CAVEAT]))
    for warning in findings.warnings(results):
        say(f"Warning: {warning}")
    for note in findings.notes(results):
        say(f"Note: {note}")
    say(f"Report: {results.folder.report}")
