"""One small member of each family of classifiers, with its initial weights. Nothing is downloaded."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

CLASSES, SIDE, LARGEST_SIDE = 10, 224, 256
# Designs that share a timm module with a smaller model of another design.
VARIANTS = ("convnextv2_atto", "eva02_tiny_patch14_224", "poolformer_s12", "efficientvit_l1")
# These take no batch of pixels (token ids, patches, a prompt), wrap timm, or need the NATTEN kernels.
UNUSUAL = ("imagegpt", "siglip2", "shieldgemma2", "timm_wrapper", "dinat")

# A model's name, the model, and the side of its images.
Member = tuple[str, nn.Module, int]


def families() -> Iterator[tuple[str, Callable[[], Member]]]:
    for module in timm.list_modules():
        yield f"timm:{module}", partial(_smallest_of_timm, module)
    for name in VARIANTS:
        yield f"timm:{name}", partial(timm_member, name)
    by_module: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(torchvision.models):
        module = torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]
        by_module.setdefault(module, []).append(name)
    for module, names in by_module.items():
        yield f"torchvision:{module}", partial(_smallest_of_torchvision, names)
    for kind in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        if kind not in UNUSUAL:
            yield f"hf:{kind}", partial(hugging_face_member, kind)


def timm_member(name: str, **options: object) -> Member:
    side = timm.get_pretrained_cfg(name).input_size[1]
    if side > LARGEST_SIDE:
        # Some models need a multiple of 48, which their own size then is.
        side = SIDE if side % 192 else 192
    overlay = {"input_size": (3, side, side)}
    return name, timm.create_model(name, num_classes=CLASSES, pretrained_cfg_overlay=overlay, **options), side


def hugging_face_member(kind: str) -> Member:
    """The default configuration, cut to two blocks a stage."""
    config = transformers.AutoConfig.for_model(kind, num_labels=CLASSES)
    vision = getattr(config, "vision_config", config)
    for key, value in vision.to_dict().items():
        if re.fullmatch("num_hidden_layers|num_self_attends_per_block", key):
            setattr(vision, key, min(value, 2))
        elif re.fullmatch("depths|num_block_repeats", key):
            setattr(vision, key, [min(blocks, 2) for blocks in value])
    if kind == "efficientnet":
        # The default is B7's size, with a head that only fits that.
        config.update({"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280})
    heads = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES[kind]
    model = getattr(transformers, heads if isinstance(heads, str) else heads[0])(config)
    side = getattr(vision, "image_size", SIDE)
    return type(model).__name__, model, side if isinstance(side, int) and side <= 384 else SIDE


def _smallest_of_timm(module: str) -> Member:
    # Models named test_* are toys that leave out parts of their family's design.
    names = timm.list_models(module=module, exclude_filters="test_*")
    return timm_member(_smallest(names, partial(timm.create_model, num_classes=CLASSES)))


def _smallest_of_torchvision(names: list[str]) -> Member:
    name = min(names, key=lambda name: torchvision.models.get_model_weights(name).DEFAULT.meta["num_params"])
    return name, torchvision.models.get_model(name, num_classes=CLASSES), SIDE


class _LargerError(Exception):
    """Ends the building of a model once it has more parameters than the smallest so far."""


def _smallest(names: list[str], build: Callable[[str], nn.Module]) -> str:
    best, fewest, count = names[0], math.inf, 0

    def tally(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal count
        count += parameter.numel()
        if count >= fewest:
            raise _LargerError

    with register_module_parameter_registration_hook(tally), torch.device("meta"):
        for name in names:
            count = 0
            with suppress(_LargerError):
                build(name)
                best, fewest = name, count
    return best
