"""A model behind a server that speaks the Open Inference Protocol over HTTP."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spillover.core.errors import ServerError, SpilloverError, first_line, require, require_in
from spillover.models.connection import Connection, RejectedError
from spillover.models.foreign import MAX_BATCH, Foreign, Intake
from spillover.models.outputs import Output, chosen_output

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

    def __init__(
        self, connection: Connection, batch: int, layout: str | None, output: str | None = None
    ) -> None:
        url = connection.url
        require_in("A server's batch", batch, f"[1, {MAX_BATCH}]")
        require(layout in (None, "nchw", "nhwc"), f"A server's layout is nchw or nhwc; got '{layout}'.")
        inputs = connection.request()[0].get("inputs") or [
            {"name": "input-0", "datatype": "FP32", "shape": [-1] * 4}
        ]
        require(len(inputs) == 1, f"{url} must take the images alone, but has {len(inputs)} inputs.")
        self.input = {key: inputs[0][key] for key in ("name", "datatype")}
        require(self.input["datatype"] in _TYPES, f"{url} takes {self.input['datatype']}, not pixel values.")
        intake = Intake.of(url, inputs[0]["shape"], _TYPES[self.input["datatype"]])
        super().__init__(url, replace(intake, layout=layout or intake.layout), url.encode())
        self.connection, self.most = connection, intake.batch or batch
        self.wanted, self.choice, self._is_binary = output, f"output {output}" if output else "", False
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
        while new:
            rows = new[: self.most]
            try:
                answers = self._infer(images[rows])
            except RejectedError:
                # The protocol has no way to ask for the largest batch.
                if len(rows) == 1 or self.intake.batch:
                    raise
                self.most = len(rows) // 2
                continue
            self._kept.update(zip((keys[row] for row in rows), answers, strict=True))
            new = new[len(rows) :]
        return np.stack([self._kept[key] for key in keys])

    def _infer(self, images: np.ndarray) -> np.ndarray:
        sent = images if self.intake.batch_axis else images[0]
        try:
            answer, binary = self._request(sent)
        except ServerError as error:
            # KServe and Triton send and take FP16 only as raw bytes, which simpler servers cannot read.
            if self._is_binary or self._kept or "FP16" not in f"{self.input['datatype']} {error}".upper():
                raise
            self._is_binary = True
            answer, binary = self._request(sent)
        try:
            return self._rows(answer["outputs"], binary, len(images))
        except SpilloverError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ServerError(f"{self.name} gave no answer for each image ({first_line(error)}).") from None

    def _request(self, values: np.ndarray) -> tuple[Any, bytes]:
        tensor = {**self.input, "shape": values.shape}
        if not self._is_binary:
            return self.connection.request(
                "/infer", {"inputs": [{**tensor, "data": values.reshape(-1).tolist()}]}
            )
        tensor["parameters"] = {"binary_data_size": values.nbytes}
        body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
        return self.connection.request("/infer", body, values.tobytes())

    def _rows(self, outputs: list[dict[str, Any]], binary: bytes, count: int) -> np.ndarray:
        # The answer about one image may have no batch axis.
        shapes = [[1] * (count == 1 and each["shape"][:1] != [1]) + each["shape"] for each in outputs]
        described = [
            Output(each.get("name", str(index)), each["datatype"].startswith("FP"), shape)
            for index, (each, shape) in enumerate(zip(outputs, shapes, strict=True))
        ]
        chosen = chosen_output(self.name, described, self.wanted)
        output, shape = outputs[chosen], shapes[chosen]
        if shape[0] != count:
            raise ValueError(f"{shape[0]} rows for {count} images")
        sizes = [(each.get("parameters") or {}).get("binary_data_size", 0) for each in outputs]
        raw = binary[sum(sizes[:chosen]) :][: sizes[chosen]]
        values = _unpacked(raw, output["datatype"]) if raw else output["data"]
        # JSON writes 1.0 as 1, so the declared type decides between scores and class numbers.
        kind = (
            np.float32
            if described[chosen].is_floating
            else object
            if output["datatype"] == "BYTES"
            else np.int64
        )
        return np.array(values, kind).reshape(count, -1)


def _unpacked(raw: bytes, datatype: str) -> Any:
    if datatype != "BYTES":
        return np.frombuffer(raw, datatype.lower().replace("fp", "float"))
    texts = []
    while raw:
        end = 4 + int.from_bytes(raw[:4], "little")
        texts.append(raw[4:end].decode())
        raw = raw[end:]
    return texts
