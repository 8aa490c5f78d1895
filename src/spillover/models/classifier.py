"""A network with its preprocessing: [0, 1] images of any size in, one logit per class out."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from spillover.core.code_digest import code_digest
from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require, unknown
from spillover.core.files import short_hash
from spillover.core.numerics import true_fp32, where_supported
from spillover.models.foreign import Foreign
from spillover.models.outputs import (
    SCORES,
    Output,
    Profile,
    chosen_output,
    ending_of,
    has_background,
    kind_of_scores,
    probe_images,
    to_scores,
)
from spillover.models.preprocessing import Preprocessing, checked_size
from spillover.models.tracing import operations_hash, tensor_bytes
from spillover.store.records import ModelEntry

_LUMA = (0.299, 0.587, 0.114)
_LAST_OPERATORS = 20


class CannotRunError(SpilloverError):
    """A model failed on images of some shape, and might take another."""


class Body(nn.Module):
    """The part of a classifier that is captured and made fast: normalised images to one row of outputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.network(images)
        if isinstance(outputs, Mapping):
            outputs = outputs["logits"] if "logits" in outputs else _scores_in(outputs)
        outputs = getattr(outputs, "logits", outputs)
        outputs = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return outputs.reshape(images.shape[0], -1)


def _scores_in(outputs: Mapping[Any, Any]) -> Tensor:
    tensors = {str(name): value for name, value in outputs.items() if isinstance(value, Tensor)}
    described = [Output(name, value.is_floating_point(), value.shape) for name, value in tensors.items()]
    return [*tensors.values()][chosen_output("it", described, None, "return them under the key 'logits'")]


