"""From a model's name, file or address to a Classifier."""

import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, unknown
from spillover.core.files import require_exists
from spillover.core.keywords import spelled
from spillover.core.options import ModelLike, Models
from spillover.core.spec import MAX_LENGTH, Value, parse_options
from spillover.core.spec_options import call_with_options
from spillover.models.addresses import is_address, without_secrets
from spillover.models.checkpoints import require_not_torchscript
from spillover.models.class_order import in_order_of
from spillover.models.classifier import Classifier
from spillover.models.connection import Connection
from spillover.models.exported import ExportedModel
from spillover.models.factories import from_factory
from spillover.models.foreign import Function
from spillover.models.hubs import TIMM_SOURCES, Loaded, bound_hub_timeout, from_timm, from_torchvision
from spillover.models.hugging_face import from_hugging_face
from spillover.models.onnx_file import OnnxModel
from spillover.models.preprocessing import PRESETS, checked_size
from spillover.models.server import ServedModel

_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
_ARCHIVES = (".zip", ".gz", ".tgz", ".7z", ".mar")
_OTHER_FRAMEWORKS = (".h5", ".hdf5", ".keras", ".pb", ".tflite", ".mlmodel", ".engine", ".pkl", ".joblib")


def load_model(
    model: ModelLike,
    *,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    size: Sequence[int] | int | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    scores: str | None = None,
) -> Classifier:
    """Load a classifier, or wrap a module or a function.

    Named models bring their own normalisation and size. Others take [0, 1] images as they are.

    Args:
        model: A timm name, `TIMM_NAME@CHECKPOINT`, `torchvision:NAME`, `hf:REPO_OR_FOLDER`, `hf-hub:REPO`,
            `package.module:factory`, `file.py:factory`, a `.pt2` or `.onnx` file, a server's URL, a module
            or a function. Options may follow a name, as in `model.onnx(input=0-255)`.
        mean: Subtracted from [0, 1] pixels.
        std: What they are then divided by.
        size: The side, or the height and width, that images are resized to.
        name: What results call it.
        class_names: Its classes in order.
        scores: What it returns, where that cannot be told: `logits`, `probabilities` or `labels`.

    Example:
        >>> spillover.load_model("model.py:build", name="mine")(images).shape
        torch.Size([4, 10])
    """
    options = {
        "mean": mean,
        "std": std,
        "size": size,
        "name": name,
        "class_names": class_names,
        "scores": scores,
    }
    return _classifier(model, {key: value for key, value in options.items() if value is not None})


def _classifier(model: ModelLike, given: dict[str, Any], needs_head: bool = True) -> Classifier:
    if isinstance(model, Classifier):
        require(
            not given, f"{model.name} is already loaded; give {' and '.join(given)} when first loading it."
        )
        return model
    if callable(model):
        own_name = getattr(model, "__name__", type(model).__name__)
        network = model if isinstance(model, nn.Module) else Function(model, given.get("name") or own_name)
        require(
            not needs_head or "scores" in given or _has_head(network), _headless(given.get("name", own_name))
        )
        return Classifier(network, **{"name": own_name, **given})
    require(
        isinstance(model, str | Path),
        f"A model is a name, a torch module or a function; got {type(model).__name__}.",
    )
    return _load(str(model), given, needs_head)


def load_backbone(model: ModelLike) -> Classifier:
    """A model whose features alone are wanted, so it may lack a trained head."""
    return _classifier(model, {}, needs_head=False)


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
    first, *others = map(load_model, as_list(models))
    return [first, *(in_order_of(first.class_names, each) for each in others)]


def _load(spec: str, given: dict[str, Any], needs_head: bool) -> Classifier:
    require(len(spec) <= MAX_LENGTH, f"A model's name may have at most {MAX_LENGTH} characters.")
    parts = re.fullmatch(r"(.*?)(?:\(([^()]*=[^()]*)\))?", spec.strip(), re.DOTALL)
    assert parts
    source, is_served = parts[1], is_address(parts[1])
    # Messages leave the options out, since a token may have been put among them.
    shown = without_secrets(source) if is_served else source
    try:
        options = parse_options(parts[2] or "", shown)
    except SpilloverError:
        if not is_served:
            raise
        raise SpilloverError(f"Write the options of {shown} as (option=value, option=value).") from None
    own = {key: options.pop(key) for key in inspect.signature(_stated).parameters if key in options}
    given = (
        {"name": shown + (f"({parts[2]})" if parts[2] else "")}
        | call_with_options(shown, _stated, own)
        | given
    )
    given |= {"states_input": True} if {"mean", "std"} & given.keys() else {}
    checked_size(given.get("size"), shown)
    try:
        # Building a network draws its initial weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            network, settings = (
                _served(source, shown, options) if is_served else _open(source, options, given, needs_head)
            )
    except SpilloverError:
        raise
    except Exception as error:
        raise_resource_error(error)
        reason = type(error).__name__ if is_served else first_line(error)
        raise SpilloverError(f"Could not load the model '{shown}' ({reason}).") from (
            None if is_served else error
        )
    if isinstance(network, Classifier):
        return network.variant(**given).eval()
    require(not needs_head or "scores" in given or _has_head(network), _headless(shown))
    return Classifier(network, **settings | given).eval()


