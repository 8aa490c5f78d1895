"""A model that the user's own code builds: `package.module:factory` or `file.py:factory`."""

import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.core.errors import require, unknown
from spillover.core.user_files import run_file
from spillover.models.foreign import Function
from spillover.models.hubs import Loaded


def from_factory(spec: str) -> Loaded:
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        require(Path(source).is_file(), f"The model file {source} does not exist.")
        module = run_file(Path(source))
    else:
        module = importlib.import_module(source)
    if not hasattr(module, name):
        raise unknown(
            f"factory in {source}", name, (key for key, value in vars(module).items() if callable(value))
        )
    # A factory that leaves some weights random must still give the same model every time.
    torch.default_generator.manual_seed(0)
    found_model = getattr(module, name)
    require(callable(found_model), f"'{spec}' must be a function; got {type(found_model).__name__}.")
    is_model = isinstance(found_model, nn.Module) or (
        _takes_images(found_model) and not isinstance(found_model, type)
    )
    network = found_model if is_model else found_model()
    require(
        callable(network), f"'{spec}' must return a torch module or a function; got {type(network).__name__}."
    )
    return network if isinstance(network, nn.Module) else Function(network, spec), {}


def _takes_images(function: Callable[..., Any]) -> bool:
    """As opposed to a factory, which needs no argument."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
