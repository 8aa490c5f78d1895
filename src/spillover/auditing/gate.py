"""The gate. Whatever the images cannot decide does not pass."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from spillover.core.errors import SpilloverError, require, some
from spillover.core.goal import Goal
from spillover.core.keywords import spelled
from spillover.core.options import GateOptions
from spillover.core.spec import parse_number
from spillover.core.statistics import Paired, wilson
from spillover.store.records import Audit, AuditSettings, Finding, Outcome, Rate, RunRecord
from spillover.store.results import Results
from spillover.store.resume import require_same

_LEVEL = 0.05
_LEAST_PAIRED, _MOST_IMAGES = 20, 100_000


class Limits(NamedTuple):
    max_success: float | None
    min_accuracy: float | None


def limits_of(options: GateOptions) -> Limits:
    return Limits(*(_parse_rate(name, getattr(options, name)) for name in Limits._fields))


def _parse_rate(name: str, rate: float | str | None) -> float | None:
    if rate is None:
        return None
    text = str(rate).strip()
    value = parse_number(text.removesuffix("%"), spelled(name)) / (100 if text.endswith("%") else 1)
    require(
        0 <= value <= 1, f"{spelled(name)} is a fraction such as 0.2, or a share such as 20%; got {text}."
    )
    return value


def judged(results: Results, limits: Limits, baseline: Results | None) -> Audit:
    """A weak attack can fail a model, but never pass it."""
    assert results.audit
    last, score, findings = results.audit["budgets"][-1], results.summary["victims"][0], []
    if limits.max_success is not None:
        findings.append(judge_limit(last, score["clean_correct"], limits.max_success, results.budget()))
    if limits.min_accuracy is not None:
        findings.append(_judge_floor(results, last["robust_accuracy"], limits.min_accuracy))
    if baseline:
        findings.append(_judge_baseline(results, baseline))
    kinds = some(dict.fromkeys(each["kind"] for each in results.audit["warnings"]))
    for finding in findings:
        if kinds and finding["outcome"] == "pass":
            finding["outcome"] = "undecided"
            finding["text"] += f" But that cannot be believed: see the warning ({kinds})."
    return {**results.audit, "gate": findings, "passed": all(each["outcome"] == "pass" for each in findings)}


def _too_few(rate: float, most: float, images: str) -> str:
    """For a rate that must surely be at most `most`."""
    counts = (round(10 * 1.1**step) for step in range(100))
    needed = next((n for n in counts if n <= _MOST_IMAGES and wilson(rate * n, n)[1] <= most), None)
    advice = (
        f" At the same rate, about {needed} would show a pass: raise {spelled('limit')}." if needed else ""
    )
    return f"but {images} are too few to decide.{advice}"


def judge_limit(score: Rate, images: int, most: float, budget: str) -> Finding:
    low, high = score["success_low"], score["success_high"]
    outcome: Outcome = "pass" if high <= most else "fail" if low > most else "undecided"
    found, limit = f"Success at {budget} may be as high as {high:.1%}", f"the limit of {most:.1%}"
    too_few = _too_few(score["success"], most, f"{images} correct images")
    texts = {
        "pass": f"{found}, which is within {limit}.",
        "fail": f"Success at {budget} is at least {low:.1%}, above {limit}.",
        "undecided": f"{found}, above {limit}, {too_few}",
    }
    return {"test": "max_success", "outcome": outcome, "limit": most, "text": texts[outcome]}


def _judge_floor(results: Results, accuracy: float | None, least: float) -> Finding:
    finding: Finding = {"test": "min_accuracy", "outcome": "undecided", "limit": least, "text": ""}
    if accuracy is None:
        return finding | {"text": "Without labels, its robust accuracy is unknown."}
    images, what, floor = (
        len(results.samples),
        f"Robust accuracy at {results.budget()}",
        f"the floor of {least:.1%}",
    )
    low, high = wilson(round(accuracy * images), images)
    if high < least:
        return finding | {"outcome": "fail", "text": f"{what} is at most {high:.1%}, below {floor}."}
    if results.record["attack"]["targeted"]:
        return finding | {
            "text": f"A targeted attack does not try for any wrong class, so it cannot show {floor}."
        }
    if low >= least:
        return finding | {"outcome": "pass", "text": f"{what} is at least {low:.1%}, which meets {floor}."}
    advice = _too_few(1 - accuracy, 1 - least, f"{images} images")
    return finding | {"text": f"{what} may be as low as {low:.1%}, below {floor}, {advice}"}


def open_baseline(path: str | Path | None, out: Path) -> Results | None:
    if path is None:
        return None
    require(
        Path(path).resolve() != out.resolve(), f"The baseline must be another folder than {spelled('out')}."
    )
    baseline = Results.open(path)
    if not baseline.audit:
        raise SpilloverError(f"{path} is a run, not an audit, so it cannot be a baseline.")
    return baseline


def require_pairable(
    baseline: Results | None, record: RunRecord, images: Iterable[tuple[bytes, Goal]]
) -> None:
    """Before the work: only an audit of the same images by the same means can be paired with this one.

    A stronger attack would otherwise pass for a weaker model, and a weaker one would hide it.
    """
    if not (baseline and baseline.audit):
        return
    found = f"The baseline {baseline.folder.path} cannot be paired with this audit"
    advice = "Audit the earlier model again with today's data and options, into a new folder."
    require_same(_means(baseline.record["audit"]), _means(record["audit"]), found, advice)
    eps = record["audit"]["eps"]
    require(
        eps in (row["eps"] for row in baseline.audit["budgets"]),
        f"{found}: it has no results at {baseline.budget(eps)}.",
    )
    old, new = (each["outline"].get("recipes", {}) for each in (baseline.record, record))
    changed = [
        name for name in new if name in baseline.record["outline"]["trials"] and old.get(name) != new[name]
    ]
    require(not changed, f"{found}: the recipe has changed for {some(changed)}. {advice}")
    require(
        set(images) == set(map(baseline.content_of, baseline.samples)),
        f"{found}: the images or their labels differ. {advice}",
    )


def _means(settings: AuditSettings) -> dict[str, object]:
    access, (_, *sides, resize) = settings.get("access", "transfer"), settings["framing"]
    return {key: settings.get(key) for key in ("limit", "thorough", "attack", "steps", "seed")} | {
        "size": "x".join(map(str, sides)),
        "resize": resize,
        "access": access,
        "queries": None if access == "transfer" else settings["queries"],
        "norm": settings.get("norm", "linf"),
        "targeted": settings.get("targeted", False),
        "surrogate": [each["weights_hash"] for each in settings["surrogate"]],
        "backbone": settings["backbone"],
        "images to fit on": settings["images"][1],
    }


def _judge_baseline(results: Results, baseline: Results) -> Finding:
    before, now = (each.fooled_by(results.eps) for each in (baseline, results))
    shared = [image for image in now if image in before]
    paired = Paired.of([before[image] for image in shared], [now[image] for image in shared])
    counts = (
        f"of {paired.images} images that both models get right, {paired.gained} are fooled only now and "
        f"{paired.lost} only before (p = {paired.p_rise:.2g})"
    )
    outcome: Outcome
    if paired.p_rise < _LEVEL:
        outcome, text = "fail", f"It is easier to fool than the baseline: {counts}."
    elif paired.images < _LEAST_PAIRED:
        outcome, text = "undecided", f"There are too few images to decide against the baseline: {counts}."
    else:
        rise = f"A rise of over {100 * max(paired.interval[1], 0):.0f} points is ruled out."
        outcome, text = "pass", f"It is not measurably easier to fool than the baseline: {counts}. {rise}"
    finding: Finding = {
        "test": "baseline",
        "outcome": outcome,
        "text": text,
        "baseline": str(baseline.folder.path),
    }
    return finding | {
        "images": paired.images,
        "gained": paired.gained,
        "lost": paired.lost,
        "p": paired.p_rise,
    }
