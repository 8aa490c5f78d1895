"""`auto`: the best recipe known for each surrogate, chosen once the surrogates have been seen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path

import torch

from spillover.core.attack import Attack, FeatureLoss, Sighting, Transform, Update
from spillover.core.errors import SpilloverError, require
from spillover.core.files import cache_folder
from spillover.core.rules import Binding, OnMembers, Refinement
from spillover.core.sites import Kind, SiteMap
from spillover.parts.ensembles import TakeTurns
from spillover.parts.estimators import PlainGradient
from spillover.parts.feature_mixing import DecayTwice
from spillover.parts.losses import TemperedCrossEntropy
from spillover.parts.reframing import STILL, Reframe, Resample
from spillover.parts.tactics import Setting, Tactics, tactics_for
from spillover.parts.transforms import NearClean
from spillover.parts.tuning import EVERY_SITE, Edits, TunedEdits, Tuning
from spillover.parts.updates import FavourBrightness, Momentum

SHIPPED = Path(__file__).parent / "recipes"
TUNED_STEPS = 10
# Models of smaller images expect things in their places, and lose too much to a blurred gradient.
SMALL_SIDE = 64
_LEAST_SIDE_TO_SHRINK = 200


def _even(step: float, view: Reframe, **weights: float) -> Tuning:
    return Tuning(step=step, view=view, edits=Edits(weights={EVERY_SITE: weights}))


_VIEW, _MILD_VIEW = Reframe(shrink=0.15, zoom=0.35), Reframe(shrink=0.1)
GENERAL = {
    "transformers": _even(
        0.5,
        _VIEW,
        skip_attention=1.0,
        clip_tokens=0.9,
        blur_tokens=0.3,
        smooth_activation=0.35,
        skip_grad=0.15,
    ),
    "CNNs": _even(
        0.35,
        _VIEW,
        skip_grad=0.2,
        smooth_activation=0.3,
        shift_gate=0.1,
        lean_gate=0.15,
        blur_stride=0.65,
        soft_pool=0.7,
    ),
    "small images": _even(0.25, _MILD_VIEW, smooth_activation=0.15, soft_pool=0.5),
    "other models": _even(0.25, STILL),
}


def cached_folder() -> Path:
    """A recipe is searched with one release's loss and rules, so it is kept for that release."""
    return cache_folder() / "recipes" / version("spillover")


def cached_file(identity: str, targeted: bool, eps: float) -> Path:
    return cached_folder() / f"{identity}-{'targeted-' * targeted}{255 * eps:g}.json"


@cache
def shipped() -> list[Tuning]:
    """The longest search first: of two for one setting, it serves other weights of its architecture."""
    return sorted(
        map(Tuning.load, sorted(SHIPPED.glob("*.json"))), key=lambda each: -(each.search["evaluations"] or 0)
    )


def general_kind(model: Sighting) -> str:
    if model.sites and not model.sites.of(Kind.CONV, Kind.ATTENTION_MAP):
        return "other models"
    if model.side <= SMALL_SIDE:
        return "small images"
    return "transformers" if model.sites and model.sites.of(Kind.ATTENTION_MAP) else "CNNs"


def recipe_for(model: Sighting, targeted: bool, per_pixel: float, may_shrink: bool) -> tuple[Tuning, str]:
    """The recipe, and the words for where it came from. One for the same goal goes before all others."""
    kind, fingerprint = general_kind(model), model.sites and model.sites.fingerprint()
    alike = [each for each in shipped() if each.fingerprint == fingerprint and kind != "small images"]
    if not (may_shrink and model.side >= _LEAST_SIDE_TO_SHRINK):
        alike = [each for each in alike if each.resolution == 1] or alike
    own = [each for each in alike if each.surrogate and each.surrogate.weights_hash == model.weights_hash]
    tuned = [*map(Tuning.load, sorted(cached_folder().glob(f"{model.identity}-*.json")))]

    def distance(tuning: Tuning) -> tuple[float, float]:
        """Of two that are equally far, the one for the smaller budget."""
        return round(abs(math.log(tuning.search["eps"] / per_pixel)), 3), tuning.search["eps"]

    for aims, found in product(dict.fromkeys([targeted, False]), (tuned, own, alike)):
        if fitting := [each for each in found if each.search.get("targeted", False) == aims]:
            tuning = min(fitting, key=distance)
            is_shipped = found is not tuned and tuning.surrogate
            return tuning, f"shipped for {is_shipped.name}" if is_shipped else "searched on this machine"
    return GENERAL[kind], f"general, for {kind}"


@dataclass(frozen=True)
class AutoLoss(TemperedCrossEntropy):
    """It stands in `auto` until the tactics set the temperature."""


