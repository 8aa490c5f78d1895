"""What a grid would cost, without running it."""

import time
from pathlib import Path
from typing import Any

import torch

from spillover.engine.loop import passes_per_member
from spillover.graph.hardware import choose_device
from spillover.searching.search import ALGORITHMS
from spillover.workflows.inputs import DEFAULT_SIZE
from spillover.workflows.reproducing.attacks import attack_of, needs_search
from spillover.workflows.reproducing.grid import Row
from spillover.workflows.reproducing.runner import Runner

# A whole network reaches about this share of the rate of one large product.
_EFFICIENCY, _SIDE = 0.75, 1024


def estimate(runner: Runner, rows: list[Row]) -> list[dict[str, Any]]:
    """Work that is finished, or that an earlier row will do, costs nothing."""
    rate, counted, plans = _rate(choose_device(runner.options["device"])), set[Path](), []

    def flops(name: str) -> int:
        model = runner.cast.model(name)
        return model.profile(torch.empty(0, 3, *model.size or DEFAULT_SIZE)).flops if model else 0

    def is_new(file: Path) -> bool:
        new = not file.exists() and file not in counted
        counted.add(file)
        return new

    scoring = sum((1 + len(defenses)) * flops(name) for name, defenses in runner.scorings().items())
    # The clean images are scored for the first run alone.
    clean_scoring = scoring
    for row in rows:
        names, images, work, gradients = runner.needed(row), runner.images_of(row), 0.0, 0.0
        is_possible = all(list(map(runner.cast.model, names)))
        for spec in row.attacks:
            passes = passes_per_member(attack_of(runner.grid, row, spec), len(row.surrogates), 3)
            gradients += passes * len(row.surrogates)
            if is_possible and is_new(runner.run_folder(row, spec) / "predictions.csv"):
                work += images * (2 * passes * sum(map(flops, row.surrogates)) + scoring + clean_scoring)
                clean_scoring = 0
        if is_possible and needs_search(row) and is_new(runner.path_file(row)):
            search = runner.search_of(row)
            evaluations = search.evaluations or ALGORITHMS[search.algorithm].default_evaluations
            work += evaluations * (4 if search.algorithm == "gradient" else 1.5) * sum(map(flops, names))
        plans.append(
            {"images": images, "gradients": round(gradients), "seconds": work / rate if is_possible else None}
        )
    return plans


def _rate(device: torch.device) -> float:
    matrix, seconds = torch.ones(_SIDE, _SIDE, device=device), []
    for _ in range(3):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return _EFFICIENCY * 2 * _SIDE**3 / min(seconds)
