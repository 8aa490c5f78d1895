"""The gate. Whatever the images cannot decide does not pass."""

from pathlib import Path
from typing import Any

from spillover.core.errors import require, some
from spillover.core.files import differences
from spillover.core.spec import parse_number
from spillover.evaluation.statistics import Paired, wilson
from spillover.workflows.reporting.results import Results

Finding = dict[str, Any]
_LEVEL = 0.05
_LEAST_PAIRED, _MOST_IMAGES = 20, 100_000


def parse_rate(rate: float | str) -> float:
    text = str(rate).strip()
    value = parse_number(text.removesuffix("%"), "--max-success") / (100 if text.endswith("%") else 1)
    require(0 <= value <= 1, f"--max-success is a fraction such as 0.2, or a share such as 20%; got {text}.")
    return value


def judge_limit(score: dict[str, Any], most: float, eps: float) -> Finding:
    rate, low, high, images = (
        score[key] for key in ("success", "success_low", "success_high", "clean_correct")
    )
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
        advice = f" At the same rate, about {needed} would show a pass: raise --limit." if needed else ""
        outcome = "undecided"
        text = (
            f"{found}, above the limit of {most:.1%}, but {images} correct images are too few to "
            f"decide.{advice}"
        )
    return {"test": "max_success", "outcome": outcome, "limit": most, "text": text}


def open_baseline(path: str | Path, out: Path, record: dict[str, Any]) -> Results:
    """Before the work: only an audit of the same images by the same means can be paired with this one."""
    require(Path(path).resolve() != out.resolve(), "The baseline must be another folder than --out.")
    baseline = Results.open(path)
    require(baseline.audit, f"{path} is a run, not an audit, so it cannot be a baseline.")
    assert baseline.audit
    changes = list(differences(_means(baseline.record), _means(record)))
    if changes:
        changes = [
            "the images or their labels differ" if each.startswith("images") else each for each in changes
        ]
    require(
        not changes,
        f"{path} cannot be paired with this audit: {some(changes, 3, '; ')}. Audit the earlier model again "
        "with today's data and options.",
    )
    eps = record["attack"]["budget"]["eps"]
    require(
        eps in (row["eps"] for row in baseline.audit["budgets"]),
        f"{path} has no results at {255 * eps:.3g}/255.",
    )
    return baseline


def require_same_recipes(baseline: Results, record: dict[str, Any]) -> None:
    """A stronger attack would otherwise pass for a weaker model, and a weaker one would hide it."""
    before, now = baseline.record["outline"], record["outline"]
    changed = [
        name
        for name in now["trials"]
        if name in before["trials"]
        and before.get("recipes", {}).get(name) != now.get("recipes", {}).get(name)
    ]
    require(
        not changed,
        f"{baseline.folder.path} cannot be paired with this audit: the recipe has changed for "
        f"{some(changed)}. Audit the earlier model again, into a new folder.",
    )


def _means(record: dict[str, Any]) -> dict[str, Any]:
    settings = record["audit"]
    means = {key: settings[key] for key in ("images", "limit", "thorough", "attack", "steps", "seed")}
    return means | {"surrogate": [each["weights_hash"] for each in settings["surrogate"]]}


def judge_baseline(results: Results, baseline: Results, eps: float) -> Finding:
    before, now = (each.fooled_by(eps) for each in (baseline, results))
    shared = [source for source in now if source in before]
    paired = Paired.of([before[source] for source in shared], [now[source] for source in shared])
    counts = (
        f"of {paired.images} images that both models get right, {paired.gained} are fooled only now and "
        f"{paired.lost} only before (p = {paired.p_rise:.2g})"
    )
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
    figures = {"images": paired.images, "gained": paired.gained, "lost": paired.lost, "p": paired.p_rise}
    return {
        "test": "baseline",
        "outcome": outcome,
        "baseline": str(baseline.folder.path),
        **figures,
        "text": text,
    }
