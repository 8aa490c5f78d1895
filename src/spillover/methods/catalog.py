"""The built-in methods, with their published settings. By default a method feeds the MI step."""

from typing import Any

from spillover import parts
from spillover.core.errors import SpilloverError
from spillover.methods.recipe import METHODS, Recipe, method

_FPR = "Forward Propagation Refinement, CVPR 2025"


def list_methods() -> list[dict[str, Any]]:
    """Each method's name, summary, paper, needs, and options with their defaults."""
    return [each.describe() for each in METHODS.values()]


@method(paper="control", needs="nothing")
def noise() -> Recipe:
    """Random signs at the full budget: what any attack must beat."""
    return Recipe(fixes={"estimator": parts.RandomDirection()}, suggests={"steps": 1}, stands_alone=True)


@method(paper="Goodfellow et al., ICLR 2015")
def fgsm() -> Recipe:
    """One step along the gradient's sign."""
    return Recipe(fixes={"momentum": 0.0, "steps": 1})


@method(paper="Kurakin et al., 2016")
def ifgsm() -> Recipe:
    """Small sign steps, without momentum."""
    return Recipe(fixes={"momentum": 0.0})


@method(paper="Madry et al., ICLR 2018")
def pgd() -> Recipe:
    """I-FGSM from a random start, with steps a quarter longer (2/255 by default)."""
    return Recipe(fixes={"random_start": True}, suggests={"momentum": 0.0, "reach": 1.25})


@method(paper="Dong et al., CVPR 2018")
def mi(*, momentum: float = 1.0) -> Recipe:
    """Sign steps along a running sum of normalised gradients."""
    return Recipe(fixes={"momentum": momentum})


@method(paper="Xie et al., CVPR 2019")
def di(*, probability: float = 0.5, ratio: float = 1.1) -> Recipe:
    """Take each gradient through a random resize and pad."""
    return Recipe(transforms=(parts.DiverseInput(probability=probability, ratio=ratio),))


@method(paper=_FPR, needs="attention")
def amd(*, blocks: tuple[int, ...] | None = None, diversity: float | None = None) -> Recipe:
    """Randomly reweight the attention maps of a few blocks."""
    return Recipe(refinements=(parts.DiversifyAttention(blocks=blocks, diversity=diversity),))


@method(paper=_FPR, needs="attention or MLP blocks")
def mte(
    *,
    scale: float | None = None,
    decay: float | None = None,
    blocks: tuple[int, ...] | None = None,
    modules: tuple[str, ...] = (),
) -> Recipe:
    """Blend every block's output with its value at earlier steps."""
    return Recipe(
        refinements=(parts.TokenMomentum(scale=scale, decay=decay, blocks=blocks, modules=modules),)
    )


@method(paper=_FPR, needs="attention")
def fpr(
    *,
    blocks: tuple[int, ...] | None = None,
    diversity: float | None = None,
    scale: float | None = None,
    decay: float | None = None,
) -> Recipe:
    """AMD and MTE together."""
    return Recipe(
        refinements=amd(blocks=blocks, diversity=diversity).refinements
        + mte(scale=scale, decay=decay).refinements
    )


@method(paper="Backpropagation Path Search, ICCV 2023", needs="a path from spillover search")
def pas(*, path: str | None = None) -> Recipe:
    """Send gradients along a searched backward path."""
    if path is None:
        raise SpilloverError(
            "pas needs a path file, as in pas(path=rn50.json). Make one with spillover search."
        )
    return Recipe(refinements=(parts.BackwardPath.load(path),))
