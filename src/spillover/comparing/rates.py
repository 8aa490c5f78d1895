"""What a block of finished runs adds up to: one surrogate and budget, with a row for each attack."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from spillover.comparing.significance import holm, paired_p
from spillover.store.comparisons import Column, ComparedCell, ComparedRow, OverSeeds
from spillover.store.results import Results


class Outcomes(NamedTuple):
    """`fooled` is shaped (seed, column, image): 1 or 0, and NaN for an image that does not count."""

    row: ComparedRow
    fooled: np.ndarray


def outcomes_of(
    runs: Sequence[Results], columns: Sequence[Column], step: int | None, all_images: bool
) -> Outcomes:
    """From one run for each seed. The row's mean waits for the rest of its block."""
    fooled = np.full((len(runs), len(columns), len(runs[0].samples)), np.nan)
    for seed, results in enumerate(runs):
        entries = {(each["name"], each["defense"]): each for each in results.summary["victims"]}
        victims = [entries[column["victim"], column["defense"]] for column in columns]
        for place, victim in enumerate(victims):
            outcomes = results.outcomes(victim, all_images)
            fooled[seed, place] = [outcomes.get(sample, np.nan) for sample in results.samples]
    counted, record = (~np.isnan(fooled)).sum(2), runs[0].record
    cells: list[ComparedCell] = [
        {
            "success": _over_seeds(np.nanmean(fooled[:, place], 1)) if counted[:, place].all() else None,
            "images": int(counted[:, place].min()),
            "role": victim["role"],
            "best": False,
        }
        for place, victim in enumerate(victims)
    ]
    row: ComparedRow = {
        "surrogate": record["surrogates"][0]["name"],
        "attack": record["attack"]["name"],
        "budget": record["attack"]["budget"],
        "step": step,
        "steps": record.get("stopped_at") or record["attack"]["steps"],
        "cells": cells,
        "mean": None,
        "best": False,
        "p": None,
        "gradients_per_image": fmean(each.summary["gradients_per_image"] or 0 for each in runs),
        "seconds_per_image": fmean(each.summary["seconds_per_image"] or 0 for each in runs),
        "precision": record["precision"],
        "weakened": any(each.summary.get("warnings") for each in runs),
        "runs": [],
    }
    return Outcomes(row, fooled)


def ranked(block: Sequence[Outcomes], columns: Sequence[Column]) -> list[ComparedRow]:
    """Give each row its mean, mark the best, and test every other row against it."""
    rows = [each.row for each in block]
    averaged = []
    for place, column in enumerate(columns):
        cells = [row["cells"][place] for row in rows]
        rates = [cell["success"]["mean"] for cell in cells if cell["success"] and cell["role"] == "victim"]
        for cell in cells if len(rates) > 1 else ():
            cell["best"] = cell["role"] == "victim" and _is_top(cell["success"], max(rates))
        # Means can be compared only over the same victims, so one row's validator is left out of all.
        if len(rates) == len(cells) and not column["defense"]:
            averaged.append(place)
    if not averaged:
        return rows
    shares = [_shares(each.fooled[:, averaged]) for each in block]
    means = [float(each.sum(1).mean()) for each in shares]
    for row, each in zip(rows, shares, strict=True):
        row["mean"] = _over_seeds(each.sum(1))
        row["best"] = len(rows) > 1 and _is_top(row["mean"], max(means))
    top = next((index for index, row in enumerate(rows) if row["best"]), 0)
    others = [index for index in range(len(rows)) if index != top]
    tests = holm([paired_p((shares[top] - shares[index]).mean(0)) for index in others])
    for index, p in zip(others, tests, strict=True):
        rows[index]["p"] = p
    return rows


def _shares(fooled: np.ndarray) -> np.ndarray:
    """What each image adds to the mean over the victims, for each seed."""
    return np.nan_to_num(fooled / (~np.isnan(fooled)).sum(2, keepdims=True)).mean(1)


def _over_seeds(rates: np.ndarray) -> OverSeeds:
    # Sums of shares hold rounding errors, which would show as a deviation or a rate above 1.
    by_seed = rates.round(12).tolist()
    return {"mean": fmean(by_seed), "deviation": stdev(by_seed) if by_seed[1:] else None, "by_seed": by_seed}


def _is_top(rate: OverSeeds | None, highest: float) -> bool:
    return rate is not None and rate["mean"] > highest - 1e-9
