"""Models that are not torch modules of the usual kind: each is asked in its own layout, type and batch."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, unknown
from spillover.models.preprocessing import checked_size

MAX_BATCH = 1024
_MOST_PIXELS_AT_ONCE = 2**28


@dataclass(frozen=True)
class Intake:
    """The tensor that a model takes. `batch`, `channels` and `size` are None where any will do.

    One that has no `batch_axis` takes a single image.
    """

    layout: str = "nchw"
    dtype: torch.dtype = torch.float32
    batch: int | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    batch_axis: bool = True

    @classmethod
    def of(cls, model: str, shape: Sequence[object], dtype: torch.dtype) -> Self:
        """From a declared shape, in which anything but a positive number is a free axis."""
        sizes = [size if isinstance(size, int) and size > 0 else None for size in shape]
        side = math.isqrt(sizes[1] or 0) if len(sizes) == 2 else 0
        channels: int | None
        match sizes:
            case [batch, 1 | 3 as channels, height, width]:
                layout = "nchw"
            case [batch, height, width, 1 | 3 as channels]:
                layout = "nhwc"
            case [batch, None, height, width]:
                layout, channels = "nchw", None
            case [batch, height, width] if not {height, width} & {1, 3} and batch != 3:
                layout, channels = "nhw", 1
            case [batch, length] if side**2 == length:
                layout, channels, height, width = "flat", 1, side, side
            case [3, _, _] | [_, _, 1 | 3] | [int(), int()] if 1 not in sizes[:2]:
                return replace(cls.of(model, [1, *sizes], dtype), batch_axis=False)
            case _:
                raise SpilloverError(f"{model} takes the shape {list(shape)}, which is no batch of images.")
        checked_size((height or 1, width or 1), model)
        require(
            (batch or 1) <= MAX_BATCH and (batch or 1) * (height or 1) * (width or 1) <= _MOST_PIXELS_AT_ONCE,
            f"{model} takes batches of {batch} images, which is too many. Export it with a free batch size.",
        )
        return cls(layout, dtype, batch, channels, (height, width) if height and width else None)

    def arrange(self, images: Tensor) -> Tensor:
        if self.layout == "nhwc":
            images = images.permute(0, 2, 3, 1)
        elif self.layout != "nchw":
            images = images[:, 0] if self.layout == "nhw" else images.flatten(1)
        if not self.dtype.is_floating_point:
            images = images.round().clamp(0, 255)
        return images.to("cpu", self.dtype).contiguous()

    def settings(self) -> dict[str, Any]:
        """For the Classifier around it. Whole numbers can only be 8-bit levels."""
        stated = {"states_input": False} if self.dtype.is_floating_point else {"mean": 0, "std": 1 / 255}
        return {"size": self.size, "channels": self.channels, **stated}


class Foreign(nn.Module):
    """It runs on the CPU, in the mode that it came in, and copies of a classifier share it.

    `identity` stands for its weights in hashes. Where those cannot be seen, it `is_opaque`. `choice`
    tells which of several outputs is read, and `last_operators` lead back from that one.
    """

    is_opaque = False
    gives_gradients = False
    choice = ""
    last_operators: Sequence[str] = ()

    def __init__(self, name: str, intake: Intake, identity: bytes) -> None:
        super().__init__()
        self.name, self.intake, self.identity = name, intake, identity
        # For a model that answers with the names of classes.
        self.vocabulary: Sequence[str] | None = None

    def ask(self, batch: Tensor) -> Any:
        raise NotImplementedError

    def as_sent(self, batch: Tensor) -> Tensor:
        return batch if self.intake.batch_axis else batch[0]

    def forget(self) -> None:
        """Drop any answers that were kept."""

    def forward(self, images: Tensor) -> Tensor:
        inputs, size = self.intake.arrange(images), self.intake.batch
        if size is None:
            return self._answers(inputs).to(images.device)
        filled = (part[torch.arange(size) % len(part)] for part in inputs.split(size))
        return torch.cat([self._answers(part) for part in filled])[: len(inputs)].to(images.device)

    def _answers(self, batch: Tensor) -> Tensor:
        try:
            answers = self.ask(batch)
        except SpilloverError:
            raise
        except Exception as error:
            raise_resource_error(error)
            raise SpilloverError(f"{self.name} failed ({first_line(error)}).") from error
        answers = getattr(answers, "logits", answers)
        if not isinstance(answers, Tensor):
            answers = self._as_tensor(np.asarray(answers))
        require(
            batch.shape[0] == 1 or (answers.ndim and answers.shape[0] == batch.shape[0]),
            f"{self.name} must give one answer for each image of a batch.",
        )
        return answers.reshape(batch.shape[0], -1).to(
            torch.float32 if answers.is_floating_point() else torch.long
        )

    def _as_tensor(self, answers: np.ndarray) -> Tensor:
        if answers.dtype.kind in "biuf":
            return torch.from_numpy(answers.astype(np.float32 if answers.dtype.kind == "f" else np.int64))
        return torch.tensor([self._index(answer) for answer in answers.reshape(-1).tolist()])

    def _index(self, answer: object) -> int:
        require(isinstance(answer, str), f"{self.name} answered {answer!r:.60}, which is no class.")
        assert isinstance(answer, str)
        if self.vocabulary and answer in self.vocabulary:
            return self.vocabulary.index(answer)
        spellings = [unicodedata.normalize("NFC", name) for name in (*(self.vocabulary or ()), answer)]
        if spellings[-1] in spellings[:-1]:
            return spellings.index(spellings[-1])
        if not answer.isdecimal():
            raise unknown(f"class, in the answers of {self.name}:", answer[:60], self.vocabulary or ())
        return int(answer)

    def train(self, mode: bool = True) -> Self:
        return self

    def _apply(self, fn: object, recurse: bool = True) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Function(Foreign):
    """A callable that takes a tensor of [0, 1] images, and returns scores, class numbers or class names."""

    is_opaque = True

    def __init__(self, function: Callable[[Tensor], Any], name: str) -> None:
        super().__init__(name, Intake(), name.encode())
        self.function = function
        self.class_names = getattr(function, "class_names", None)

    def ask(self, batch: Tensor) -> Any:
        return self.function(batch.detach())
