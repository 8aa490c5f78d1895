"""Gradients for an ONNX file, from a torch copy that is checked against ONNX Runtime."""

import importlib.util
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from typing import Any

import torch
from torch import Tensor

from spillover.core.errors import NoGradientError, SpilloverError, first_line, raise_resource_error
from spillover.core.keywords import spelled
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
    if not importlib.util.find_spec("onnx2pytorch"):
        raise SpilloverError(
            f"Attacking the weights of {model.name} needs the onnx2pytorch package. Install spillover's onnx "
            f"extra, or pass {spelled('access', 'queries')}."
        )
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()), torch.no_grad():
            converted = model.variant(network=_Converted(model.foreign)).to(images.device)
            own, copied = (each.body(each.preprocess(images)) for each in (model, converted))
    except Exception as error:
        raise_resource_error(error)
        raise NoGradientError(
            f"{model.name} could not be converted to torch ({first_line(error)})."
        ) from error
    if own.shape != copied.shape or not (own - copied).abs().max() <= _TOLERANCE * own.float().std() + 1e-5:
        raise NoGradientError(f"{model.name} gives other outputs in torch than in ONNX Runtime.")
    return converted
