"""AutoAttack's Square, as the query attack's baseline. It is slow, so its outcomes can be kept."""

import hashlib
import json
from pathlib import Path

import torch
from pyautoattack.square import SquareAttack

QUERIES = 1000


def square_fools(
    model: torch.nn.Module,
    name: str,
    images: torch.Tensor,
    labels: torch.Tensor,
    eps: float,
    keep: Path | None,
) -> torch.Tensor:
    """Whether each image is wrong afterwards, with the settings of AutoAttack's standard version."""
    key = hashlib.sha256(f"{name} {eps}".encode() + images.numpy().tobytes()).hexdigest()[:16]
    if keep and (keep / key).exists():
        return torch.tensor(json.loads((keep / key).read_text()))
    square = SquareAttack(model, eps=eps, n_queries=QUERIES, resc_schedule=False, device="cpu")
    with torch.no_grad():
        wrong = model(square.perturb(images, labels)).argmax(1) != labels
    if keep:
        keep.mkdir(exist_ok=True)
        (keep / key).write_text(json.dumps(wrong.tolist()))
    return wrong
