"""The gate. Whatever the images cannot decide does not pass."""

from pathlib import Path

from spillover.core.errors import SpilloverError, require, some
from spillover.core.keywords import spelled
from spillover.core.spec import parse_number
from spillover.core.statistics import Paired, wilson
from spillover.store.records import Audit, AuditOutline, AuditSettings, Finding, Outcome, Rate
from spillover.store.results import Results
from spillover.store.resume import require_same

_LEVEL = 0.05
_LEAST_PAIRED, _MOST_IMAGES = 20, 100_000


def parse_rate(name: str, rate: float | str | None) -> float | None:
    if rate is None:
        return None
    text = str(rate).strip()
    value = parse_number(text.removesuffix("%"), spelled(name)) / (100 if text.endswith("%") else 1)
    require(
        0 <= value <= 1, f"{spelled(name)} is a fraction such as 0.2, or a share such as 20%; got {text}."
    )
    return value


def judged(results: Results, most: float | None, baseline: Results | None) -> Audit:
    """A weaker attack than was asked for can fail a model, but never pass it."""
    assert results.audit
    last, correct = results.audit["budgets"][-1], results.summary["victims"][0]["clean_correct"]
    findings = [] if most is None else [judge_limit(last, correct, most, results.eps)]
    findings += [judge_baseline(results, baseline, results.eps)] if baseline else []
    for finding in findings if results.summary.get("warnings") else ():
        if finding["outcome"] == "pass":
            finding["outcome"] = "undecided"
            finding["text"] += " But the attack was weak, so that cannot be believed."
    return {**results.audit, "gate": findings, "passed": all(each["outcome"] == "pass" for each in findings)}


def judge_limit(score: Rate, images: int, most: float, eps: float) -> Finding:
    rate, low, high = score["success"], score["success_low"], score["success_high"]
    outcome: Outcome
    found = f"Success at {255 * eps:.3g}/255 may be as high as {high:.1%}"
    if high <= most:
        outcome, text = "pass", f"{found}, which is within the limit of {most:.1%}."
    elif low > most:
        outcome, text = (
            "fail",
            f"Success at {255 * eps:.3g}/255 is at least {low:.1%}, above the limit of {most:.1%}.",
        )
    else:
        counts = (round(images * 1.1**step) for step in range(1, 150))
        needed = next((n for n in counts if n <= _MOST_IMAGES and wilson(rate * n, n)[1] <= most), None)
        advice = (
            f" At the same rate, about {needed} would show a pass: raise {spelled('limit')}."
            if needed
            else ""
        )
        outcome = "undecided"
        text = (
            f"{found}, above the limit of {most:.1%}, but {images} correct images are too few to "
            f"decide.{advice}"
        )
    return {"test": "max_success", "outcome": outcome, "limit": most, "text": text}


def open_baseline(path: str | Path | None, out: Path, request: AuditSettings) -> Results | None:
    """Before the work: only an audit of the same images by the same means can be paired with this one."""
    if path is None:
        return None
    require(
        Path(path).resolve() != out.resolve(), f"The baseline must be another folder than {spelled('out')}."
    )
    baseline, eps = Results.open(path), request["eps"]
    if not baseline.audit:
        raise SpilloverError(f"{path} is a run, not an audit, so it cannot be a baseline.")
    found, earlier = f"{path} cannot be paired with this audit", baseline.record["audit"]
    advice = "Audit the earlier model again with today's data and options."
    require(earlier["images"] == request["images"], f"{found}: the images or their labels differ. {advice}")
    require_same(_means(earlier), _means(request), found, advice)
    require(
        eps in (row["eps"] for row in baseline.audit["budgets"]),
        f"{path} has no results at {255 * eps:.3g}/255.",
    )
    return baseline


def require_same_recipes(baseline: Results | None, now: AuditOutline) -> None:
    """A stronger attack would otherwise pass for a weaker model, and a weaker one would hide it."""
    if baseline:
        before = baseline.record["outline"]
        old, new = before.get("recipes", {}), now.get("recipes", {})
        changed = [
            name for name in now["trials"] if name in before["trials"] and old.get(name) != new.get(name)
        ]
        require(
            not changed,
            f"{baseline.folder.path} cannot be paired with this audit: the recipe has changed for "
            f"{some(changed)}. Audit the earlier model again, into a new folder.",
        )


def _means(settings: AuditSettings) -> dict[str, object]:
    means = {key: settings.get(key) for key in ("limit", "thorough", "attack", "steps", "seed")}
    return means | {"surrogate": [each["weights_hash"] for each in settings["surrogate"]]}


def judge_baseline(results: Results, baseline: Results, eps: float) -> Finding:
    before, now = (each.fooled_by(eps) for each in (baseline, results))
    shared = [source for source in now if source in before]
    paired = Paired.of([before[source] for source in shared], [now[source] for source in shared])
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
        rise = 100 * max(paired.interval[1], 0)
        outcome = "pass"
        text = (
            f"It is not measurably easier to fool than the baseline: {counts}. A rise of over {rise:.0f} "
            "points is ruled out."
        )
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
