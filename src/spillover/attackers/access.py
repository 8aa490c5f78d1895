"""The levels of access: which a victim allows, their attackers, and signs that its gradients mislead."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spillover.attackers.querying import QueryAttacker
from spillover.attackers.white_box import WhiteBox
from spillover.core.budget import Budget, LInf
from spillover.core.errors import NoGradientError, require, require_in, unknown
from spillover.core.goal import Goal
from spillover.core.keywords import spelled
from spillover.core.options import AccessOptions, CraftOptions
from spillover.engine.crafter import Crafter
from spillover.engine.victim import Victim
from spillover.methods.compose import attack
from spillover.models.classifier import Classifier
from spillover.models.server import ServedModel
from spillover.store.records import LEVELS, Caution

_QUERIES, _QUERIES_OF_A_SERVER = 1000, 100
# A batch of queries holds about this many values.
_BATCH_VALUES = 1_500_000
_PROBED, _USUAL_QUERIES = 16, 100


def check_access(access: str | None, levels: Sequence[str] = LEVELS) -> None:
    if access is not None and access not in levels:
        raise unknown("access", access, levels)


def allowed_queries(victim: Victim, options: AccessOptions) -> int:
    require_in(spelled("queries"), options.queries, "[1, 1000000]")
    return options.queries or (
        _QUERIES_OF_A_SERVER if isinstance(victim.model.foreign, ServedModel) else _QUERIES
    )


def expected_queries(model: Classifier, images: int) -> int:
    """For choosing how to run a victim. A function or server must see every query, so it is run as it is."""
    return 0 if model.foreign else images * _USUAL_QUERIES


def is_random(victim: Victim, asks_the_model: bool) -> bool:
    """Whether two draws differ: those of its defence, or of the model too."""
    photos = victim.predict.network.photos
    if victim.defense and not torch.equal(victim.defense(photos, 0), victim.defense(photos, 1)):
        return True
    drawing = Victim(victim.predict, is_random=True)
    return asks_the_model and not drawing.outputs(photos, 0).allclose(drawing.outputs(photos, 1), 1e-3, 1e-4)


def white_box_for(
    victim: Victim, shape: Sequence[int], options: AccessOptions
) -> tuple[WhiteBox | None, str]:
    """By default the weights are attacked if they can be. Otherwise this says why not."""
    if options.access not in (None, "weights"):
        return None, ""
    try:
        return WhiteBox(victim, shape, options), ""
    except NoGradientError as error:
        require(options.access is None, f"{error} Use {spelled('access', 'queries')}.")
        return None, str(error)


def query_attacker(
    victim: Victim,
    guides: Sequence[Classifier],
    shape: Sequence[int],
    budget: Budget,
    targeted: bool,
    options: AccessOptions,
) -> QueryAttacker:
    """`shape` is that of all the images together."""
    norm, device = "linf" if isinstance(budget, LInf) else "l2", victim.predict.network.device
    start, how = (
        attack("auto(rereads=false)", eps=budget.eps, norm=norm, targeted=targeted),
        options.into(CraftOptions, compile=False),
    )
    priors = [Crafter(start, [guide], shape[1:], 4 * shape[0], device, how) for guide in guides]
    for guide, prior in zip(guides, priors, strict=True):
        require(
            prior.classes >= victim.predict.classes,
            f"{guide.name} has {prior.classes} classes, but the victim has {victim.predict.classes}.",
        )
    size = options.batch_size or min(max(_BATCH_VALUES // torch.Size(shape[1:]).numel(), 1), 256)
    return QueryAttacker(victim, budget, options.queries or 0, priors, size)


def masking_signs(
    white_box: WhiteBox, images: Tensor, labels: Tensor, unbounded: bool = True
) -> list[Caution]:
    """Two of Athalye et al.'s signs, on a few images: zero gradients, and failure without a bound."""
    images, goal, signs = images[:_PROBED], Goal(labels[:_PROBED]), []
    if 4 * (blind := int(white_box.is_blind(images, goal).sum())) > len(images):
        signs.append(f"its gradient is zero or not finite on {blind} of {len(images)} images")
    elif unbounded:
        free = white_box.at(LInf(254 / 255))(images, goal, []).adversarial
        if 4 * (standing := int((~goal.is_met_by(white_box.victim(free))).sum())) > len(images):
            signs.append(
                f"with no bound on the change, its gradients still fail on {standing} of {len(images)} images"
            )
    return [masked(white_box.victim.model.name, sign) for sign in signs]


def masked(model: str, sign: str) -> Caution:
    text = f"The gradients of {model} seem to be masked: {sign}. It may be easier to fool than it looks."
    return {"kind": "masked-gradients", "text": text}
