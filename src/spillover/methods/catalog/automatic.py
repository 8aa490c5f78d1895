"""The default attack."""

from spillover import parts
from spillover.core.errors import require_in
from spillover.methods.recipe import Recipe, method

_ALREADY_HELD = dict.fromkeys(("pas", "fpr", "amd", "mte"), "auto's recipe already sets those edits")


@method(paper="FPR and PAS, searched as one")
def auto(*, budget: int = 10, recipe: str | None = None, rereads: bool = True) -> Recipe:
    """The strongest attack known for the surrogate and the setting, within a budget of gradients."""
    require_in("auto's budget", budget, "[1, 10000]")
    return Recipe(
        transforms=(parts.Reframe(),),
        refinements=(parts.Auto(budget, None if recipe is None else parts.Tuning.load(recipe), rereads),),
        before_momentum=(parts.FavourBrightness(),),
        suggests={"steps": budget, "loss": parts.AutoLoss()},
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