@dataclass(frozen=True)
class Auto:
    """`steps` is what the gradients buy. A `tuning` takes the place of the known recipes.

    With `rereads`, a step may cost a forward pass on the clean image as well.
    """

    steps: int = TUNED_STEPS
    tuning: Tuning | None = None
    rereads: bool = True

    def bind(self, sites: SiteMap) -> Binding:
        raise SpilloverError("auto sets the whole attack, so it cannot be put on one member of an ensemble.")

    def adapt(self, attack: Attack, models: Sequence[Sighting]) -> tuple[Attack, list[str]]:
        attack = self._shared_out(attack, len(models))
        # A view serves all members, and a feature loss goes without one.
        may_shrink = len(models) == 1 and not isinstance(attack.loss, FeatureLoss)
        chosen = [self._recipe(attack, model, may_shrink) for model in models]
        tactics = [self._tactics(attack, model) for model in models]
        recipe, first = chosen[0][0], tactics[0]
        edits = [
            OnMembers(edit, (member,))
            for member, (model, known, own) in enumerate(zip(models, chosen, tactics, strict=True))
            for edit in _edits(model, *known, own)
        ]
        share = first.stride * recipe.step * math.sqrt(TUNED_STEPS / attack.steps)
        adapted = replace(
            attack,
            transforms=_transforms(attack, models[0], recipe, first),
            refinements=(*(each for each in attack.refinements if each is not self), *edits),
            updates=tuple(_update(each, first) for each in attack.updates),
            loss=TemperedCrossEntropy(first.temperature) if type(attack.loss) is AutoLoss else attack.loss,
            step_size=attack.step_size or min(max(share, 1 / attack.steps), 1) * attack.budget.eps,
        )
        return adapted, [_note(model, *pair) for model, pair in zip(models, chosen, strict=True)]

    def _shared_out(self, attack: Attack, members: int) -> Attack:
        """Members take turns. Where another estimator asks them all at each step, there are fewer steps."""
        if 1 < members <= attack.steps and type(attack.estimator) is PlainGradient:
            return replace(attack, estimator=TakeTurns())
        return (
            replace(attack, steps=max(attack.steps // members, 1)) if attack.steps == self.steps else attack
        )

    def _tactics(self, attack: Attack, model: Sighting) -> Tactics:
        if isinstance(attack.loss, FeatureLoss):
            # It compares positions, which a view would move; and needs the features that the attack made.
            return Tactics(view=0)
        family = "small images" if model.image_side <= SMALL_SIDE else general_kind(model)
        tactics = tactics_for(Setting(family, attack.targeted, _per_pixel(attack, model), attack.steps))
        can_decay = self.rereads and model.sites and model.sites.of(Kind.TRUNK)
        return tactics if can_decay else tactics._replace(seen=tactics.seen * tactics.kept, kept=1)

    def _recipe(self, attack: Attack, model: Sighting, may_shrink: bool) -> tuple[Tuning, str]:
        if self.tuning is None:
            tuning, source = recipe_for(model, attack.targeted, _per_pixel(attack, model), may_shrink)
            may_shrink &= model.side >= _LEAST_SIDE_TO_SHRINK or not source.startswith("shipped")
        else:
            tuning, source = self.tuning, "given"
            require(
                not tuning.fingerprint or (model.sites and model.sites.fingerprint() == tuning.fingerprint),
                f"This recipe was searched on another architecture than {model.name}'s. Make one with "
                "spillover tune.",
            )
        # The edits carry the resolution to the engine.
        shrinks = (
            may_shrink
            and model.sites
            and tuning.edits.rules(model.sites)
            and model.runs_at(tuning.resolution)
        )
        return tuning if shrinks else replace(tuning, resolution=1.0), source


def _per_pixel(attack: Attack, model: Sighting) -> float:
    return attack.budget.per_pixel(torch.empty(1, 3, model.image_side, model.image_side, device="meta"))


def _edits(model: Sighting, tuning: Tuning, source: str, tactics: Tactics) -> Iterator[Refinement]:
    if model.sites and tuning.edits.rules(model.sites):
        yield TunedEdits(tuning.edits, source, tuning.validators, tuning.resolution)
    if tactics.kept < 1:
        yield DecayTwice(tactics.kept)


def _transforms(attack: Attack, model: Sighting, recipe: Tuning, tactics: Tactics) -> tuple[Transform, ...]:
    view = _MILD_VIEW if model.image_side <= SMALL_SIDE < model.side else recipe.view
    view = Reframe(**{name: tactics.view * getattr(view, name) for name in ("shrink", "zoom", "angle")})
    # Other transforms expect the images' own size. After them, the surrogate's preprocessing shrinks.
    resolution = recipe.resolution if len(attack.transforms) == 1 else 1.0
    if view != STILL and (tactics.is_sharp or resolution < 1):
        view = Resample(
            **asdict(view), resolution=resolution, mode="nearest" if tactics.is_sharp else "bilinear"
        )
    views = (view if isinstance(each, Reframe) else each for each in attack.transforms)
    near = (NearClean(tactics.seen),) if tactics.seen < 1 else ()
    return (*near, *(each for each in views if each != STILL))


def _update(update: Update, tactics: Tactics) -> Update:
    """Another method's momentum stays, where it differs from the usual one."""
    if isinstance(update, FavourBrightness):
        return FavourBrightness(tactics.brightness)
    return Momentum(tactics.momentum) if update == Momentum() else update


def _note(model: Sighting, tuning: Tuning, source: str) -> str:
    note = f"auto's recipe for {model.name}: {source}."
    if model.sites is None:
        return note
    is_own = source == "given" or (tuning.surrogate and tuning.surrogate.weights_hash == model.weights_hash)
    return note if is_own else f"{note} spillover tune searches one for these weights, which auto then uses."
