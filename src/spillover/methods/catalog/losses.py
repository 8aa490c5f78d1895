"""Methods that replace the cross-entropy."""

from spillover import parts
from spillover.methods.recipe import Recipe, method

_NEEDS_POSITIONS = dict.fromkeys(
    ("sia", "bsr", "ops", "s4st", "decowa", "l2t"), "a feature loss needs every pixel to stay in its place"
)


@method(paper="Zhao et al., NeurIPS 2021")
def logit() -> Recipe:
    """Move the label's logit alone."""
    return Recipe(fixes={"loss": parts.Logit()})


@method(paper="Carlini and Wagner, 2017")
def margin() -> Recipe:
    """Widen the best other class's lead over the label."""
    return Recipe(fixes={"loss": parts.Margin()})


@method(paper="Weng et al., IEEE TIFS 2023")
def margin_calibrated() -> Recipe:
    """Divide the logits by the top one's lead, so that the cross-entropy never saturates."""
    return Recipe(fixes={"loss": parts.CalibratedCrossEntropy()})


@method(paper="Weng et al., IEEE TIFS 2023", needs="a linear classifier")
def angle() -> Recipe:
    """Change the angle between the last features and the label's weights."""
    return Recipe(refinements=(parts.FollowAngle(),), fixes={"loss": parts.Logit()})


@method(paper="Li et al., CVPR 2020")
def po_trip(*, weight: float = 0.01, margin: float = 0.007) -> Recipe:
    """Change the Poincaré distance to the label, and leave the clean image's class."""
    return Recipe(fixes={"loss": parts.PoincareTriplet(weight, margin)})


@method(paper="Ganeshan et al., ICCV 2019", needs="a graph")
def fda(*, layer: str | None = None) -> Recipe:
    """Swap one layer's strong and weak features, without a label."""
    return Recipe(fixes={"loss": parts.DisruptFeatures(layer)}, refuses=_NEEDS_POSITIONS)


@method(paper="Wang et al., ICCV 2021", gradients=40, needs="a graph")
def fia(*, layer: str | None = None, samples: int = 30, drop: float = 0.3) -> Recipe:
    """Lower the features that matter to the label under random masks."""
    loss = parts.FeatureImportance(layer=layer, samples=samples, drop=drop)
    return Recipe(fixes={"loss": loss}, refuses=_NEEDS_POSITIONS)


@method(paper="Zhang et al., CVPR 2022", gradients=40, needs="a graph")
def naa(*, layer: str | None = None, samples: int = 30, noise: float = 0.1, negative: float = 1.0) -> Recipe:
    """Lower the features to which the label is attributed."""
    loss = parts.NeuronAttribution(layer=layer, samples=samples, noise=noise, negative=negative)
    return Recipe(fixes={"loss": loss}, refuses=_NEEDS_POSITIONS)


@method(paper="Wang et al., Neurocomputing 2024", gradients=70, needs="a graph")
def bfa(*, layer: str | None = None, samples: int = 30, length: float = 28.0) -> Recipe:
    """Lower the features that matter to the label on images moved along the gradient."""
    loss = parts.FittedImportance(layer=layer, samples=samples, length=length)
    return Recipe(fixes={"loss": loss}, refuses=_NEEDS_POSITIONS)


@method(paper="Huang et al., ICCV 2019", gradients=20, needs="a graph")
def ila(*, layer: str | None = None, guide_steps: int = 10, guide_momentum: float = 1.0) -> Recipe:
    """Run MI, then start again and push one layer's features further the same way."""
    loss = parts.ExtendGuide(layer=layer, steps=guide_steps, momentum=guide_momentum)
    return Recipe(fixes={"loss": loss}, suggests={"momentum": 0.0}, refuses=_NEEDS_POSITIONS)
