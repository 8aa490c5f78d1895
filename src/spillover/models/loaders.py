"""From a model's name, file or address to a Classifier."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, unknown
from spillover.core.files import require_exists
from spillover.core.options import ModelLike, Models
from spillover.core.spec import Value, parse_options
from spillover.core.spec_options import call_with_options
from spillover.models.classifier import Classifier
from spillover.models.connection import Connection, without_secrets
from spillover.models.exported import ExportedModel
from spillover.models.factories import from_factory
from spillover.models.foreign import Function
from spillover.models.hubs import Loaded, from_hugging_face, from_timm, from_torchvision
from spillover.models.onnx_file import OnnxModel
from spillover.models.preprocessing import PRESETS
from spillover.models.server import ServedModel


def load_model(
    model: ModelLike,
    *,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    size: Sequence[int] | int | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
) -> Classifier:
    """Load a classifier, or wrap a module or a function.

    Named models bring their own normalisation and size. Others take [0, 1] images as they are.

    Args:
        model: A timm name, `TIMM_NAME@CHECKPOINT`, `torchvision:NAME`, `hf:REPO_OR_FOLDER`,
            `package.module:factory`, `file.py:factory`, a `.pt2` or `.onnx` file, a server's URL, a module
            or a function. Options may follow a name, as in `model.onnx(input=0-255)`.
        mean: Subtracted from [0, 1] pixels.
        std: What they are then divided by.
        size: The side, or the height and width, that images are resized to.
        name: What results call it.
        class_names: Its classes in order.

    Example:
        >>> spillover.load_model("model.py:build", name="mine")(images).shape
        torch.Size([4, 10])
    """
    options = {"mean": mean, "std": std, "size": size, "name": name, "class_names": class_names}
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if isinstance(model, Classifier):
        require(
            not given, f"{model.name} is already loaded; give {' and '.join(given)} when first loading it."
        )
        return model
    if callable(model):
        own_name = getattr(model, "__name__", type(model).__name__)
        network = model if isinstance(model, nn.Module) else Function(model, name or own_name)
        return Classifier(network, **{"name": own_name, **given})
    require(
        isinstance(model, str | Path),
        f"A model is a name, a torch module or a function; got {type(model).__name__}.",
    )
    return _load(str(model), given)


def load_backbone(model: ModelLike) -> Classifier:
    """A model whose features alone are wanted, so it may lack a trained head."""
    return _load(model, {}, needs_head=False) if isinstance(model, str) else load_model(model)


def load_unweighted(model: ModelLike) -> Classifier:
    """Enough to count operations with: a timm or torchvision name downloads nothing."""
    if not (isinstance(model, str) and re.fullmatch(r"(torchvision:)?\w+(\.(?!onnx|pt2)\w+)?", model)):
        return load_model(model)
    with torch.random.fork_rng(devices=[]):
        network, settings = (from_torchvision if ":" in model else from_timm)(model, pretrained=False)
    return Classifier(network, name=model, **settings)


def as_list(one_or_more: object) -> list[Any]:
    return list(one_or_more) if isinstance(one_or_more, list | tuple) else [one_or_more]


def load_models(models: Models) -> list[Classifier]:
    require(as_list(models), "Give at least one model.")
    return [load_model(model) for model in as_list(models)]


def _load(spec: str, given: dict[str, Any], needs_head: bool = True) -> Classifier:
    parts = re.fullmatch(r"(.*?)(?:\(([^()]*=[^()]*)\))?", spec.strip(), re.DOTALL)
    assert parts
    source = parts[1]
    name = (without_secrets(source) if "://" in source else source) + (f"({parts[2]})" if parts[2] else "")
    options = parse_options(parts[2] or "", name)
    own = {key: options.pop(key) for key in inspect.signature(_stated).parameters if key in options}
    given = call_with_options(name, _stated, own) | given
    if {"mean", "std"} & given.keys():
        given["states_input"] = True
    try:
        # Building a network draws its initial weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            network, settings = _open(source, name, options, needs_head)
    except SpilloverError:
        raise
    except Exception as error:
        raise_resource_error(error)
        reason = type(error).__name__ if "://" in source else first_line(error)
        raise SpilloverError(f"Could not load the model '{name}' ({reason}).") from error
    if isinstance(network, Classifier):
        return network.variant(**{"name": name, **given}).eval()
    return Classifier(network, **{"name": name, **settings, **given}).eval()


def _stated(
    *,
    input: str | None = None,
    mean: float | tuple[float, ...] | None = None,
    std: float | tuple[float, ...] | None = None,
    size: int | tuple[int, int] | None = None,
) -> dict[str, Any]:
    """The options that any model takes."""
    if input is not None and input not in PRESETS:
        raise unknown("input", input, PRESETS)
    options = {"mean": mean, "std": std, "size": size}
    return (PRESETS[input]._asdict() if input else {}) | {
        key: value for key, value in options.items() if value is not None
    }


def _open(source: str, name: str, options: dict[str, Value], needs_head: bool) -> Loaded:
    if source.lower().startswith(("http://", "https://")):
        served = _served(source, name, options)
        return served, served.intake.settings()
    call_with_options(name, _stated, options)
    prefix, colon, _ = source.partition("@")[0].partition(":")
    if reader := {".onnx": OnnxModel, ".pt2": ExportedModel}.get(Path(source).suffix.lower()):
        require_exists(Path(source))
        network = reader(Path(source))
        return network, {**network.intake.settings(), "weights": Path(source).name}
    if Path(source, "config.json").is_file() and Path(source, "preprocessor_config.json").is_file():
        return from_hugging_face(source, needs_head)
    if colon and prefix == "hf":
        return from_hugging_face(source, needs_head)
    if colon:
        return from_torchvision(source) if prefix == "torchvision" else from_factory(source)
    require(
        "@" in source or not Path(source).is_file(),
        f"{source} does not say what network it is. Write ARCHITECTURE@{source} for a timm checkpoint, "
        "or give a factory as file.py:function.",
    )
    return from_timm(source)


def _served(url: str, name: str, options: dict[str, Value]) -> ServedModel:
    def connect(
        *,
        timeout: float = 30,
        retries: int = 4,
        rate: float = 10,
        token_env: str | None = None,
        batch: int = 8,
        layout: str | None = None,
    ) -> ServedModel:
        return ServedModel(Connection(url, timeout, retries, rate, token_env), batch, layout)

    return call_with_options(name, connect, options)