def _has_head(network: nn.Module) -> bool:
    """timm counts no classes without one, and elsewhere the custom is to put an identity in its place."""
    heads = [getattr(network, name, None) for name in ("fc", "classifier", "head", "heads")]
    heads = [head for head in heads if isinstance(head, nn.Module)]
    is_emptied = (
        heads and all(isinstance(head, nn.Identity) for head in heads) and [*network.children()][-1] in heads
    )
    return getattr(network, "num_classes", None) != 0 and not is_emptied


def _headless(name: str) -> str:
    return (
        f"{name} has no classifier head, so it gives features, not classes. Give weights that were trained "
        f"with a head. An audit can fit one to it as a surrogate, with {spelled('backbone')}."
    )


def _stated(
    *,
    input: str | None = None,
    mean: float | tuple[float, ...] | None = None,
    std: float | tuple[float, ...] | None = None,
    size: int | tuple[int, int] | None = None,
    scores: str | None = None,
) -> dict[str, Any]:
    """The options that any model takes."""
    if input is not None and input not in PRESETS:
        raise unknown("input", input, PRESETS)
    options = {"mean": mean, "std": std, "size": size, "scores": scores}
    return (PRESETS[input]._asdict() if input else {}) | {
        key: value for key, value in options.items() if value is not None
    }


def _open(source: str, options: dict[str, Value], given: dict[str, Any], needs_head: bool) -> Loaded:
    path, (prefix, colon, _) = Path(source), source.partition("@")[0].partition(":")
    if reader := {".onnx": OnnxModel, ".pt2": ExportedModel}.get(path.suffix.lower()):
        output = _only_option("output", options, source)
        require_exists(path)
        require_not_torchscript(path)
        network = reader(path, output)
        return network, {**network.intake.settings(), "weights": path.name}
    if "@" in source and not colon and not path.exists():
        size = checked_size(given.get("size"), source)
        return from_timm(source, entry=_only_option("entry", options, source), size=size)
    call_with_options(source, _stated, options)
    bound_hub_timeout()
    if (config := path / "config.json").is_file():
        is_timms = (
            "architecture" in json.loads(config.read_bytes())
            and not (path / "preprocessor_config.json").exists()
        )
        return (
            from_timm(f"local-dir:{source}")
            if is_timms
            else from_hugging_face(source, needs_head, "scores" in given)
        )
    if colon and prefix == "hf":
        return from_hugging_face(source, needs_head, "scores" in given)
    if colon and prefix not in TIMM_SOURCES:
        return from_torchvision(source) if prefix == "torchvision" else from_factory(source)
    if path.is_file() or path.suffix.lower() in (*_WEIGHTS, *_ARCHIVES, *_OTHER_FRAMEWORKS):
        _refuse_file(path)
    return from_timm(source)


def _only_option(key: str, options: dict[str, Value], source: str) -> str | None:
    for other in options.keys() - {key}:
        raise unknown(f"option of {source}", other, [key, *inspect.signature(_stated).parameters])
    return str(options[key]) if options else None


def _refuse_file(path: Path) -> NoReturn:
    require_exists(path)
    require_not_torchscript(path)
    require(
        path.suffix.lower() not in _ARCHIVES, f"{path} is an archive. Unpack it, and give the model inside."
    )
    require(
        path.suffix.lower() not in _OTHER_FRAMEWORKS,
        f"{path} is in a format that is not loaded. Export it to ONNX, or give a function that runs it, "
        "as file.py:function.",
    )
    raise SpilloverError(
        f"{path} does not say what network it is. Write ARCHITECTURE@{path} for a timm checkpoint, "
        "or give a factory as file.py:function."
    )


def _served(url: str, shown: str, options: dict[str, Value]) -> Loaded:
    def connect(
        *,
        timeout: float = 30,
        retries: int = 4,
        rate: float = 10,
        token_env: str | None = None,
        batch: int = 8,
        layout: str | None = None,
        output: str | None = None,
    ) -> ServedModel:
        return ServedModel(Connection(url, timeout, retries, rate, token_env), batch, layout, output)

    served = call_with_options(shown, connect, options)
    return served, served.intake.settings()
