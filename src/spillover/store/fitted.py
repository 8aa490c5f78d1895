"""The weights of the surrogates that an audit has fitted, so that it need not fit them again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from spillover.core.files import replacing

_VERSION = {"format_version": "1"}


def read_fitted(path: Path) -> dict[str, np.ndarray]:
    """Empty if the file is missing or damaged."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as stored:
        if stored.metadata() == _VERSION:
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    return {}


def write_fitted(path: Path, weights: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(save(dict(weights), _VERSION))
