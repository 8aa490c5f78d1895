"""Methods that average the gradient over views of the image."""

from spillover import parts
from spillover.methods.recipe import Recipe, method


@method(paper="Wang et al., ICCV 2021", gradients=150)
def admix(*, partners: int = 3, strength: float = 0.2, scales: int = 5) -> Recipe:
    """Add a little of other pictures, at several brightnesses."""
    darker = () if scales == 1 else (parts.Darken(scales),)
    return Recipe(transforms=(parts.MixIn(copies=partners, strength=strength), *darker))


@method(paper="Lin et al., ICLR 2020", gradients=50)
def si(*, copies: int = 5) -> Recipe:
    """Average over copies that each halve the brightness."""
    return Recipe(transforms=(parts.Darken(copies),))


@method(paper="Long et al., ECCV 2022", gradients=200)
def ssa(*, copies: int = 20, spread: float = 0.5, noise: float = 16 / 255) -> Recipe:
    """Average over noisy copies whose spectra are scaled at random."""
    return Recipe(transforms=(parts.JitterSpectrum(copies=copies, spread=spread, noise=noise),))


@method(paper="Wang et al., ICCV 2023", gradients=200)
def sia(*, copies: int = 20, blocks: int = 3, operations: int = 10) -> Recipe:
    """Change each block of the image by its own random operation."""
    return Recipe(transforms=(parts.BlockOperations(copies=copies, blocks=blocks, operations=operations),))


@method(paper="Wang et al., CVPR 2024", gradients=200)
def bsr(*, copies: int = 20, blocks: int = 2, angle: float = 24.0, strips: bool = False) -> Recipe:
    """Shuffle and rotate the image's blocks."""
    return Recipe(transforms=(parts.ShuffleBlocks(copies=copies, blocks=blocks, angle=angle, strips=strips),))


@method(paper="Xie et al., CVPR 2019")
def di(
    *, probability: float = 0.5, ratio: float = 1.1, interpolation: str = "bilinear", fill: float = 0.0
) -> Recipe:
    """Take each gradient through a random resize and pad."""
    view = parts.DiverseInput(probability=probability, ratio=ratio, interpolation=interpolation, fill=fill)
    return Recipe(transforms=(view,))


@method(paper="Dong et al., CVPR 2019")
def ti(*, size: int = 15) -> Recipe:
    """Blur the gradient, which stands for averaging over shifted images."""
    return Recipe(before_momentum=(parts.SmoothGradient(size),))


@method(paper="Wang et al., ICCV 2021 (FIA)", needs="an L-infinity budget")
def pd() -> Recipe:
    """MI, PI and DI, at the settings of the feature-level papers."""
    return Recipe(
        transforms=(parts.DiverseInput(probability=0.7, ratio=250 / 224, interpolation="nearest"),),
        after_sign=(parts.SpillToNeighbours(amplification=2.5, spill=0.5),),
        fixes={"momentum": 1.0},
    )


@method(paper="Zou et al., ECCV 2020", gradients=50)
def dem(*, ratios: tuple[float, ...] = (1.14, 1.27, 1.4, 1.53, 1.66)) -> Recipe:
    """Average the logits of DI views at several scales, and step by the whole budget."""
    return Recipe(fixes={"estimator": parts.FusedScales(ratios)}, suggests={"least_step": 1.0})


@method(paper="Lin et al., AAAI 2024", gradients=400)
def decowa(*, samples: int = 20, reach: float = 1.0, rate: float = 0.01) -> Recipe:
    """Average over smooth warps, each first adjusted to suit the model."""
    return Recipe(fixes={"estimator": parts.EasedWarps(samples=samples, reach=reach, rate=rate)})


@method(paper="Zhu et al., CVPR 2024", gradients=1000)
def l2t(*, pairs: int = 3, samples: int = 100, rate: float = 0.01) -> Recipe:
    """Average over pairs of image operations, and learn which to draw."""
    return Recipe(fixes={"estimator": parts.LearnedOperations(pairs=pairs, samples=samples, rate=rate)})
