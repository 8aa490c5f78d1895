"""Read weights without running anything that the file holds."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from spillover.core.errors import SpilloverError, raise_resource_error, require, some, unknown

Weights = dict[str, Tensor]
_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_TRAINING_ONLY = re.compile(
    r"loss|criterion|metric|acc|n_averaged|num_updates|initted|step|decay", re.IGNORECASE
)
# What older files hold. Their format cannot be searched for the names that it uses.
_USUAL_OBJECTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
_DEEPEST = 3
_HOW_TO_SAVE = "A pickled model is never loaded: save its weights with torch.save(model.state_dict(), FILE)."


class _Ignored:
    """Stands in for an object that a checkpoint names, so that the real one is never imported or built."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _IgnoredMapping:
    """The same for a dictionary's subclass. Torch only sets items on dictionaries that it knows."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def require_not_torchscript(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require(
                not any(name.endswith("/constants.pkl") for name in archive.namelist()),
                f"{path} is TorchScript, which torch no longer loads. Export the original model to .pt2 or "
                ".onnx. If this file is all you have, and you trust it, convert it with torch 2.14 or older: "
                f"torch.onnx.export(torch.jit.load({str(path)!r}, 'cpu'), (images,), 'model.onnx', "
                "dynamo=False).",
            )


def read_checkpoint(path: Path) -> Weights:
    """A checkpoint's main state dict, without a parallel wrapper's prefix."""
    entries = read_entries(path)
    return entries[
        min(
            entries,
            key=lambda name: (name.partition(".")[0] not in _USUAL_ENTRIES, bool(_AVERAGED.search(name))),
        )
    ]


def read_entries(path: Path) -> dict[str, Weights]:
    """Every dictionary of tensors in a checkpoint, by its place there. The outermost one's is empty."""
    require(path.is_file(), f"The checkpoint {path} does not exist.")
    require_not_torchscript(path)
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _load_tensors(path)
    except Exception as error:
        raise_resource_error(error)
        raise SpilloverError(
            f"{path} is not a safetensors file or a checkpoint of plain tensors. {_HOW_TO_SAVE}"
        ) from error
    entries = dict(_entries(content, ()))
    require(entries, f"{path} holds no state dict of plain tensors. {_HOW_TO_SAVE}")
    return entries


def _load_tensors(path: Path) -> object:
    is_searchable = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_searchable else _USUAL_OBJECTS
    stand_ins: list[Any] = [
        (_IgnoredMapping if re.search("dict|cfgnode|[bm]unch", name, re.I) else _Ignored, name)
        for name in names
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, "cpu", weights_only=True)


def _entries(content: object, place: tuple[str, ...]) -> Iterator[tuple[str, Weights]]:
    if not isinstance(content, dict) or len(place) > _DEEPEST:
        return
    named = {key: value for key, value in dict.items(content) if isinstance(key, str)}
    tensors = {
        key.removeprefix("module.").replace("_orig_mod.", ""): value
        for key, value in named.items()
        if isinstance(value, Tensor)
    }
    if tensors:
        yield ".".join(place), tensors
    for key, value in named.items():
        yield from _entries(value, (*place, key))


def weights_for(path: Path, architecture: str, keys: Collection[str], wanted: str | None) -> Weights:
    """The weights that have an architecture's `keys`, under whatever entry and prefix. Averaged ones are
    taken only if they are `wanted`, or are all there is."""
    anchor, entries, found = next(iter(keys)), read_entries(path), {}
    for entry, tensors in entries.items():
        for prefix in (key.removesuffix(anchor) for key in tensors if f".{key}".endswith(f".{anchor}")):
            if 2 * sum(prefix + key in tensors for key in keys) > len(keys):
                found[f"{entry}.{prefix}".strip(".")] = entry, prefix
    held = some(entries[max(entries, key=lambda name: len(entries[name]))], 3)
    require(
        found,
        f"{path} holds no weights of {architecture}: its keys are {held}. Name the architecture that it has.",
    )
    if wanted is not None and wanted not in found:
        raise unknown(f"entry of {path}", wanted, found)
    names = [name for name in found if not _AVERAGED.search(name)] or list(found)
    names = (
        [wanted] if wanted else [name for name in names if name.partition(".")[0] in _USUAL_ENTRIES] or names
    )
    require(
        len(names) == 1,
        f"{path} holds several networks: {some(names)}. Choose one with an option such as entry={names[-1]}.",
    )
    entry, prefix = found[names[0]]
    others = tuple(
        other for place, other in found.values() if place == entry and len(other) > 0 and other != prefix
    )
    tensors = {
        key: value
        for key, value in entries[entry].items()
        if not any(key.startswith(other) and not prefix.startswith(other) for other in others)
    }
    # Layers around the network, such as a second head, would change its answers.
    outside = [key for key in tensors if not key.startswith(prefix) and not _TRAINING_ONLY.search(key)]
    require(
        not outside or wanted or "" in (other for place, other in found.values() if place == entry),
        f"{path} holds layers outside {architecture}, such as its own head: {some(outside, 3)}. Give a "
        "factory, as file.py:function, that builds the whole model; or, to leave them out, the option "
        f"entry={names[0]}.",
    )
    return {
        key.removeprefix(prefix): value
        for key, value in tensors.items()
        if key.startswith(prefix) and key != "n_averaged"
    }
