"""Paired differences between the rows of a reproduction, which decide whether a paper's ranking holds.

Errors are means over the victims that are black-box for every row. Intervals are at 95%, with images as the
units.
"""

import argparse
import json
from pathlib import Path

from common import row

from spillover.reproducing.cells import error_shares
from spillover.store.results import Results


def black_box(run: Results) -> set[tuple[str, str | None]]:
    return {(victim["name"], victim["defense"]) for victim in run.summary["victims"] if victim["black_box"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="NAME.json, from spillover reproduce.")
    parser.add_argument("--against", nargs="+", required=True, help="The labels of the rows to subtract.")
    options = parser.parse_args()

    rows = {
        each["label"]: [Results.open(options.result.parent / folder) for folder in each["runs"]]
        for each in json.loads(options.result.read_bytes())["rows"]
        if each["runs"]
    }
    shared = set.intersection(*(black_box(run) for runs in rows.values() for run in runs))
    row("Row", "Defence", "Victims", "Error", *(f"Less {label}" for label in options.against))
    for defense in sorted({defense for _, defense in shared}, key=lambda name: name or ""):
        victims = [{"name": name, "defense": defense} for name, behind in shared if behind == defense]
        found = {label: 100 * error_shares(runs, victims) for label, runs in rows.items()}
        for label, own in found.items():
            changes = (own - found[other] for other in options.against)
            shown = (
                f"{each.mean():+.1f} ± {1.96 * each.std(ddof=1) / len(each) ** 0.5:.1f}" for each in changes
            )
            row(label, defense or "", len(victims), f"{own.mean():.1f}", *shown)


if __name__ == "__main__":
    main()
