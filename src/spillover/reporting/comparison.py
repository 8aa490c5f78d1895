"""Runs side by side. Each is paired with the first, image by image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spillover.core.statistics import Paired
from spillover.reporting import findings
from spillover.store.records import Sample, VictimEntry
from spillover.store.results import Results

COLUMNS = ("Run", "Attack", "Budget", *findings.COLUMNS, "Gradients", "Difference from the first")


class Row(NamedTuple):
    run: str
    results: Results
    victim: VictimEntry
    paired: Paired | None

    def cells(self) -> tuple[str, ...]:
        results, paired = self.results, self.paired
        difference = ""
        if paired:
            low, high = (100 * bound for bound in paired.interval)
            difference = f"{100 * paired.difference:+.1f} ({low:+.1f} to {high:+.1f})"
        attack = "audit" if results.audit else findings.attack_name(results)
        gradients = results.summary["gradients_per_image"]
        cost = "unknown" if gradients is None else str(gradients)
        return (
            self.run,
            attack,
            findings.budget_kept(results),
            *findings.victim_row(self.victim),
            cost,
            difference,
        )


def run_names(runs: Sequence[Results]) -> list[str]:
    """The folders' names, or their paths where those would clash."""
    names = [each.name for each in runs]
    return names if len(set(names)) == len(names) else [str(each.folder.path) for each in runs]


def compare(runs: Sequence[Results]) -> tuple[list[Row], list[str]]:
    """The rows, and notes on what makes them less comparable than they look."""
    first, rows = runs[0], []
    notes: list[str] = []
    for name, results in zip(run_names(runs), runs, strict=True):
        shared = {}
        if results is not first:
            shared = _shared_images(first, results)
            notes += [f"{name}: {note}" for note in _differences(first, results, len(shared))]
        rows += [
            Row(name, results, each, _paired(first, results, each, shared))
            for each in results.summary["victims"]
        ]
    return rows, notes


def _paired(
    first: Results, results: Results, victim: VictimEntry, shared: dict[Sample, Sample]
) -> Paired | None:
    counterpart = _counterpart(first, results, victim)
    if not (shared and counterpart):
        return None
    before, now = first.outcomes(counterpart), results.outcomes(victim)
    pairs = [(before[old], now[new]) for new, old in shared.items() if new in now and old in before]
    return Paired.of(*map(list, zip(*pairs, strict=True))) if pairs else None


def _counterpart(first: Results, results: Results, victim: VictimEntry) -> VictimEntry | None:
    """The same victim in the first run; or, between two audits, the audited model."""
    victims = first.summary["victims"]
    if first.audit and results.audit and victim is results.summary["victims"][0]:
        return victims[0]
    return next(
        (each for each in victims if findings.victim_name(each) == findings.victim_name(victim)), None
    )


def _shared_images(first: Results, second: Results) -> dict[Sample, Sample]:
    """A name and a label are not enough: the data's hash or the pixels must match too."""
    same_data = first.record["data"]["hash"] == second.record["data"]["hash"]
    earlier = {sample[:2]: sample for sample in first.samples}
    return {
        sample: old
        for sample in second.samples
        if (old := earlier.get(sample[:2]))
        and (
            same_data
            or (first.folder.path / old.clean).read_bytes()
            == (second.folder.path / sample.clean).read_bytes()
        )
    }


def _differences(first: Results, other: Results, shared: int) -> Iterator[str]:
    if shared < max(len(first.samples), len(other.samples)):
        yield (
            f"it shares {shared} of its {len(other.samples)} images with the first run, and only "
            "those are paired."
        )
    if first.budget() != other.budget():
        yield f"its budget is {other.budget()}, and the first run's is {first.budget()}."
    if first.record["attack"]["targeted"] != other.record["attack"]["targeted"]:
        yield "only one of it and the first run is targeted."
    before, now = (
        {
            model["name"]: model["weights_hash"]
            for model in (*each.record["surrogates"], *each.summary["victims"])
        }
        for each in (first, other)
    )
    for name in now:
        if before.get(name, now[name]) != now[name]:
            yield f"{name} has other weights than in the first run."
