"""A .pt2 file from `torch.export.save`.

Torch's loader unpickles parts of such a file and evaluates strings from it. So it is handed a rebuilt
archive, which holds only raw tensors and a graph of known operators and plain names.
"""

import hashlib
import io
import json
import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from spillover.core.errors import require
from spillover.models.foreign import Foreign, Intake
from spillover.models.outputs import Output, choice_among, chosen_output

_RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|data/(weights/weight|constants/tensor)_\d+"
)
_GRAPH = "models/model.json"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed)\.(?!from_file|save)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|torch\.sym_(int|float|max|min|not|ite|sqrt)|math\.(trunc|floor|ceil)"
    r"|_operator\.(getitem|add|sub|mul|neg|pow|mod|floordiv|truediv|eq|ne|lt|le|gt|ge|and_|or_)"
)
_SIZE = re.compile(r"(?:[A-Z][A-Za-z]*\(|'[a-z]{0,3}[\d.]+'|[a-z]+=(?:True|False)?|[su]\d+|[-\d,) ])*+")
_NAME = re.compile(r"[\w.+-]*")
_GRAMMARS = {"target": _OPERATOR, "expr_str": _SIZE, "path_name": re.compile(r"(weight|tensor)_\d+")}
_DROPPED: dict[str, Any] = {
    "metadata": {},
    "guards_code": [],
    "treespec_namedtuple_fields": {},
    "module_call_graph": [],
}


class ExportedModel(Foreign):
    gives_gradients = True

    def __init__(self, path: Path, output: str | None = None) -> None:
        archive, digest = _rebuilt(path)
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.load(archive)
            module = program.module(check_guards=False).requires_grad_(False)
        (name,) = program.graph_signature.user_inputs
        example = next(node for node in program.graph.nodes if node.name == name).meta["val"]
        super().__init__(str(path), Intake.of(str(path), example.shape, example.dtype), digest)
        values: list[Any] = [
            getattr(each, "meta", {}).get("val") for each in program.graph.output_node().args[0]
        ]
        values = values[-len(program.graph_signature.user_outputs) :]
        names = _output_names(path, len(values))
        self.module, places = (
            module,
            [index for index, value in enumerate(values) if isinstance(value, Tensor)],
        )
        described = [
            Output(
                names[index],
                values[index].is_floating_point(),
                [size if isinstance(size, int) else "N" for size in values[index].shape],
            )
            for index in places
        ]
        chosen = chosen_output(str(path), described, output)
        self.place, self.choice = places[chosen], choice_among(described, chosen)

    def ask(self, batch: Tensor) -> Tensor:
        return self.module(self.as_sent(batch))[self.place]


def _output_names(path: Path, count: int) -> list[str]:
    """The keys of the dictionary that it returns, or else numbers."""
    with zipfile.ZipFile(path) as archive, suppress(LookupError, TypeError, ValueError):
        program = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith(_GRAPH))))
        _, tree = json.loads(program["graph_module"]["module_call_graph"][0]["signature"]["out_spec"])
        if isinstance(keys := json.loads(tree["context"]), list) and len(keys) == count:
            return list(map(str, keys))
    return list(map(str, range(count)))


def _rebuilt(path: Path) -> tuple[io.BytesIO, bytes]:
    rebuilt, digest = io.BytesIO(), hashlib.sha256()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(rebuilt, "w") as archive:
        entries = {name.partition("/")[2]: name for name in source.namelist()}
        require(
            {_GRAPH, *_TABLES} <= entries.keys(),
            f"{path} holds no exported program. Write it with torch.export.save, from torch 2.9 or later.",
        )
        for name, stored in sorted(entries.items()):
            if name in (_GRAPH, *_TABLES):
                value = _vetted(json.loads(source.read(stored)), "", path)
                content = json.dumps(_called_plainly(value, path) if name == _GRAPH else value).encode()
            elif _RAW.fullmatch(name):
                content = source.read(stored)
            else:
                continue
            archive.writestr(f"model/{name}", content)
            digest.update(content)
        archive.writestr("model/data/sample_inputs/model.pt", b"")
    rebuilt.seek(0)
    return rebuilt, digest.digest()


def _vetted(value: Any, key: str, path: Path) -> Any:
    """The same JSON without what a forward pass does not need, and with every device the CPU."""
    if key in _DROPPED:
        return _DROPPED[key]
    if key in ("device", "as_device") and value:
        return {"type": "cpu", "index": None}
    if isinstance(value, dict):
        return {_vetted(name, "", path): _vetted(item, name, path) for name, item in value.items()}
    if isinstance(value, list):
        return [_vetted(item, key, path) for item in value]
    require(key != "use_pickle" or value is False, f"{path} holds pickled objects, which are never loaded.")
    if key != "as_string" and isinstance(value, str):
        grammar = _GRAMMARS.get("target" if key == "as_operator" else key, _NAME)
        require(grammar.fullmatch(value), f"{path} holds {value!r:.80}, which is not safe to load.")
    return value


def _called_plainly(program: dict[str, Any], path: Path) -> dict[str, Any]:
    """Whatever structures it was exported with, it now takes one tensor and returns a tuple."""
    signature = program["graph_module"]["signature"]
    inputs = sum("user_input" in spec or "constant_input" in spec for spec in signature["input_specs"])
    outputs = sum("user_output" in spec for spec in signature["output_specs"])
    require(inputs == 1, f"{path} must take the images alone, but has {inputs} inputs.")
    trees: list[object] = [((0,), {}), (0,) * outputs]
    in_spec, out_spec = (pytree.treespec_dumps(pytree.tree_structure(tree)) for tree in trees)
    call = {
        "inputs": [],
        "outputs": [],
        "in_spec": in_spec,
        "out_spec": out_spec,
        "forward_arg_names": ["images"],
    }
    program["graph_module"]["module_call_graph"] = [{"fqn": "", "signature": call}]
    return program
