"""From a grid and images to measured values beside the published ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from spillover.comparing.shelf import Shelf
from spillover.core.errors import Problems, nearest, require, unknown
from spillover.core.keywords import with_keywords
from spillover.core.options import Data, ModelLike, ReproduceOptions
from spillover.data.dataset import Dataset
from spillover.data.sources import open_dataset, shown_as
from spillover.engine.plan import check_precision
from spillover.jobs.job import started
from spillover.methods.loose import import_methods
from spillover.models.loaders import as_list, load_model, load_unweighted
from spillover.reproducing.attacks import attack_of, needs_search
from spillover.reproducing.estimate import estimate
from spillover.reproducing.grid import Grid, Row, grid_file, load_grid
from spillover.reproducing.models import GridModels
from spillover.reproducing.runner import Runner
from spillover.reproducing.saving import definition_of, earlier_result, save_result, with_kept_rows
from spillover.searching.paths import ALGORITHMS
from spillover.store.comparisons import REPRODUCTION_MARKER, require_ours
from spillover.store.reproductions import REPRODUCTION, Cell, Reproduction, RowResult

_SEARCH_IMAGES = 256


@with_keywords
def reproduce(
    name: str | Path,
    data: Data,
    *,
    out: str | Path,
    use: Mapping[str, ModelLike] | None = None,
    options: ReproduceOptions,
) -> Reproduction:
    """Run a paper's table or figure, or a grid file, and return what is saved as NAME.json.

    The same call again resumes. A dry run loads no timm or torchvision weights, and writes nothing.

    Args:
        name: A built-in grid, such as `fpr-table-2`, or a grid file.
        data: The images to report on.
        out: The folder. Grids that share it share their adversarial images.
        use: Models or defences, by the names that the grid gives them.

    Example:
        >>> result = spillover.reproduce("grid.toml", "images", out="tables", limit=4)
        >>> [row["label"] for row in result["rows"]]
        ['Mine MI']
    """
    grid, folder, dry_run, limit = load_grid(name), Path(out), options.dry_run, options.limit
    rows, changes = _chosen(grid, as_list(options.only)), _search_changes(options)
    require_ours(folder, REPRODUCTION_MARKER, "reproductions")
    check_precision(options.precision)
    import_methods(options.imports)
    require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
    name = grid_file(name).stem
    earlier = earlier_result(folder, name)
    options = replace(options, limit=None, size=options.size or grid.size)
    whole = open_dataset(data, options)
    apart = None if options.search_data is None else open_dataset(options.search_data, options)
    if apart is None and any(map(needs_search, grid.rows)):
        whole, apart = _split(whole)
    models = GridModels(grid, use or {}, options.stand_ins, Shelf(load_unweighted if dry_run else load_model))
    with started(options) as job:
        runner = Runner(
            job, grid, models, replace(whole, items=whole.items[:limit]), apart, changes, folder, options
        )
        job.progress.start("Loading models")
        _check(runner, rows)
        filled = estimate(runner, rows) if dry_run else _measured(runner, rows, shown_as(data))
    result: Reproduction = {
        "format_version": REPRODUCTION.version,
        "title": grid.title,
        "dry_run": dry_run,
        "saved_as": grid.saved_as,
        "columns": [column.name for column in grid.columns],
        "rows": [{"label": row.label, "x": row.x, **each} for row, each in zip(rows, filled, strict=True)],
        "missing": models.missing,
        "stand_ins": models.stand_ins,
        "notes": _notes(runner, rows, dry_run),
    }
    if not dry_run:
        result = with_kept_rows(result, earlier, grid)
        if job.team.leads:
            save_result(result, folder, name)
    return result


def _search_changes(options: ReproduceOptions) -> dict[str, Any]:
    algorithm, evaluations = options.search_algorithm, options.search_evaluations
    require(
        evaluations is None or evaluations > 0, f"A search needs at least one evaluation; got {evaluations}."
    )
    if algorithm is None:
        return {"evaluations": evaluations} if evaluations else {}
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", algorithm, ALGORITHMS)
    return {"algorithm": algorithm, "evaluations": evaluations}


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
        for spec in filter(None, runner.models.defenses_of(column)):
            with problems:
                runner.defense(spec)
    problems.raise_any()
    for row in rows:
        runner.models.scorings(row)


def _measured(runner: Runner, rows: Sequence[Row], data_name: str) -> list[RowResult]:
    return [_row_result(runner, *each) for each in zip(rows, runner.fill(rows, data_name), strict=True)]


def _row_result(runner: Runner, row: Row, measured: Sequence[Cell]) -> RowResult:
    values = row.published or [math.nan] * len(runner.grid.columns)
    cells: list[Cell] = [
        {"published": None if math.isnan(value) else value, **cell}
        for value, cell in zip(values, measured, strict=True)
    ]
    folders = [runner.run_folder(row, spec) for spec in row.attacks]
    return {
        "definition": definition_of(runner.grid, row),
        "cells": cells,
        "runs": [folder.relative_to(runner.out).as_posix() for folder in folders if folder.exists()],
    }


def _notes(runner: Runner, rows: Sequence[Row], dry_run: bool) -> list[str]:
    grid, models = runner.grid, runner.models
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
    if (precision := runner.options.precision) != "fp32":
        notes.append("Times are for fp32." if dry_run else f"Gradients ran at the precision {precision}.")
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
        *(f"{name} is stood in for by {model}." for name, model in models.stand_ins.items()),
        *(f"{name} is missing: {reason}" for name, reason in models.missing.items()),
    ]
