"""Named models, with the preprocessing that their library states. Each library is imported on first need."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from spillover.core.errors import SpilloverError, some, unknown
from spillover.models.checkpoints import weights_for

# A network, and the settings of the Classifier around it.
Loaded = tuple[nn.Module, dict[str, Any]]
TIMM_SOURCES = ("hf-hub", "hf_hub", "local-dir")


def bound_hub_timeout() -> None:
    """Mirrors advise a timeout of decades, which overflows when the hub's client opens a connection."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


def from_timm(
    spec: str, pretrained: bool = True, entry: str | None = None, size: tuple[int, int] | None = None
) -> Loaded:
    """`entry` and `size` are for a checkpoint: where in it the weights are, and what they were trained at."""
    import timm

    is_listed = spec.partition(":")[0] not in TIMM_SOURCES
    name, _, checkpoint = spec.partition("@") if is_listed else (spec, "", "")
    tagged = timm.list_models(pretrained=True)
    if is_listed and (not timm.is_model(name) or ("." in name and name not in tagged)):
        raise unknown("model", name, tagged if "." in name else timm.list_models())
    network: Any
    # Drawing initial weights that are about to be replaced takes longer than loading them.
    with _NoInitialisation():
        if checkpoint:
            network = _from_checkpoint(name, Path(checkpoint), entry, size)
        else:
            network = timm.create_model(name, pretrained=pretrained)
    config = network.pretrained_cfg
    weights = f"{config['architecture']}.{config['tag']}" if is_listed and not checkpoint else name
    channels, *sides = config["input_size"]
    names = None if checkpoint else config.get("label_names")
    return network, {
        "mean": config["mean"],
        "std": config["std"],
        "size": sides,
        "channels": channels,
        "weights": Path(checkpoint).name or weights,
        "class_names": [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names,
    }


class _NoInitialisation(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fills = ("uniform_", "normal_", "erfinv_", "kaiming_uniform_")
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and getattr(func, "__name__", "") in fills:
            return target.detach().zero_()
        return func(*args, **(kwargs or {}))


def _from_checkpoint(name: str, path: Path, entry: str | None, size: tuple[int, int] | None) -> nn.Module:
    import timm

    config = timm.models.get_pretrained_cfg(name)
    sized = {"img_size": size} if size and config.fixed_input_size else {}
    network = timm.create_model(name, **sized)
    state = weights_for(path, name, network.state_dict().keys(), entry)
    head = config.classifier if isinstance(config.classifier, str) else config.classifier[0]
    if f"{head}.weight" in state or not any(key.startswith(f"{head}.") for key in state):
        classes = len(state.get(f"{head}.weight", ()))
        if classes != network.num_classes:
            network = timm.create_model(name, num_classes=classes, **sized)
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        own = network.state_dict()
        odd = sorted(
            key
            for key in {*own, *state}
            if key not in own or key not in state or own[key].shape != state[key].shape
        )
        raise SpilloverError(
            f"{path} does not fit {name}: they differ in {some(odd, 3)}. Name the architecture that it has, "
            "with its size= if that is not the default, or give a factory as file.py:function."
        ) from error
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
