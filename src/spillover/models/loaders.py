"""From a model's name to a Classifier. Each library is imported when it is first needed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.core.errors import SpilloverError, first_line, require, unknown
from spillover.models.checkpoints import read_checkpoint
from spillover.models.classifier import Classifier

ModelLike = str | nn.Module
Models = ModelLike | Sequence[ModelLike]
_Loaded = tuple[nn.Module, dict[str, Any]]


def load_model(
    model: ModelLike,
    *,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    size: Sequence[int] | int | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
) -> Classifier:
    """Load a classifier, or wrap a module.

    `model` is a timm name, `TIMM_NAME@CHECKPOINT`, `torchvision:NAME`, `hf:REPO_OR_FOLDER`,
    `package.module:factory`, `file.py:factory` or a module. Named models bring their own normalisation
    and input size. A module or factory takes [0, 1] images as they are, unless `mean` and `std` are given.
    """
    options = {"mean": mean, "std": std, "size": size, "name": name, "class_names": class_names}
    given = {key: value for key, value in options.items() if value is not None}
    if isinstance(model, Classifier):
        require(
            not given, f"{model.name} is already loaded; give {' and '.join(given)} when first loading it."
        )
        return model
    if isinstance(model, nn.Module):
        return Classifier(model, **{"name": type(model).__name__, **given})  # type: ignore[arg-type]
    require(isinstance(model, str), f"A model is a name or a torch module; got {type(model).__name__}.")
    try:
        # Building a network draws its initial weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            network, settings = _loader(model)(model)
    except SpilloverError:
        raise
    except Exception as error:
        raise SpilloverError(f"Could not load the model '{model}' ({first_line(error)}).") from error
    if isinstance(network, Classifier):
        network.name = name or model
        return network.eval()
    return Classifier(network, **{"name": model, **settings, **given}).eval()


def as_list(models: Models) -> list[ModelLike]:
    return list(models) if isinstance(models, list | tuple) else [models]  # type: ignore[list-item]


def load_models(models: Models) -> list[Classifier]:
    require(as_list(models), "Give at least one model.")
    return [load_model(model) for model in as_list(models)]


def _loader(spec: str) -> Callable[[str], _Loaded]:
    prefix, colon, _ = spec.partition("@")[0].partition(":")
    return {"torchvision": _torchvision, "hf": _hugging_face}.get(prefix, _factory) if colon else _timm


def _timm(spec: str) -> _Loaded:
    import timm

    name, _, checkpoint = spec.partition("@")
    tagged = timm.list_models(pretrained=True)
    if not timm.is_model(name) or ("." in name and name not in tagged):
        raise unknown("model", name, tagged if "." in name else timm.list_models())
    network: Any
    if checkpoint:
        network, weights = _from_checkpoint(name, Path(checkpoint)), Path(checkpoint).name
    else:
        # Drawing initial weights that are about to be replaced takes longer than loading them.
        with _NoInitialisation():
            network = timm.create_model(name, pretrained=True)
        weights = f"{network.pretrained_cfg['architecture']}.{network.pretrained_cfg['tag']}"
    config = network.pretrained_cfg
    channels, *size = config["input_size"]
    return network, {
        "mean": config["mean"],
        "std": config["std"],
        "size": size,
        "channels": channels,
        "weights": weights,
        "class_names": None if checkpoint else config.get("label_names"),
    }


class _NoInitialisation(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = ("uniform_", "normal_", "erfinv_", "kaiming_uniform_")
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", "") in fills:
            return target.detach().zero_()
        return func(*args, **(kwargs or {}))


def _from_checkpoint(name: str, path: Path) -> nn.Module:
    import timm

    state = read_checkpoint(path)
    heads = timm.models.get_pretrained_cfg(name).classifier
    head = state.get(f"{heads if isinstance(heads, str) else heads[0]}.weight")
    network = timm.create_model(name, num_classes=None if head is None else len(head))
    network.load_state_dict(state)
    return network


def _torchvision(spec: str) -> _Loaded:
    from torchvision import models

    name, _, tag = spec.removeprefix("torchvision:").partition(".")
    if name not in (known := models.list_models(models)):
        raise unknown("torchvision model", name, known)
    choices = models.get_model_weights(name).__members__
    if tag and tag not in choices:
        raise unknown(f"weights for {name}", tag, choices)
    weights = choices[tag or "DEFAULT"]
    preset = weights.transforms()
    settings = {
        "mean": preset.mean,
        "std": preset.std,
        "size": preset.crop_size,
        "channels": 3,
        "weights": str(weights),
        "class_names": weights.meta["categories"],
    }
    return models.get_model(name, weights=weights, progress=False), settings


def _hugging_face(spec: str) -> _Loaded:
    require(
        importlib.util.find_spec("transformers"),
        f"'{spec}' needs the transformers package: install it first.",
    )
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    source = spec.removeprefix("hf:")
    network, report = AutoModelForImageClassification.from_pretrained(
        source, trust_remote_code=False, output_loading_info=True
    )
    require(
        not report["missing_keys"],
        f"'{spec}' is not a trained classifier: it lacks {min(report['missing_keys'], default='')}.",
    )
    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
    box = (processor.get("do_center_crop") and processor.get("crop_size")) or processor["size"]
    size = (box["height"], box["width"]) if box.get("height") else box["shortest_edge"]
    normalises = processor.get("do_normalize", True)
    mean, std = (
        torch.tensor(processor[key] if normalises else plain)
        for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
    )
    if processor.get("rescale_offset"):
        mean = mean + 1
    if processor.get("include_top"):
        std = std * torch.tensor(processor["image_std"])
    gain = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    channels = getattr(network.config, "num_channels", 3)
    names = [name for _, name in sorted(network.config.id2label.items())]
    return network, {
        "mean": mean / gain,
        "std": std / gain,
        "size": size,
        "channels": channels,
        "weights": source,
        "class_names": None if names[0] == "LABEL_0" else names,
    }


def _factory(spec: str) -> _Loaded:
    source, _, name = spec.rpartition(":")
    if source.endswith(".py"):
        require(Path(source).is_file(), f"The model file {source} does not exist.")
        found = importlib.util.spec_from_file_location(f"_spillover_factory_{Path(source).stem}", source)
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        # As when it is run as a script, the file can import its neighbours.
        if (folder := str(Path(source).resolve().parent)) not in sys.path:
            sys.path.append(folder)
        found.loader.exec_module(module)
    else:
        module = importlib.import_module(source)
    if not hasattr(module, name):
        raise unknown(
            f"factory in {source}", name, (key for key, value in vars(module).items() if callable(value))
        )
    # A factory that leaves some weights random must still give the same model every time.
    torch.default_generator.manual_seed(0)
    network = getattr(module, name)()
    require(
        isinstance(network, nn.Module), f"'{spec}' must return a torch module; got {type(network).__name__}."
    )
    return network, {}
