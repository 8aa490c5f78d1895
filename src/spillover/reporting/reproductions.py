"""A reproduction as a table of text, and as a figure."""

from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from spillover.core.files import replacing
from spillover.store.reproductions import Cell, Measured, Reproduction

Table = tuple[list[str], list[list[str]]]


def table(result: Reproduction) -> Table:
    """One line for each cell."""
    if result["dry_run"]:
        return _costs(result)
    has_saved, lines = bool(result["saved_as"]), []
    for row in result["rows"]:
        for column, cell in zip(result["columns"], row["cells"], strict=True):
            published = cell["published"]
            shown = (
                ""
                if published is None
                else f"{published:.1e}"
                if 0 < published < 0.01
                else f"{published:.1f}"
            )
            saved = [_value(cell["as_saved"]) if cell.get("as_saved") else ""] * has_saved
            lines.append([row["label"], column, shown, _value(cell["measured"]), *saved, _marks(cell)])
    return ["Row", "Column", "Published", "Lossless", *["As published"] * has_saved, "Marks"], lines


def _value(measured: Measured | None) -> str:
    if measured is None:
        return "missing"
    if "gradient" in measured:
        return f"{measured['gradient']:.1e}"
    return "{:.1f} ({:.0f} to {:.0f})".format(*_percents(measured))


def _percents(measured: Measured) -> tuple[float, ...]:
    return 100 * measured["error"], 100 * measured["low"], 100 * measured["high"]


def _marks(cell: Cell) -> str:
    counted, wanted = cell.get("victims", (0, 0))
    marks = {
        f"{counted} of {wanted} victims": counted < wanted,
        "stand-in": cell.get("stand_in"),
        "attack without its edits": cell.get("weakened"),
        "white-box": cell.get("white_box"),
        "includes its validator": cell.get("holds_validator"),
    }
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _costs(result: Reproduction) -> Table:
    def duration(seconds: float | None) -> str:
        return "missing" if seconds is None else str(timedelta(seconds=round(seconds)))

    lines = [
        [row["label"], str(row["images"]), str(row["gradients"]), duration(row["seconds"])]
        for row in result["rows"]
    ]
    total = ["In all", "", "", duration(sum(row["seconds"] or 0 for row in result["rows"]))]
    return ["Row", "Images", "Gradients per image", "Rough time left"], [*lines, total]


def draw(result: Reproduction, file: Path) -> None:
    """The last column against x. Curves share a panel where they share their x values."""
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for row in result["rows"]:
        if row["x"] is not None and (measured := row["cells"][-1]["measured"]) and "error" in measured:
            curves[row["label"].rpartition(" ")[0]].append((row["x"], *_percents(measured)))
    panels = list(dict.fromkeys(tuple(point[0] for point in points) for points in curves.values()))
    if not panels:
        return
    figure = Figure(figsize=(1 + 4.2 * len(panels), 3.8), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for label, points in curves.items():
        x, error, low, high = zip(*points, strict=True)
        panel = axes[panels.index(x)]
        panel.plot(x, error, "o-", label=label)
        panel.fill_between(x, low, high, alpha=0.15)
        for text in panel.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
    axes[0].set_ylabel(f"Error, %: {result['columns'][-1]}", parse_math=False)
    figure.suptitle(result["title"], parse_math=False)
    with replacing(file) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