class Classifier(nn.Module):
    """Made by `spillover.load_model`. `size` is None where the network takes images as they come.

    `states_input` is false where nothing says how the network wants its pixels, so that [0, 1] is a guess.
    `scores` is what the user says that its outputs are. `order` holds its number for each of a job's classes.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        name: str,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        size: Sequence[int] | int | None = None,
        channels: int | None = None,
        weights: str | None = None,
        class_names: Sequence[str] | None = None,
        bgr: bool = False,
        states_input: bool = True,
        scores: str | None = None,
        order: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        require((mean is None) == (std is None), "Give both mean and std, or neither.")
        if scores is not None and scores not in SCORES:
            raise unknown("kind of scores", scores, SCORES)
        self.body = Body(network)
        self.name, self.weights, self.channels = name, weights, channels
        names = getattr(network, "class_names", None) if class_names is None else class_names
        self.class_names = None if names is None else [str(name) for name in names]
        self.bgr, self.states_input, self.scores, self.order = bgr, states_input, scores, order
        self.offer_names(self.class_names)
        self.size = checked_size(size, name)
        for key, values, default in (("mean", mean, 0), ("std", std, 1)):
            tensor = torch.as_tensor(default if values is None else values, dtype=torch.float32)
            self.register_buffer(key, tensor.reshape(-1, 1, 1), persistent=False)
        require((self.std > 0).all(), f"std must be above zero; got {std}.")
        self._profiles: dict[torch.Size, Profile] = {}

    @property
    def foreign(self) -> Foreign | None:
        return self.body.network if isinstance(self.body.network, Foreign) else None

    @property
    def is_opaque(self) -> bool:
        """Its weights cannot be seen, so only its answers tell whether it is still the same model."""
        return bool(self.foreign and self.foreign.is_opaque)

    def offer_names(self, names: Sequence[str] | None) -> None:
        """The classes in order, in case that it answers with their names and knows no order of its own."""
        if self.foreign and names:
            self.foreign.vocabulary = self.class_names or list(names)

    def forget(self) -> None:
        """Drop a server's kept answers, so that it is really asked again."""
        if self.foreign:
            self.foreign.forget()

    def variant(self, preprocessing: Preprocessing | None = None, **changes: Any) -> "Classifier":
        """The same network with other settings."""
        keys = (
            "name",
            "mean",
            "std",
            "size",
            "channels",
            "weights",
            "class_names",
            "bgr",
            "states_input",
            "scores",
            "order",
        )
        settings = {key: getattr(self, key) for key in keys} | (
            preprocessing._asdict() if preprocessing else {}
        )
        settings |= changes
        return Classifier(settings.pop("network", self.body.network), **settings)

    def forward(self, images: Tensor) -> Tensor:
        profile = self.profile(images)
        return self.to_logits(self.body(self.preprocess(images)), profile)

    def preprocess(self, images: Tensor) -> Tensor:
        if self.channels == 1 and images.shape[1] == 3:
            images = sum(weight * images[:, [index]] for index, weight in enumerate(_LUMA))  # type: ignore[assignment]
        elif self.channels == 3 and images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        if self.size and images.shape[2:] != self.size:
            resize = partial(F.interpolate, size=self.size, mode="bilinear", antialias=True)
            images = where_supported("_upsample_bilinear2d_aa_backward", resize, images)
        # Spread over a row, since broadcasting along three channels that lie last is four times slower.
        mean, std = (torch.empty_like(images[:1, :, :1]).copy_(each) for each in (self.mean, self.std))
        return ((images.flip(1) if self.bgr else images) - mean) / std

    @staticmethod
    def to_logits(outputs: Tensor, profile: Profile) -> Tensor:
        """One logit for each class. A background class is left out: to judge answers, use `to_scores`."""
        scores = to_scores(outputs, profile)
        return scores[:, :-1] if profile.has_background else scores

    def profile(self, like: Tensor) -> Profile:
        """Try the network on images shaped like these, and learn its channels if it cannot take theirs."""
        shape = like.shape[1:]
        if shape not in self._profiles:
            copied = self.frozen(like.device)
            try:
                self._profiles[shape] = copied._measure(shape)
            except CannotRunError as error:
                copied.channels = self.channels or (1 if shape[0] == 3 else 3)
                try:
                    self._profiles[shape] = copied._measure(shape)
                except CannotRunError:
                    raise error from error.__cause__
                self.channels = copied.channels
        return self._profiles[shape]

    @true_fp32()
    def _measure(self, shape: torch.Size) -> Profile:
        images = _ramp(shape).to(self.mean)
        with self._naming_faults(shape), FlopCounterMode(display=False) as counter:
            outputs = self.body(self.preprocess(images))

        def more() -> Tensor:
            with self._naming_faults(shape):
                probes = probe_images(shape).to(self.mean).split(len(images) if self.gives_gradients else 12)
                return torch.cat([self.body(self.preprocess(each)) for each in probes])

        scores, is_guess = self.scores, self.scores == "labels" and outputs.is_floating_point()
        if scores is None:
            scores, is_guess = kind_of_scores(self.name, outputs, partial(self._ending, images), more)
        width, flops = outputs.shape[1], counter.get_total_flops() if self.gives_gradients else 0
        require(
            scores != "labels" or width == 1,
            f"{self.name} gives {width} numbers for an image, not one label.",
        )
        background = has_background(width, self.class_names)
        classes = 0 if scores == "labels" else max(width - background, 2)
        return Profile(
            classes, scores == "probabilities", flops, background, self.name if is_guess else None, self.order
        )

    @contextmanager
    def _naming_faults(self, shape: torch.Size) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except Exception as error:
            raise_resource_error(error)
            size = "x".join(map(str, shape))
            reason = error if isinstance(error, SpilloverError) else first_line(error)
            raise CannotRunError(f"{self.name} cannot run on {size} images ({reason}).") from error

    def _ending(self, images: Tensor) -> str | None:
        """The kind of its last operator, where that can be seen."""
        if self.foreign and not self.gives_gradients:
            return ending_of(self.foreign.last_operators)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                node = self.body(self.preprocess(images.clone().requires_grad_())).grad_fn
        except Exception as error:
            raise_resource_error(error)
            return None
        operators: list[str] = []
        while node and len(operators) < _LAST_OPERATORS:
            operators.append(type(node).__name__)
            node = node.next_functions[0][0] if node.next_functions else None
        return ending_of(operators)

    @property
    def gives_gradients(self) -> bool:
        return self.foreign is None or self.foreign.gives_gradients

    def require_surrogate(self, like: Tensor) -> Profile:
        require(self.gives_gradients, f"{self.name} gives no gradient, so it can only be a victim.")
        profile = self.profile(like)
        require(
            profile.classes, f"As a surrogate, {self.name} must return logits or probabilities, not labels."
        )
        return profile

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the reference computation: fp32, unless the model is in float64."""
        wide = any(tensor.dtype == torch.float64 for tensor in self.body.parameters())
        return torch.float64 if wide else torch.float32

    def frozen(self, device: torch.device) -> "Classifier":
        """A copy in evaluation mode that shares the weights where it can. The caller's model is untouched."""
        require(
            device.type != "mps" or self.dtype != torch.float64,
            f"{self.name} is in float64, which MPS lacks. Use the CPU, or convert the model with float().",
        )
        shared: dict[int, Any] = {id(self._profiles): self._profiles}
        for tensor in chain(self.parameters(), self.buffers()):
            is_weight = isinstance(tensor, nn.Parameter)
            shared[id(tensor)] = (
                nn.Parameter(tensor.detach(), requires_grad=False) if is_weight else tensor.clone()
            )
        for module in self.modules():
            # Results that a forward pass left on a module, as weight norm does, refuse to be copied.
            leftovers = (
                value for value in vars(module).values() if isinstance(value, Tensor) and value.grad_fn
            )
            shared.update({id(value): value.detach() for value in leftovers})
        return copy.deepcopy(self, shared).eval().to(device, self.dtype)

    def weights_hash(self) -> str:
        digest = hashlib.sha256((self.foreign.identity if self.foreign else b"") + b"bgr" * self.bgr)
        for tensor in (*self.body.state_dict().values(), self.mean, self.std):
            if isinstance(tensor, Tensor):
                digest.update(tensor_bytes(tensor))
        return digest.hexdigest()

    def checksum(self) -> object:
        """Cheap, and different once the model has been trained or edited."""
        tensors = [*self.parameters(), *self.buffers()]
        return repr(self.body), [(each.data_ptr(), each._version, each.sum().item()) for each in tensors]

    @true_fp32()
    def describe(self, shape: Sequence[int], device: torch.device) -> ModelEntry:
        """Its `identity` covers what it computes on images of this shape: weights, code and preprocessing."""
        like, weights, operations = torch.empty(0, *shape, device=device), self.weights_hash(), ""
        if not self.foreign:
            self.profile(like)
            frozen = self.frozen(device)
            operations = operations_hash(
                frozen.body, frozen.preprocess(_ramp(like.shape[1:]).to(frozen.mean))
            )
        else:
            operations = self.foreign.choice
        operations += self.scores or ""
        code = code_digest([getattr(each, "function", each) for each in self.modules()], with_values=False)
        identity = short_hash((weights, self.size, self.class_names, operations, code))
        return {"name": self.name, "weights": self.weights, "weights_hash": weights, "identity": identity}


def _ramp(shape: torch.Size) -> Tensor:
    return torch.linspace(0, 1, shape.numel()).view(1, *shape)


def require_same_classes(name: str, classes: int, expected: int) -> None:
    require(classes in (0, expected), f"{name} has {classes} classes, but the surrogate has {expected}.")
