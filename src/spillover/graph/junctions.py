"""What runs at a site once a rule has been put there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spillover.core.rules import BackwardRule, Flow, ForwardRule, State, TwinRule


@dataclass(frozen=True)
class Layout:
    """Shows rules the batch as the first axis, wherever the model keeps it."""

    axis: int
    several_rows: bool
    shape: tuple[int, ...]

    def by_image(self, values: Tensor) -> Tensor:
        values = values.movedim(self.axis, 0) if self.axis else values
        return values.unflatten(0, (-1, self.shape[0])) if self.several_rows else values

    def restore(self, values: Tensor) -> Tensor:
        values = values.flatten(0, 1) if self.several_rows else values
        return values.movedim(0, self.axis) if self.axis else values


def apply_rule(
    rule: ForwardRule, layout: Layout, value: Tensor, state: State
) -> tuple[Tensor, Tensor | None]:
    edited, carried = rule.forward(layout.by_image(value), state)
    return layout.restore(edited), carried


def same(value: Tensor) -> Tensor:
    return value


def fork(value: Tensor, rule: TwinRule, layout: Layout) -> tuple[Tensor, Tensor]:
    def merge(edited: Tensor, true: Tensor) -> Tensor:
        return layout.restore(rule.merge(layout.by_image(edited), layout.by_image(true)))

    return _Fork.apply(value, merge)


def _chain(
    value: Tensor, rules: Sequence[BackwardRule], layout: Layout, states: Sequence[State]
) -> Callable[[Tensor, Tensor], Tensor]:
    # The states reach the backward pass by closure, unseen by autograd. So the forward pass stays free of
    # them: a search can differentiate the backward pass alone, or replay it with other weights.
    seen = layout.by_image(value.detach())

    def backward(input_gradient: Tensor, output_gradient: Tensor) -> Tensor:
        gradient = layout.by_image(input_gradient)
        for rule, state in zip(rules, states, strict=True):
            gradient = rule.backward(Flow(seen, layout.by_image(output_gradient), gradient), state).to(
                seen.dtype
            )
        return layout.restore(gradient)

    return backward


def reroute_value(
    value: Tensor, rules: Sequence[BackwardRule], layout: Layout, states: Sequence[State]
) -> Tensor:
    return _Reroute.apply(value, _chain(value, rules, layout, states))


def enter_operator(
    value: Tensor, rules: Sequence[BackwardRule], layout: Layout, states: Sequence[State]
) -> tuple[Tensor, Tensor]:
    images = layout.by_image(value).shape[0]
    return _Enter.apply(value, _chain(value, rules, layout, states), images, layout)


def leave_operator(value: Tensor, tap: Tensor) -> Tensor:
    return _Leave.apply(value, tap)


class _Reroute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, backward: Any) -> Tensor:
        context.edit = backward
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.edit(gradient, gradient), None


class _Enter(torch.autograd.Function):
    """Stands before an operator. Its second output, the tap, is a placeholder shaped like the operator's
    output. `_Leave` sends the output gradient down it, so the gradients of both ends meet here."""

    @staticmethod
    def forward(
        context: Any, value: Tensor, backward: Any, images: int, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        context.edit, context.shape = backward, value.shape
        if not torch.compiler.is_compiling():
            context.set_materialize_grads(False)
        return value.view_as(value), layout.restore(value.new_zeros(()).expand(images, *layout.shape))

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, tapped: Tensor) -> tuple[Tensor | None, ...]:
        if gradient is None:  # The operator's own backward pass was left out.
            gradient = tapped.new_zeros(()).expand(context.shape)
        return context.edit(gradient, tapped), None, None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, tap: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, merge: Any) -> tuple[Tensor, Tensor]:
        context.merge = merge
        return value.view_as(value), value.clone()

    @staticmethod
    def backward(context: Any, edited: Tensor, true: Tensor) -> tuple[Tensor, None]:
        return context.merge(edited, true), None
