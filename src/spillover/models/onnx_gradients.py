"""Gradients for an ONNX file, from a torch copy that is checked against ONNX Runtime."""

import importlib.util
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any

import torch
from torch import Tensor

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require
from spillover.models.classifier import Classifier
from spillover.models.foreign import Foreign
from spillover.models.onnx_file import OnnxModel

# As a share of the outputs' spread.
_TOLERANCE = 0.01


class _Converted(Foreign):
    gives_gradients = True

    def __init__(self, original: OnnxModel) -> None:
        import onnx
        import onnx2pytorch

        super().__init__(original.name, replace(original.intake, dtype=torch.float32), original.identity)
        graph = onnx.load(original.path)
        self.place = [output.name for output in graph.graph.output].index(original.output)
        self.module = onnx2pytorch.ConvertModel(graph, experimental=True).float().eval().requires_grad_(False)

    def ask(self, batch: Tensor) -> Any:
        outputs = self.module(batch)
        return outputs if isinstance(outputs, Tensor) else outputs[self.place]


def with_gradients(model: Classifier, images: Tensor) -> Classifier:
    """Any other kind of model is returned as it is."""
    if not isinstance(model.foreign, OnnxModel):
        return model
    require(
        importlib.util.find_spec("onnx2pytorch"),
        f"The weights of {model.name} need the onnx2pytorch package: install spillover's onnx extra.",
    )
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), torch.no_grad():
            converted = model.variant(network=_Converted(model.foreign)).to(images.device)
            own, copied = (each.body(each.preprocess(images)) for each in (model, converted))
    except Exception as error:
        raise_resource_error(error)
        raise SpilloverError(
            f"{model.name} could not be converted to torch ({first_line(error)})."
        ) from error
    require(
        own.shape == copied.shape and (own - copied).abs().max() <= _TOLERANCE * own.float().std() + 1e-5,
        f"{model.name} gives other outputs in torch than in ONNX Runtime.",
    )
    return converted
