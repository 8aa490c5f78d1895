"""Named models, with the preprocessing that their library states. Each library is imported on first need."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.core.errors import require, unknown
from spillover.models.checkpoints import read_checkpoint

# A network, and the settings of the Classifier around it.
Loaded = tuple[nn.Module, dict[str, Any]]


def from_timm(spec: str, pretrained: bool = True) -> Loaded:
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
            network = timm.create_model(name, pretrained=pretrained)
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


def from_torchvision(spec: str, pretrained: bool = True) -> Loaded:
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
    return models.get_model(name, weights=weights if pretrained else None, progress=False), settings


def from_hugging_face(spec: str, needs_head: bool = True) -> Loaded:
    require(
        importlib.util.find_spec("transformers"),
        f"'{spec}' needs the transformers package: install it first.",
    )
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    source = spec.removeprefix("hf:")
    network, report = AutoModelForImageClassification.from_pretrained(
        source, trust_remote_code=False, output_loading_info=True
    )
    missing = [key for key in report["missing_keys"] if needs_head or not key.startswith("classifier")]
    require(not missing, f"'{spec}' is not a trained classifier: it lacks {min(missing, default='')}.")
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
