"""An ONNX file, run by ONNX Runtime."""

import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.models.foreign import Foreign, Intake, scores_among

_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
    "tensor(int32)": torch.int32,
    "tensor(int64)": torch.int64,
}


class OnnxModel(Foreign):
    def __init__(self, path: Path) -> None:
        require(
            importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"),
            f"{path} needs the onnx and onnxruntime packages: install spillover's onnx extra.",
        )
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # Idle threads that spin would take the cores from the surrogate.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs, outputs = session.get_inputs(), session.get_outputs()
        require(len(inputs) == 1, f"{path} must take the images alone, but has {len(inputs)} inputs.")
        require(inputs[0].type in _TYPES, f"{path} takes {inputs[0].type}, which cannot hold images.")
        super().__init__(
            str(path), Intake.of(str(path), inputs[0].shape, _TYPES[inputs[0].type]), _digest(path)
        )
        kinds = [(_TYPES.get(each.type, torch.long).is_floating_point, len(each.shape)) for each in outputs]
        self.session, self.input, self.output = session, inputs[0].name, outputs[scores_among(kinds)].name
        self.path = path
        self.class_names = json.loads(session.get_modelmeta().custom_metadata_map.get("class_names", "null"))

    def ask(self, batch: Tensor) -> Any:
        return self.session.run([self.output], {self.input: batch.detach().numpy()})[0]


def _digest(path: Path) -> bytes:
    """It covers weights that are stored in files beside the model."""
    import onnx

    model = onnx.load(path)
    digest = hashlib.sha256()
    for part in (*model.graph.initializer, *model.graph.node):
        digest.update(part.SerializeToString())
    return digest.digest()
