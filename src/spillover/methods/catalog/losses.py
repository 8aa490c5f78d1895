"""Methods that replace the cross-entropy."""

from spillover import parts
from spillover.methods.recipe import Recipe, method

_NEEDS_POSITIONS = dict.fromkeys(
    ("sia", "bsr", "ops"), "a feature loss needs every pixel to stay in its place"
)


@method(paper="Zhao et al., NeurIPS 2021")
def logit() -> Recipe:
    """Move the label's logit alone."""
    return Recipe(fixes={"loss": parts.Logit()})


@method(paper="Carlini and Wagner, 2017")
def margin() -> Recipe:
    """Widen the best other class's lead over the label."""
    return Recipe(fixes={"loss": parts.Margin()})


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
