"""From a grid and images to measured values beside the published ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from spillover.core.errors import Problems, nearest, require, unknown
from spillover.core.files import require_writable, write_json, write_text
from spillover.core.progress import SILENT, Progress
from spillover.data.dataset import Dataset
from spillover.data.images import Size
from spillover.data.sources import Data, open_dataset
from spillover.evaluation.defenses import defense
from spillover.models.loaders import ModelLike, load_model, load_unweighted
from spillover.searching.search import ALGORITHMS
from spillover.workflows.reporting.tables import markdown_table, markdown_text
from spillover.workflows.reproducing import display
from spillover.workflows.reproducing.attacks import attack_of, needs_search
from spillover.workflows.reproducing.cast import Cast
from spillover.workflows.reproducing.estimate import estimate
from spillover.workflows.reproducing.grid import FORMAT_VERSION, Grid, Row, grid_file, load_grid
from spillover.workflows.reproducing.runner import Runner

_SEARCH_IMAGES = 256
_MARKER = ".reproductions"


def reproduce(
    name: str | Path,
    data: Data,
    *,
    out: str | Path,
    dry_run: bool = False,
    only: str | Sequence[str] = (),
    stand_ins: bool = False,
    use: Mapping[str, ModelLike] | None = None,
    search_data: Data | None = None,
    search_algorithm: str | None = None,
    search_evaluations: int | None = None,
    limit: int | None = None,
    size: Size | None = None,
    resize: str = "squash",
    label_base: int | None = None,
    ignore_labels: bool = False,
    skip_bad: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Run a paper's table or figure, or a grid file, in fp32, and return what is saved as NAME.json.

    The same call again resumes, and grids that share `out` share their adversarial images. `only` picks rows
    by patterns such as "ViT-B *". A dry run loads no timm or torchvision weights, and writes nothing.
    """
    grid, folder = load_grid(name), Path(out)
    rows = _chosen(grid, [only] if isinstance(only, str) else only)
    require_writable(folder / _MARKER)
    require(
        (folder / _MARKER).exists() or not any(folder.glob("[!.]*")),
        f"{folder} is not empty and holds no reproductions. Choose a new folder.",
    )
    require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
    whole = open_dataset(data, label_base=label_base, ignore_labels=ignore_labels)
    apart = (
        None
        if search_data is None
        else open_dataset(search_data, label_base=label_base, ignore_labels=ignore_labels)
    )
    if apart is None and any(map(needs_search, grid.rows)):
        whole, apart = _split(whole)
    changes = {"algorithm": search_algorithm, "evaluations": search_evaluations}
    changes = {key: value for key, value in changes.items() if value is not None}
    require(
        search_evaluations is None or search_evaluations > 0,
        f"A search needs at least one evaluation; got {search_evaluations}.",
    )
    if search_algorithm is not None:
        if search_algorithm not in ALGORITHMS:
            raise unknown("algorithm", search_algorithm, ALGORITHMS)
        changes.setdefault("evaluations", None)
    cast = Cast(grid, use or {}, stand_ins, load_unweighted if dry_run else load_model)
    options = {
        "size": size or grid.size,
        "resize": resize,
        "skip_bad": skip_bad,
        "seed": seed,
        "batch_size": batch_size,
        "device": device,
    }
    runner = Runner(
        grid, cast, replace(whole, items=whole.items[:limit]), apart, changes, folder, options, progress
    )
    progress.start("Loading models")
    _check(runner, rows)

    if dry_run:
        filled = estimate(runner, rows)
    else:
        write_text(folder / _MARKER, "")
        filled = [_measured(runner, row) for row in rows]
    result = {
        "format_version": FORMAT_VERSION,
        "title": grid.title,
        "dry_run": dry_run,
        "saved_as": grid.saved_as,
        "columns": [column.name for column in grid.columns],
        "rows": [
            {"label": row.label, "x": row.x, **values} for row, values in zip(rows, filled, strict=True)
        ],
        "missing": cast.missing,
        "stand_ins": cast.stand_ins,
        "notes": _notes(runner, rows, dry_run),
    }
    if not dry_run:
        _save(result, folder, grid_file(name).stem)
    return result


def _chosen(grid: Grid, patterns: Sequence[str]) -> list[Row]:
    labels = [row.label for row in grid.rows]
    for pattern in patterns:
        require(
            any(fnmatch(label, pattern) for label in labels),
            f"No row matches '{pattern}'.{nearest(pattern, labels)}",
        )
    return [row for row in grid.rows if any(fnmatch(row.label, pattern) for pattern in patterns or "*")]


def _split(whole: Dataset) -> tuple[Dataset, Dataset]:
    """A path is never scored on the images that it was searched on."""
    kept = len(whole.items) - min(_SEARCH_IMAGES, len(whole.items) // 2)
    return replace(whole, items=whole.items[:kept]), replace(whole, items=whole.items[kept:])


def _check(runner: Runner, rows: Sequence[Row]) -> None:
    problems = Problems()
    for row in rows:
        for spec in row.attacks:
            with problems:
                attack_of(runner.grid, row, spec)
        with problems:
            search = runner.search_of(row)
            require(
                search.validators or not needs_search(row),
                f"The row {row.label} searches, so it needs validators.",
            )
            if search.algorithm not in ALGORITHMS:
                raise unknown("algorithm", search.algorithm, ALGORITHMS)
    for column in runner.grid.columns:
        for spec in filter(None, runner.cast.defenses_of(column)):
            with problems:
                defense(spec)
    problems.raise_any()
    for row in rows:
        runner.cast.scorings(row)


def _measured(runner: Runner, row: Row) -> dict[str, Any]:
    values = row.published or [math.nan] * len(runner.grid.columns)
    cells = [
        {"published": None if math.isnan(value) else value, **cell}
        for value, cell in zip(values, runner.cells(row), strict=True)
    ]
    folders = [runner.run_folder(row, spec) for spec in row.attacks]
    return {
        "cells": cells,
        "runs": [folder.relative_to(runner.out).as_posix() for folder in folders if folder.exists()],
    }


def _notes(runner: Runner, rows: Sequence[Row], dry_run: bool) -> list[str]:
    grid, cast = runner.grid, runner.cast
    notes = [grid.about] if grid.about else []
    if dry_run:
        notes.append("Times assume that every named model can be downloaded.")
    else:
        notes.append(
            f"Values are errors in percent over {len(runner.data.items)} images, clean errors included, "
            "with 95% intervals."
        )
        if grid.saved_as:
            notes.append(f"As published, the images are first saved through {grid.saved_as}.")
    notes += [
        f"The search for {label} found no better path, so that row attacks the unchanged model."
        for label in runner.found_nothing
    ]
    if not runner.data.labels_from:
        notes.append("The images are model-labelled.")
    if runner.search_changes and any(map(needs_search, rows)):
        changes = ", ".join(f"{key} {value or 'by default'}" for key, value in runner.search_changes.items())
        notes.append(f"The searches depart from the grid's: {changes}.")
    return [
        *notes,
        *(f"{name} is stood in for by {model}." for name, model in cast.stand_ins.items()),
        *(f"{name} is missing: {reason}" for name, reason in cast.missing.items()),
    ]


def _save(result: dict[str, Any], folder: Path, name: str) -> None:
    write_json(folder / f"{name}.json", result)
    notes = (f"{markdown_text(note)}\n" for note in result["notes"])
    write_text(
        folder / f"{name}.md",
        "\n".join([f"# {markdown_text(result['title'])}\n", markdown_table(*display.table(result)), *notes]),
    )
    display.draw(result, folder / f"{name}.png")
