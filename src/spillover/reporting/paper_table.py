"""A comparison laid out as a paper's tables, in text that no format has escaped yet."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from spillover.reporting.findings import CAVEAT
from spillover.store.comparisons import ComparedRow, Comparison, OverSeeds
from spillover.store.results import shown_budget

MARKS = {"victim": "", "surrogate": "*", "validator": "†"}
# The columns of names, before those of numbers.
WORDS = ("Surrogate", "Attack")


class Entry(NamedTuple):
    text: str
    is_bold: bool = False


class Table(NamedTuple):
    """For one budget and step. Each block holds one surrogate's rows."""

    caption: str
    columns: list[str]
    blocks: list[list[list[Entry]]]


def tables_of(result: Comparison) -> Iterator[Table]:
    victims = [
        each["victim"] + (f" behind {each['defense']}" if each["defense"] else "")
        for each in result["columns"]
    ]
    has_steps = any(row["step"] for row in result["rows"])
    for (budget, step), rows in groupby(result["rows"], lambda row: (budget_of(row), row["step"])):
        when = f", after step {step}" if step else ", after the last step" * has_steps
        yield Table(
            f"{measure_of(result)} at {budget}{when}.",
            [*WORDS, *victims, "Mean", "p", "Gradients", "Seconds"],
            [
                [_entries(row, place == 0) for place, row in enumerate(block)]
                for _, block in groupby(rows, lambda row: row["surrogate"])
            ],
        )


def measure_of(result: Comparison) -> str:
    return "Targeted success (%)" if result["targeted"] else "Success (%)"


def budget_of(row: ComparedRow) -> str:
    return "L-infinity " * (row["budget"]["part"] == "LInf") + shown_budget(row["budget"])


def _entries(row: ComparedRow, is_first: bool) -> list[Entry]:
    p, seconds = row["p"], row["seconds_per_image"]
    return [
        Entry(row["surrogate"] * is_first),
        Entry(row["attack"] + " (without its edits)" * row["weakened"]),
        *(Entry(_rate(cell["success"]) + MARKS[cell["role"]], cell["best"]) for cell in row["cells"]),
        Entry(_rate(row["mean"]), row["best"]),
        Entry("" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"),
        Entry(f"{row['gradients_per_image']:.0f}"),
        Entry(f"{seconds:.{3 if seconds < 0.1 else 2}f}"),
    ]


def _rate(rate: OverSeeds | None) -> str:
    if rate is None:
        return "n/a"
    return f"{100 * rate['mean']:.1f}" + (
        "" if rate["deviation"] is None else f" ± {100 * rate['deviation']:.1f}"
    )


def notes_of(result: Comparison) -> list[str]:
    """How to read the tables, and then what the runs noted."""
    rows, seeds, images = result["rows"], len(result["seeds"]), result["images"]
    roles = {cell["role"] for row in rows for cell in row["cells"]}
    among = (
        f"all {images} images"
        if result["all_images"]
        else f"those of the {images} images that a victim gets right when clean"
    )
    sentences = {
        f"Rates count {among}.": True,
        f"Each is a mean over {seeds} seeds, with its standard deviation.": seeds > 1,
        "A star (*) marks the surrogate itself, which is left out of the mean.": "surrogate" in roles,
        "A dagger (†) marks a model that an attack was tuned on, which is left out of its block's "
        "means.": "validator" in roles,
        "The mean covers undefended victims only.": any(each["defense"] for each in result["columns"]),
        "The best of each block is in bold. p is from a two-sided paired test of a row's mean against the "
        "best, over the images, with Holm's correction.": any(row["p"] is not None for row in rows),
        "Gradients and seconds are for crafting one image.": True,
    }
    legend = " ".join(text for text, applies in sentences.items() if applies)
    return [legend, *_mixed_precisions(rows), *result["notes"], CAVEAT]


def _mixed_precisions(rows: list[ComparedRow]) -> Iterator[str]:
    for surrogate in dict.fromkeys(row["surrogate"] for row in rows):
        used = {
            row["precision"] for row in rows if row["surrogate"] == surrogate and row["gradients_per_image"]
        }
        if len(used) > 1:
            yield f"The rows of {surrogate} ran in different precisions: {' and '.join(sorted(used))}."
