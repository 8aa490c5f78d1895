"""Read weights without running anything that the file holds."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from spillover.core.errors import SpilloverError, require


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """A state dict, taken out of a training checkpoint and stripped of a parallel wrapper's prefix."""
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    try:
        state = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except Exception as error:
        raise SpilloverError(f"{path} is not a safetensors file or a checkpoint of plain tensors.") from error
    for key in ("state_dict", "model_state_dict", "model"):
        state = state[key] if isinstance(state, Mapping) and isinstance(state.get(key), Mapping) else state
    tensors = {
        str(name).removeprefix("module.").removeprefix("_orig_mod."): value
        for name, value in (state.items() if isinstance(state, Mapping) else ())
        if isinstance(value, Tensor)
    }
    require(tensors, f"{path} holds no state dict.")
    return tensors
