"""A transformers model, with the preprocessing that its processor is seen to do."""

import importlib.util
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from spillover.core.errors import require
from spillover.models.hubs import Loaded
from spillover.models.outputs import SINGLE_LABEL_ADVICE
from spillover.models.preprocessing import checked_size

# No model takes this size, so an output of this size has not been resized.
_PROBE_SIDE = 97
_MIXED = (200, 90, 40)


def from_hugging_face(spec: str, needs_head: bool = True, knows_scores: bool = False) -> Loaded:
    require(
        importlib.util.find_spec("transformers"),
        f"'{spec}' needs the transformers package: install it first.",
    )
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    source = spec.removeprefix("hf:")
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    size, channels = (
        checked_size(getattr(config, "image_size", None), spec),
        getattr(config, "num_channels", 3),
    )
    if needs_head and not knows_scores:
        is_multi_label = config.problem_type == "multi_label_classification" and config.num_labels > 1
        require(
            not is_multi_label and config.problem_type != "regression",
            f"'{spec}' has the problem_type {config.problem_type}: it is a multi-label or regression model, "
            f"and only models that choose one class can be scored. {SINGLE_LABEL_ADVICE}",
        )
    settings: dict[str, Any] = {"size": size, "states_input": False}
    if _has_processor(source, config):
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        settings = {"size": size} | _probed(processor, channels, spec)
    network, report = AutoModelForImageClassification.from_pretrained(
        source, trust_remote_code=False, output_loading_info=True
    )
    missing = [key for key in report["missing_keys"] if needs_head or not key.startswith("classifier")]
    require(not missing, f"'{spec}' is not a trained classifier: it lacks {min(missing, default='')}.")
    names = [name for _, name in sorted(network.config.id2label.items())]
    is_named = names and names[0] != "LABEL_0"
    return network, {
        **settings,
        "channels": channels,
        "weights": source,
        "class_names": names if is_named else None,
    }


def _has_processor(source: str, config: Any) -> bool:
    files = (Path(source, name) for name in ("preprocessor_config.json", "processor_config.json"))
    return not Path(source).is_dir() or config.model_type == "timm_wrapper" or any(map(Path.is_file, files))


def _probed(processor: Any, channels: int, model: str) -> dict[str, Any]:
    """Plain colours show each channel's source, gain and offset, whatever the processor's fields say."""
    fields = json.loads(processor.to_json_string())
    for side in _sides(fields):
        checked_size(max(round(side / (fields.get("crop_pct") or 1)), 1), f"{model}'s processor")
    colours = (
        [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), _MIXED]
        if channels != 1
        else [(0,), (255,), _MIXED[:1]]
    )
    pictures = [Image.new("L" if channels == 1 else "RGB", (_PROBE_SIDE,) * 2, colour) for colour in colours]
    outputs = processor(pictures, return_tensors="pt")["pixel_values"].float()
    height, width = outputs.shape[-2:]
    black, *primaries, mixed = outputs[..., height // 2, width // 2]
    gains = torch.stack(primaries) - black
    bgr = bool(gains[0, -1].abs() > gains[0, 0].abs())
    gain = (gains.flip(0) if bgr else gains).diagonal()
    mean, std, colour = -black / gain, 1 / gain, torch.tensor(colours[-1]) / 255
    require(
        mixed.shape == colour.shape
        and torch.allclose(mixed * std + mean, colour.flip(0) if bgr else colour, atol=1e-3),
        f"The processor of '{model}' does more than resize, reorder and scale the channels. Give a factory, "
        "as file.py:function, whose module does the same to [0, 1] images.",
    )
    # The stated numbers, where right, are free of the probe's rounding, and so hash alike everywhere.
    with suppress(KeyError, TypeError, RuntimeError):
        stated = _stated(fields)
        if all(
            torch.allclose(each, seen, rtol=1e-4, atol=1e-5)
            for each, seen in zip(stated, (mean, std), strict=True)
        ):
            return _settings(*stated, bgr, (height, width))
    return _settings(mean.round(decimals=6) + 0.0, 1 / gain.round(decimals=4), bgr, (height, width))


def _settings(mean: Tensor, std: Tensor, bgr: bool, size: tuple[int, int]) -> dict[str, Any]:
    return {"mean": mean, "std": std, "bgr": bgr} | ({} if size == (_PROBE_SIDE,) * 2 else {"size": size})


def _sides(value: object, is_size: bool = False) -> Iterator[float]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _sides(item, is_size or key.endswith("size"))
    elif isinstance(value, list):
        for item in value:
            yield from _sides(item, is_size)
    elif is_size and isinstance(value, int | float):
        yield value


def _stated(fields: dict[str, Any]) -> tuple[Tensor, Tensor]:
    normalises = fields.get("do_normalize", True)
    mean, std = (
        torch.tensor(fields[key] if normalises else plain)
        for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
    )
    if fields.get("rescale_offset"):
        mean = mean + 1
    if fields.get("include_top"):
        std = std * torch.tensor(fields["image_std"])
    gain = 255 * (fields.get("rescale_factor", 1 / 255) if fields.get("do_rescale", True) else 1)
    return mean / gain, std / gain
