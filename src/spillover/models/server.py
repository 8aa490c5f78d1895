"""A model behind a server that speaks the Open Inference Protocol over HTTP."""

import hashlib
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import ServerError, first_line, require, require_in
from spillover.models.connection import Connection
from spillover.models.foreign import Foreign, Intake, scores_among

_TYPES = {
    "FP32": torch.float32,
    "FP16": torch.float16,
    "FP64": torch.float64,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
}
_MOST_KEPT = 20_000


class ServedModel(Foreign):
    """Each image is asked about once. `batch` is the most images in a request. `layout` is for a server
    whose metadata lists no input."""

    is_opaque = True

    def __init__(self, connection: Connection, batch: int, layout: str | None) -> None:
        url = connection.url
        require_in("A server's batch", batch, "[1, 1024]")
        require(layout in (None, "nchw", "nhwc"), f"A server's layout is nchw or nhwc; got '{layout}'.")
        require(
            re.search(r"/v2/(.+/)?models/[^/]+", url),
            f"Write a server's model as http://HOST:PORT/v2/models/NAME; got {url}.",
        )
        inputs = connection.request().get("inputs") or [
            {"name": "input-0", "datatype": "FP32", "shape": [-1] * 4}
        ]
        require(len(inputs) == 1, f"{url} must take the images alone, but has {len(inputs)} inputs.")
        self.input = {key: inputs[0][key] for key in ("name", "datatype")}
        require(self.input["datatype"] in _TYPES, f"{url} takes {self.input['datatype']}, not pixel values.")
        intake = Intake.of(url, inputs[0]["shape"], _TYPES[self.input["datatype"]])
        super().__init__(url, replace(intake, layout=layout or intake.layout), url.encode())
        self.connection, self.most = connection, intake.batch or batch
        self._kept: dict[bytes, np.ndarray] = {}

    def forget(self) -> None:
        self._kept.clear()

    def ask(self, batch: Tensor) -> np.ndarray:
        if len(self._kept) > _MOST_KEPT:
            self.forget()
        images = batch.detach().numpy()
        keys = [hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest() for image in images]
        new = [row for row, key in enumerate(keys) if key not in self._kept]
        new = list(range(len(keys))) if new and self.intake.batch else new
        for start in range(0, len(new), self.most):
            rows = new[start : start + self.most]
            self._kept.update(zip((keys[row] for row in rows), self._infer(images[rows]), strict=True))
        return np.stack([self._kept[key] for key in keys])

    def _infer(self, images: np.ndarray) -> np.ndarray:
        tensor = {**self.input, "shape": images.shape, "data": images.reshape(-1).tolist()}
        answer = self.connection.request("/infer", {"inputs": [tensor]})
        try:
            return _rows(answer["outputs"], len(images))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ServerError(f"{self.name} gave no answer for each image ({first_line(error)}).") from None


def _rows(outputs: list[dict[str, Any]], count: int) -> np.ndarray:
    output = outputs[
        scores_among([(each["datatype"].startswith("FP"), len(each["shape"])) for each in outputs])
    ]
    if output["shape"][0] != count:
        raise ValueError(f"{output['shape'][0]} rows for {count} images")
    # JSON writes 1.0 as 1, so the declared type decides between scores and class numbers.
    kind = (
        np.float32
        if output["datatype"].startswith("FP")
        else object
        if output["datatype"] == "BYTES"
        else np.int64
    )
    return np.array(output["data"], kind).reshape(output["shape"])
