"""An ONNX file, run by ONNX Runtime."""

import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.models.foreign import Foreign, Intake
from spillover.models.outputs import Output, choice_among, chosen_output

_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
    "tensor(int32)": torch.int32,
    "tensor(int64)": torch.int64,
}


class OnnxModel(Foreign):
    def __init__(self, path: Path, output: str | None = None) -> None:
        require(
            importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnx"),
            f"{path} needs the onnx and onnxruntime packages: install spillover's onnx extra.",
        )
        import onnx
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # Idle threads that spin would take the cores from the surrogate.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        inputs, outputs = session.get_inputs(), session.get_outputs()
        require(len(inputs) == 1, f"{path} must take the images alone, but has {len(inputs)} inputs.")
        require(inputs[0].type in _TYPES, f"{path} takes {inputs[0].type}, which cannot hold images.")
        intake = Intake.of(str(path), inputs[0].shape, _TYPES[inputs[0].type])
        described = [
            Output(each.name, _TYPES.get(each.type, torch.long).is_floating_point, each.shape)
            for each in outputs
        ]
        chosen, graph = chosen_output(str(path), described, output), onnx.load(path).graph
        super().__init__(str(path), intake, _digest(graph))
        self.session, self.input, self.output = session, inputs[0].name, outputs[chosen].name
        self.choice, self.last_operators = choice_among(described, chosen), _leading_to(self.output, graph)
        self.path = path
        self.class_names = json.loads(session.get_modelmeta().custom_metadata_map.get("class_names", "null"))

    def ask(self, batch: Tensor) -> Any:
        return self.session.run([self.output], {self.input: self.as_sent(batch).detach().numpy()})[0]


def _digest(graph: Any) -> bytes:
    """It covers weights that are stored in files beside the model."""
    digest = hashlib.sha256()
    for part in (*graph.initializer, *graph.node):
        digest.update(part.SerializeToString())
    return digest.digest()


def _leading_to(value: str, graph: Any) -> list[str]:
    operators = []
    for node in reversed(graph.node):
        if value in node.output and node.input:
            operators.append(node.op_type)
            value = node.input[0]
    return operators
