"""Methods that were made to edit a CNN. Most also fit a transformer."""

from spillover import parts
from spillover.core.errors import SpilloverError
from spillover.methods.catalog.steps import LONG_STEP
from spillover.methods.recipe import Recipe, method

_ONE_DERIVATIVE = dict.fromkeys(("linbp", "conbp", "bpa", "iaa"), "both replace the activations' derivative")


@method(paper="Backpropagation Path Search, ICCV 2023", needs="a path from spillover search")
def pas(*, path: str | None = None) -> Recipe:
    """Send gradients along a searched backward path."""
    if path is None:
        raise SpilloverError(
            "pas needs a path file, as in pas(path=rn50.json). Make one with spillover search."
        )
    return Recipe(refinements=(parts.BackwardPath.load(path),))


@method(paper="Wu et al., ICLR 2020", needs="residual or dense branches")
def sgm(*, decay: float | None = None) -> Recipe:
    """Favour skip connections in the backward pass, with PGD's step and no momentum."""
    return Recipe(
        refinements=(parts.DampBranches(decay),), suggests={"momentum": 0.0, "least_step": LONG_STEP}
    )


@method(paper="Guo et al., NeurIPS 2020", needs="activations")
def linbp(*, start: int | None = None, decay: float = 1.0) -> Recipe:
    """Skip the late activations in the backward pass."""
    return Recipe(refinements=(parts.LinearBackward(start=start, decay=decay),), refuses=_ONE_DERIVATIVE)


@method(paper="Backpropagating Smoothly, CVPR workshops 2021", needs="ReLUs")
def conbp(*, sharpness: float = 1.0, start: int | None = None) -> Recipe:
    """Give the late ReLUs a softplus's derivative."""
    return Recipe(
        refinements=(parts.SoftplusBackward(sharpness=sharpness, start=start),), refuses=_ONE_DERIVATIVE
    )


@method(paper="Wang et al., NeurIPS 2023", needs="ReLUs")
def bpa(*, temperature: float | None = None, start: int | None = None) -> Recipe:
    """Give the late ReLUs SiLU's derivative, and soften max-pooling's."""
    return Recipe(
        refinements=(parts.RecoverGradient(temperature=temperature, start=start),), refuses=_ONE_DERIVATIVE
    )


@method(paper="Zhu et al., ICLR 2022", needs="ReLUs")
def iaa(*, sharpness: float | None = None, scales: tuple[float, ...] = ()) -> Recipe:
    """Attack a smoother network, with softplus and weaker branches, by PGD."""
    return Recipe(
        refinements=(parts.SoftenNetwork(sharpness=sharpness, scales=scales),),
        suggests={"momentum": 0.0, "least_step": LONG_STEP, "random_start": True},
        refuses=_ONE_DERIVATIVE,
    )


@method(paper="Fang et al., AAAI 2022", gradients=1000, needs="residual or dense branches")
def llta(*, searches: int = 5, rounds: int = 5, tasks: int = 10) -> Recipe:
    """Search SGM's factors for each image, and average over tasks that vary them."""
    return Recipe(
        refinements=(parts.DialledDecay(),),
        fixes={"estimator": parts.MetaTasks(searches=searches, rounds=rounds, tasks=tasks)},
        refuses={"sgm": "LLTA holds an SGM of its own"},
    )


@method(paper="Li et al., AAAI 2020", needs="a graph")
def ghost(*, strength: float | None = None) -> Recipe:
    """Attack a freshly eroded network on every pass."""
    return Recipe(refinements=(parts.Ghost(strength),))


@method(paper="Wang et al., BMVC 2023", needs="branches or convolutions")
def dhf(*, weight: float = 0.2, rate: float = 0.1, start: int | None = None, gate: bool = True) -> Recipe:
    """Mix the clean image's features into the later layers, and blank some."""
    return Recipe(refinements=(parts.DiversifyFeatures(weight=weight, rate=rate, start=start, gate=gate),))


@method(paper="Byun et al., CVPR 2023", needs="a graph")
def cfm(*, probability: float = 0.1, weight: float = 0.75) -> Recipe:
    """Mix other clean images' features into random layers. It was made for long targeted attacks."""
    return Recipe(
        refinements=(parts.MixCleanFeatures(probability=probability, weight=weight),),
        refuses={"dhf": "each would mix clean features that the other has already changed"},
    )


@method(paper="Li et al., NeurIPS 2023", gradients=100, needs="a graph")
def ilpd(*, layer: str | None = None, keep: float = 0.1, noise: float = 0.05) -> Recipe:
    """Shrink the change in one layer's features, over 100 steps without momentum."""
    return Recipe(
        refinements=(parts.DecayFeatures(layer=layer, keep=keep, noise=noise),),
        suggests={"momentum": 0.0, "steps": 100, "least_step": LONG_STEP},
    )
