"""A run as one self-contained page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from spillover.core.files import write_text
from spillover.data.images import open_picture
from spillover.data.run_folder import Prediction, RunFolder, Sample
from spillover.workflows import findings

_GALLERY_IMAGES, _GALLERY_SIDE = 6, 224


def write_report(
    folder: RunFolder,
    record: dict[str, Any],
    samples: Sequence[Sample],
    summary: dict[str, Any],
    predictions: Sequence[Prediction],
) -> None:
    pages = Environment(
        loader=PackageLoader("spillover.workflows", "."), autoescape=True, undefined=StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        record=record,
        headline=findings.headline(record),
        cost=findings.cost(record, summary),
        notes=findings.notes(record, summary),
        columns=findings.COLUMNS,
        victims=[(victim, findings.victim_row(victim)) for victim in summary["victims"]],
        gallery=[_example(folder, sample, predictions) for sample in samples[:_GALLERY_IMAGES]],
    )
    write_text(folder.report, page)


def _example(folder: RunFolder, sample: Sample, predictions: Sequence[Prediction]) -> dict[str, Any]:
    clean, adversarial = (open_picture(folder.path / name) for name in (sample.clean, sample.adversarial))
    change = np.asarray(adversarial, dtype=float) - np.asarray(clean)
    stretched = Image.fromarray((127.5 + 127.5 * change / max(np.abs(change).max(), 1)).astype(np.uint8))
    pictures = {"Clean": clean, "Change, stretched": stretched, "Adversarial": adversarial}
    return {
        "sample": sample,
        "pictures": {caption: _embedded(picture) for caption, picture in pictures.items()},
        "predictions": [row for row in predictions if row.source == sample.source],
    }


def _embedded(picture: Image.Image) -> str:
    picture.thumbnail((_GALLERY_SIDE, _GALLERY_SIDE))
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
