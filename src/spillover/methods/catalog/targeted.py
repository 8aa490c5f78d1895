"""Long attacks that were made to reach a target class. Each also runs without one."""

from collections.abc import Callable
from dataclasses import replace

from spillover import parts
from spillover.core.errors import unknown
from spillover.methods.aliases import bare
from spillover.methods.catalog import losses
from spillover.methods.catalog.steps import LONG_STEP
from spillover.methods.recipe import Recipe, method

_BLUR = 5
_LONG_RUN = {"steps": 300, "least_step": LONG_STEP}
_LOSSES: dict[str, Callable[[], Recipe]] = {
    "ce": lambda: Recipe(fixes={"loss": parts.CrossEntropy()}),
    "logit": losses.logit,
    "temperature": lambda: Recipe(fixes={"loss": parts.TemperedCrossEntropy(5.0)}),
    "margin-calibrated": losses.margin_calibrated,
    "angle": losses.angle,
    "po-trip": losses.po_trip,
}
_WITH_RAW_GRADIENTS = ("logit", "po-trip")


@method(paper="Zhao et al., NeurIPS 2021", gradients=300)
def tmdi(*, loss: str = "logit") -> Recipe:
    """The targeted protocol: TI, MI and DI over 300 steps of an eighth of the budget, for one loss."""
    name = next((name for name in _LOSSES if bare(name) == bare(loss)), None)
    if name is None:
        raise unknown("loss of tmdi", loss, _LOSSES)
    chosen = _LOSSES[name]()
    return replace(
        chosen,
        transforms=(parts.DiverseInput(probability=0.7, ratio=330 / 299, interpolation="nearest"),),
        before_momentum=(parts.SmoothGradient(_BLUR),),
        fixes={**chosen.fixes, "normalize": name not in _WITH_RAW_GRADIENTS},
        suggests=_LONG_RUN,
    )


@method(paper="Liang et al., CVPR 2025", gradients=300, needs="a graph")
def ftm(*, strength: float = 0.01, probability: float = 0.1, weight: float = 0.75) -> Recipe:
    """CFM with learned changes that resist the attack, and with DI, TI and the logit loss over 300 steps."""
    mixing = parts.MixCleanFeatures(probability=probability, weight=weight)
    return Recipe(
        transforms=(parts.DiverseInput(probability=1, ratio=340 / 299, interpolation="nearest"),),
        refinements=(parts.TuneFeatures(mixing=mixing, strength=strength),),
        before_momentum=(parts.SmoothGradient(_BLUR),),
        suggests={**_LONG_RUN, "loss": parts.Logit()},
        refuses=dict.fromkeys(("cfm", "dhf"), "FTM already mixes in clean features"),
    )


@method(paper="Liu et al., 2024", gradients=900)
def s4st(*, ratio: float = 1.9, probability: float = 0.9) -> Recipe:
    """Scale each block of the image at random, with TI and the margin-calibrated loss over 900 steps."""
    return Recipe(
        transforms=(parts.ScaleBlocks(ratio=ratio, probability=probability),),
        before_momentum=(parts.SmoothGradient(_BLUR),),
        suggests={**_LONG_RUN, "steps": 900, "loss": parts.CalibratedCrossEntropy()},
    )
