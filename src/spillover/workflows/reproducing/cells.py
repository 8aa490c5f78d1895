"""What a cell holds, from its row's finished runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spillover.evaluation.statistics import pooled_interval
from spillover.workflows.reporting.results import Results, Victim
from spillover.workflows.reproducing.cast import Cast
from spillover.workflows.reproducing.grid import Column, Row

Cell = dict[str, Any]


def error_cell(cast: Cast, row: Row, column: Column, runs: Sequence[Results], stood_in: bool) -> Cell:
    grid, defenses, loaded = cast.grid, cast.defenses_of(column), cast.victims_of(row, column)
    entries = {(each["name"], each["defense"] or ""): each for each in runs[0].summary["victims"]}
    # Roles follow the weights, which a stand-in can share under another name.
    roles = {name: entries[model.name, ""]["role"] for name, model in loaded.items()}
    own = [name for name, role in roles.items() if role == "surrogate"]
    left_out = [] if grid.counts_surrogates(column) else own
    counted = [name for name in loaded if name not in left_out]
    if not counted:
        return {"measured": None}

    def error(defense: str) -> dict[str, float]:
        return _error(runs, [entries[loaded[name].name, defense] for name in counted])

    return {
        "measured": error(defenses[0]),
        "as_saved": error(defenses[1]) if defenses[1:] else None,
        "images": len(runs[0].samples),
        "victims": [len(counted), len(grid.victims_of(row, column)) - len(left_out)],
        "white_box": bool(own) and len(grid.names_in(column)) == 1,
        "holds_validator": "validator" in roles.values(),
        "stand_in": stood_in or any(name in cast.stand_ins for name in counted),
    }


def error_shares(runs: Sequence[Results], victims: Sequence[Victim]) -> Tensor:
    """For each image, the share of the runs and victims that get it wrong."""
    scorings = [results.rows(victim) for results in runs for victim in victims]
    wrong = torch.tensor([[row.adversarial_prediction != row.label for row in rows] for rows in scorings])
    return wrong.double().mean(0)


def _error(runs: Sequence[Results], victims: Sequence[Victim]) -> dict[str, float]:
    """The mean over the runs and victims, with the images as the interval's units."""
    shares = error_shares(runs, victims)
    low, high = pooled_interval(shares, len(runs) * len(victims))
    return {"error": float(shares.mean()), "low": low, "high": high}
