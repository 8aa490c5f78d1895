"""What a cell holds, from its row's finished runs."""

from collections.abc import Sequence

import numpy as np

from spillover.core.goal import Goal
from spillover.core.statistics import pooled_interval
from spillover.reproducing.grid import Column, Row
from spillover.reproducing.models import GridModels
from spillover.store.records import VictimKey
from spillover.store.reproductions import Cell, Measured
from spillover.store.results import Results


def error_cell(models: GridModels, row: Row, column: Column, runs: Sequence[Results], stood_in: bool) -> Cell:
    grid, defenses, loaded = models.grid, models.defenses_of(column), models.victims_of(row, column)
    entries = {(each["name"], each["defense"] or ""): each for each in runs[0].summary["victims"]}
    # Roles follow the weights, which a stand-in can share under another name.
    roles = {name: entries[model.name, ""]["role"] for name, model in loaded.items()}
    own = [name for name, role in roles.items() if role == "surrogate"]
    left_out = [] if grid.counts_surrogates(column) else own
    counted = [name for name in loaded if name not in left_out]
    if not counted:
        return {"measured": None}

    def error(defense: str) -> Measured:
        return _error(runs, [entries[loaded[name].name, defense] for name in counted])

    return {
        "measured": error(defenses[0]),
        "as_saved": error(defenses[1]) if defenses[1:] else None,
        "images": len(runs[0].samples) - len(runs[0].repeats),
        "victims": [len(counted), len(grid.victims_of(row, column)) - len(left_out)],
        "white_box": bool(own) and len(grid.names_in(column)) == 1,
        "holds_validator": "validator" in roles.values(),
        "weakened": any(results.summary.get("warnings") for results in runs),
        "stand_in": stood_in or any(name in models.stand_ins for name in counted),
    }


def error_shares(runs: Sequence[Results], victims: Sequence[VictimKey]) -> np.ndarray:
    """For each image, the share of the runs and victims that get it wrong."""
    scorings = [results.rows(victim) for results in runs for victim in victims]
    shares = np.mean(
        [[Goal(row.label).is_met_by(row.adversarial_prediction) for row in rows] for rows in scorings], 0
    )
    return np.delete(shares, [*runs[0].repeats])


def _error(runs: Sequence[Results], victims: Sequence[VictimKey]) -> Measured:
    """The mean over the runs and victims, with the images as the interval's units."""
    shares = error_shares(runs, victims)
    low, high = pooled_interval(shares, len(runs) * len(victims))
    return {"error": float(shares.mean()), "low": low, "high": high}
