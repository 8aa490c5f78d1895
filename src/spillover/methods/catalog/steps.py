"""Methods that decide where gradients are taken and how they become a step."""

from spillover import parts
from spillover.methods.recipe import Recipe, method

# The step of 2/255 that some papers take at a budget of 16/255.
LONG_STEP = 1 / 8


@method(paper="control", gradients=0, needs="nothing")
def noise() -> Recipe:
    """Random signs at the full budget: what any attack must beat."""
    return Recipe(fixes={"estimator": parts.RandomDirection()}, suggests={"steps": 1}, stands_alone=True)


@method(paper="Goodfellow et al., ICLR 2015", gradients=1)
def fgsm() -> Recipe:
    """One step along the gradient's sign."""
    return Recipe(fixes={"momentum": 0.0, "steps": 1})


@method(paper="Kurakin et al., 2016")
def ifgsm() -> Recipe:
    """Small sign steps, without momentum."""
    return Recipe(fixes={"momentum": 0.0})


@method(paper="Madry et al., ICLR 2018")
def pgd() -> Recipe:
    """I-FGSM from a random start, with steps of an eighth of the budget."""
    return Recipe(fixes={"random_start": True}, suggests={"momentum": 0.0, "least_step": LONG_STEP})


@method(paper="Dong et al., CVPR 2018")
def mi(*, momentum: float = 1.0) -> Recipe:
    """Sign steps along a running sum of normalised gradients."""
    return Recipe(fixes={"momentum": momentum})


@method(paper="Lin et al., ICLR 2020")
def ni(*, momentum: float = 1.0) -> Recipe:
    """Take each gradient where the momentum is heading."""
    return Recipe(fixes={"estimator": parts.LookAhead(), "momentum": momentum})


@method(paper="Wang and He, CVPR 2021", gradients=190)
def vmi(*, samples: int = 20, radius: float = 1.5, momentum: float = 1.0) -> Recipe:
    """Correct each gradient by the last step's neighbours."""
    estimator = parts.VarianceTuning(parts.Neighbourhood(samples, radius))
    return Recipe(fixes={"estimator": estimator, "momentum": momentum})


@method(paper="Wang et al., BMVC 2021", gradients=110)
def emi(*, samples: int = 11, reach: float = 7.0, momentum: float = 1.0) -> Recipe:
    """Average over points along the last step's gradient."""
    estimator = parts.AlongLastGradient(samples=samples, reach=reach)
    return Recipe(fixes={"estimator": estimator, "momentum": momentum})


@method(paper="Zhu et al., ICCV 2023", gradients=210)
def gra(*, samples: int = 20, radius: float = 3.5, decay: float = 0.94, momentum: float = 1.0) -> Recipe:
    """Blend the gradient with its neighbours', and shorten steps that flip."""
    estimator = parts.GradientRelevance(parts.Neighbourhood(samples, radius))
    return Recipe(after_sign=(parts.DampFlips(decay),), fixes={"estimator": estimator, "momentum": momentum})


@method(paper="Gao et al., ECCV 2020", needs="an L-infinity budget")
def pi(*, amplification: float = 10.0, spill: float = 1.0, size: int = 3) -> Recipe:
    """Take long steps, and hand their overflow to nearby pixels."""
    update = parts.SpillToNeighbours(amplification=amplification, spill=spill, size=size)
    return Recipe(after_sign=(update,), suggests={"momentum": 0.0})


@method(paper="Xiong et al., CVPR 2022", gradients=110, needs="two or more surrogates")
def svre(*, rounds: int | None = None) -> Recipe:
    """Reduce an ensemble's variance with an inner attack on one member at a time."""
    return Recipe(fixes={"estimator": parts.ReducedVariance(rounds)})


@method(paper="Chen et al., ICLR 2024", gradients=40, needs="two or more surrogates")
def cwa(*, retreat: float = 1 / 15, length: float = 250.0) -> Recipe:
    """Seek a weakness that is flat and common to an ensemble, with steps of a fifth of the budget."""
    estimator = parts.CommonWeakness(retreat=retreat, length=length)
    return Recipe(fixes={"estimator": estimator}, suggests={"least_step": 0.2})


@method(paper="Operator-Perturbation-based Stochastic optimization, CVPR 2025", gradients=2010)
def ops(*, noises: int = 10, operators: int = 20) -> Recipe:
    """Average over random noises and random chains of image operators."""
    return Recipe(fixes={"estimator": parts.OperatorSampling(noises=noises, operators=operators)})


@method(paper="Qiu et al., 2024", gradients=400)
def mef(*, samples: int = 20, radius: float = 2.0, push: float = 0.15, decay: float = 0.9) -> Recipe:
    """Seek a flat maximum with guided samples, over 20 steps at momentum 0.5."""
    estimator = parts.GuidedSamples(parts.Neighbourhood(samples, radius), push, decay)
    return Recipe(fixes={"estimator": estimator}, suggests={"momentum": 0.5, "steps": 20, "least_step": 0.1})


@method(paper="Ge et al., NeurIPS 2023", gradients=400)
def pgn(*, samples: int = 20, radius: float = 3.0) -> Recipe:
    """Seek a flat maximum by penalising the gradient's norm."""
    return Recipe(fixes={"estimator": parts.FlatGradient(parts.Neighbourhood(samples, radius))})


@method(paper="Qin et al., NeurIPS 2022", gradients=2800)
def rap(*, rounds: int = 8, start: float = 0.25) -> Recipe:
    """Take each late gradient at the nearby point where the attack does worst, over 400 steps."""
    return Recipe(
        fixes={"estimator": parts.WorstNeighbour(rounds=rounds, start=start)},
        suggests={"steps": 400, "least_step": LONG_STEP},
    )
