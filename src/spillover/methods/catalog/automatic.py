"""The default attack."""

import math

from spillover import parts
from spillover.core.errors import require_in
from spillover.methods.recipe import Recipe, method

_MOST_STEPS = 25
_ALREADY_HELD = dict.fromkeys(("pas", "fpr", "amd", "mte"), "auto's recipe already sets those edits")


@method(paper="FPR and PAS, searched as one")
def auto(*, budget: int = 10, recipe: str | None = None) -> Recipe:
    """The strongest attack known for the surrogate, within a budget of gradients."""
    require_in("auto's budget", budget, "[1, 10000]")
    copies = math.ceil(budget / _MOST_STEPS)
    return Recipe(
        transforms=(parts.Reframe(copies=copies),),
        refinements=(parts.Auto(budget // copies, None if recipe is None else parts.Tuning.load(recipe)),),
        before_momentum=(parts.FavourBrightness(),),
        suggests={"steps": budget // copies, "loss": parts.TemperedCrossEntropy()},
        refuses=_ALREADY_HELD,
    )


@method(paper="auto's own")
def reframe(*, shrink: float = 0.15, zoom: float = 0.35, angle: float = 0.0, copies: int = 1) -> Recipe:
    """Take each gradient through a random stretch, shift and turn."""
    return Recipe(transforms=(parts.Reframe(shrink=shrink, zoom=zoom, angle=angle, copies=copies),))


@method(paper="auto's own")
def temper(*, temperature: float = 3.0) -> Recipe:
    """Soften the logits, so that the loss pulls towards many classes."""
    return Recipe(fixes={"loss": parts.TemperedCrossEntropy(temperature)})


@method(paper="auto's own")
def brightness(*, weight: float = 2.0) -> Recipe:
    """Spend more of the budget on brightness, and less on colour."""
    return Recipe(before_momentum=(parts.FavourBrightness(weight),))
