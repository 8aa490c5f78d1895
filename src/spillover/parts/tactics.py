"""What `auto` does beside a surrogate's recipe, by the goal, the budget and the number of steps."""

from typing import NamedTuple

# Per pixel. Below it the surrogate is nearly linear over the budget.
_LARGE_BUDGET = 6 / 255
_FEW_STEPS, _MANY_STEPS = 5, 20


class Setting(NamedTuple):
    """`family` is a key of the general recipes, and `per_pixel` the budget when it is spread evenly."""

    family: str
    targeted: bool
    per_pixel: float
    steps: int


class Tactics(NamedTuple):
    """`stride` and `view` scale the recipe's step and view. A sharp view copies the nearest pixels.

    The surrogate sees the share `seen` of the perturbation, and keeps the share `kept` of what that does
    to its features. An attack that has fooled it then still finds the gradient of the true class.
    """

    temperature: float = 3.0
    brightness: float = 2.0
    momentum: float = 1.0
    stride: float = 1.0
    view: float = 1.0
    seen: float = 1.0
    kept: float = 1.0
    is_sharp: bool = False


def tactics_for(setting: Setting) -> Tactics:
    if setting.family not in ("CNNs", "transformers"):
        return Tactics()
    is_short, is_long = setting.steps <= _FEW_STEPS, setting.steps >= _MANY_STEPS
    is_cnn = setting.family == "CNNs"
    if setting.targeted:
        aimed = Tactics(temperature=1.2, brightness=0.5, momentum=0.8 if is_long else 1.0, stride=1.4)
        return aimed._replace(brightness=1.0, momentum=0.8, view=1.0 if is_long else 0.5) if is_cnn else aimed
    is_small, momentum = setting.per_pixel < _LARGE_BUDGET, 0.9 if is_long else 1.0
    if is_cnn and is_small:
        # The last step should remember about a third of the others.
        momentum = max(0.9, 1 - 3 / setting.steps)
        near = Tactics(temperature=1.3, brightness=1.0, momentum=momentum, stride=2.5, is_sharp=True)
        return near._replace(kept=0.5) if is_long else near._replace(view=0.45, seen=0.6)
    if is_short and not (is_cnn or is_small):
        return Tactics(temperature=1.5, stride=2.5, view=0.015 * setting.steps**2, seen=0.8)
    if is_short:
        return Tactics(stride=2.5, view=0.35, seen=1.0 if is_small else 0.4)
    if is_cnn:
        far = Tactics(brightness=1.0, momentum=momentum, stride=2.5)
        return far._replace(kept=0.5) if is_long else far._replace(seen=0.45)
    if is_small:
        return Tactics(momentum=momentum, stride=2.0, view=1.0 if is_long else 0.35)
    return Tactics(momentum=momentum)
