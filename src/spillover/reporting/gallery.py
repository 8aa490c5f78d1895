"""A few examples, as pictures embedded in the page."""

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from spillover.reporting import findings
from spillover.store.records import Sample
from spillover.store.results import Results

# Eighteen pictures of noise at this side take 3.7 MB at most.
_EXAMPLES, _SIDE = 6, 224
_MOST_ANSWERS = 6


def gallery(results: Results) -> list[dict[str, Any]]:
    """Images that fooled the most victims come first, and the classes take turns."""
    victims = results.summary["victims"]
    fooled = Counter(sample for victim in victims for sample, hit in results.outcomes(victim).items() if hit)
    seen: Counter[int] = Counter()
    ranked: list[tuple[bool, int, int, int]] = []
    for row, sample in sorted(enumerate(results.samples), key=lambda pair: -fooled[pair[1]]):
        ranked.append((not fooled[sample], seen[sample.label], len(ranked), row))
        seen[sample.label] += 1
    return [_example(results, results.samples[row], row) for *_, row in sorted(ranked)[:_EXAMPLES]]


def _example(results: Results, sample: Sample, row: int) -> dict[str, Any]:
    clean, adversarial = map(results.folder.picture, (sample.clean, sample.adversarial))
    change = np.asarray(adversarial, dtype=float) - np.asarray(clean)
    gain = 127.5 / max(np.abs(change).max(), 1)
    stretched = Image.fromarray((127.5 + gain * change).astype(np.uint8))
    pictures = {"Clean": clean, f"Change, times {gain:.0f}": stretched, "Adversarial": adversarial}
    answers = [(victim, results.rows(victim)[row]) for victim in results.summary["victims"][:_MOST_ANSWERS]]
    how = ""
    if results.audit and (hit := results.audit["fooled_at"].get(sample.source)):
        how = f"Fooled at {results.budget(hit[0])} by {results.audit['trials'][int(hit[1])]['name']}"
    return {
        "source": sample.source,
        "label": results.class_name(sample.label),
        "target": None if sample.target is None else results.class_name(sample.target),
        "how": how,
        "pictures": {caption: _embedded(picture) for caption, picture in pictures.items()},
        "answers": [
            (
                findings.victim_name(victim),
                *map(results.class_name, answer[-2:]),
                sample.goal.is_met_by(answer.adversarial_prediction),
            )
            for victim, answer in answers
        ],
    }


def _embedded(picture: Image.Image) -> str:
    picture.thumbnail((_SIDE, _SIDE))
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
