"""A form of the victim whose gradient is of use, even where its own is masked."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spillover.core.errors import NoGradientError, first_line, raise_resource_error
from spillover.core.tensors import straight_through
from spillover.engine.victim import Victim
from spillover.models.classifier import Body, Classifier
from spillover.models.onnx_gradients import with_gradients

_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix", "sign", "fake_quantize_per_tensor_affine"}
_FLOOR_DIVISIONS = {"floor_divide", "__floordiv__"}
_SQUASHES = {"softmax", "sigmoid"}
_SOFTMAX = "a final softmax"
_LAYERS = {"conv2d", "linear", "matmul", "mean", "adaptive_avg_pool2d"}


class _Bridges(torch.overrides.TorchFunctionMode):
    """BPDA (Athalye et al., ICML 2018): on the way back, a step without a gradient counts as the identity."""

    def __init__(self, images: Tensor) -> None:
        self.found: dict[str, None] = {}
        # The latest values that still had a gradient, by their shape.
        self.live: dict[tuple[int, ...], Tensor] = {tuple(images.shape): images}
        self.squashed: tuple[Tensor, Tensor] | None = None
        self.has_reached_a_layer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if not isinstance(first, Tensor) or not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        if name in _LAYERS and not first.requires_grad and (source := self._source_of(first)) is not None:
            self.found["a step outside torch's gradients"] = None
            args = (first := straight_through(first, source), *args[1:])
        if name in ("numpy", "__array__"):
            return func(first.detach(), *args[1:], **(kwargs or {}))
        is_rounding = name.removesuffix("_") in _ROUNDINGS
        if first.requires_grad and (is_rounding or name in _FLOOR_DIVISIONS):
            self.found["rounding"] = None
            stepped = func(first.detach().clone(), *args[1:], **(kwargs or {}))
            result = straight_through(stepped, first if is_rounding else first / args[1])
            result = first.copy_(result) if is_rounding and name.endswith("_") else result
        else:
            result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad:
            self.has_reached_a_layer |= name in ("conv2d", "linear")
            self.live[tuple(result.shape)] = result
            self.squashed = (first, result) if name in _SQUASHES else self.squashed
        return result

    def _source_of(self, values: Tensor) -> Tensor | None:
        """What these values were computed from, as far as their shape can tell."""
        images = next(iter(self.live.values()))
        if isinstance(values, nn.Parameter) or not values.is_floating_point() or values.ndim < 2:
            return None
        if self.has_reached_a_layer or tuple(values.shape) in self.live:
            return self.live.get(tuple(values.shape))
        if values.shape[:2] == images.shape[:2] and values.ndim == 4:
            return F.interpolate(images, values.shape[2:], mode="bilinear")
        return images.flatten(1) if values.shape == images.flatten(1).shape else None


class Unmasked(nn.Module):
    """It computes what `body` does, but stops before a final softmax, which can saturate."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body = body

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.bridged(images)[0]
        return outputs if images.requires_grad else outputs.detach()

    @torch.enable_grad()
    def bridged(self, images: Tensor) -> tuple[Tensor, list[str]]:
        images = images if images.requires_grad else images.detach().requires_grad_().clone()
        with _Bridges(images) as bridges:
            outputs = self.body(images)
        before, after = bridges.squashed or (None, None)
        if (
            before is not None
            and after is not None
            and after.data_ptr() == outputs.data_ptr()
            and before.numel() == outputs.numel()
        ):
            return before.reshape(outputs.shape), [*bridges.found, _SOFTMAX]
        return outputs, list(bridges.found)


def differentiable(victim: Victim) -> tuple[Classifier, list[str]]:
    """The model to take gradients of, and what had to be bridged."""
    model, photos = with_gradients(victim.model, victim.predict.network.photos), victim.predict.network.photos
    if not (model.gives_gradients and victim.predict.classes):
        raise NoGradientError(f"{model.name} gives answers alone, so its weights cannot be attacked.")
    unmasked = Unmasked(model.body)
    try:
        bridged = unmasked.bridged(model.preprocess(photos))[1]
    except Exception as error:
        raise_resource_error(error)
        raise NoGradientError(
            f"{model.name} fails when its gradient is asked for ({first_line(error)})."
        ) from error
    is_squashed = victim.predict.network.profile.gives_probabilities and _SOFTMAX not in bridged
    scores = "probabilities" if is_squashed else "logits"
    return (model.variant(network=unmasked, scores=scores).to(photos.device) if bridged else model), bridged
