"""A grid's table on disk, which grows row by row."""

from pathlib import Path

from spillover.core.errors import some
from spillover.core.files import require_replaceable, short_hash, write_text
from spillover.reporting import reproductions as display
from spillover.reporting.tables import markdown_table, markdown_text
from spillover.reproducing.grid import Grid, Row
from spillover.store.reproductions import REPRODUCTION, Reproduction

_KEPT = "These rows are from an earlier command"


def definition_of(grid: Grid, row: Row) -> str:
    return short_hash((grid.model_dump(exclude={"rows", "title", "about"}), row.model_dump()))


def earlier_result(folder: Path, name: str) -> Reproduction | None:
    if (folder / f"{name}.json").exists():
        return REPRODUCTION.read(folder / f"{name}.json")
    for suffix in (".md", ".png"):
        require_replaceable(folder / f"{name}{suffix}", lambda content: False)
    return None


def with_kept_rows(result: Reproduction, earlier: Reproduction | None, grid: Grid) -> Reproduction:
    """Rows that an earlier command measured stay, unless the grid now defines them otherwise."""
    if not earlier or earlier["columns"] != result["columns"]:
        return result
    before, now, rows, kept = list(earlier["rows"]), list(result["rows"]), [], []
    for row in grid.rows:
        definition = definition_of(grid, row)
        if new := [each for each in now if each["definition"] == definition]:
            rows.append(new[0])
        elif old := [
            each
            for each in before
            if each["label"] == row.label and each.get("definition", definition) == definition
        ]:
            rows.append(old[0])
            images = max(cell.get("images", 0) for cell in old[0]["cells"])
            kept.append(f"{row.label} ({images} images)")
    if not kept:
        return result
    note = f"{_KEPT}, with its data and options: {some(kept, 20)}."
    notes = [
        *result["notes"],
        *(each for each in earlier["notes"] if not each.startswith((_KEPT, "Values are"))),
        note,
    ]
    return result | {
        "rows": rows,
        "missing": earlier["missing"] | result["missing"],
        "stand_ins": earlier["stand_ins"] | result["stand_ins"],
        "notes": list(dict.fromkeys(notes)),
    }


def save_result(result: Reproduction, folder: Path, name: str) -> None:
    REPRODUCTION.write(folder / f"{name}.json", result)
    notes = (f"{markdown_text(note)}\n" for note in result["notes"])
    write_text(
        folder / f"{name}.md",
        "\n".join([f"# {markdown_text(result['title'])}\n", markdown_table(*display.table(result)), *notes]),
    )
    display.draw(result, folder / f"{name}.png")
