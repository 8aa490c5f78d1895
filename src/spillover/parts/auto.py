"""`auto`: the best recipe known for each surrogate, chosen once the surrogates have been seen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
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
from spillover.parts.reframing import STILL, Reframe
from spillover.parts.tactics import Setting, Tactics, tactics_for
from spillover.parts.transforms import NearClean
from spillover.parts.tuning import EVERY_SITE, Edits, TunedEdits, Tuning
from spillover.parts.updates import FavourBrightness, Momentum

SHIPPED = Path(__file__).parent / "recipes"
TUNED_STEPS = 10
# Models of smaller images expect things in their places, and lose too much to a blurred gradient.
SMALL_SIDE = 64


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
    "CNNs": _even(0.35, _VIEW, skip_grad=0.25, smooth_activation=0.3, blur_conv=0.4, soft_pool=0.65),
    "small images": _even(0.25, _MILD_VIEW, smooth_activation=0.15, soft_pool=0.5),
    "other models": _even(0.25, STILL),
}


def cached_file(identity: str) -> Path:
    """A recipe is searched with one release's loss and rules, so it is kept for that release."""
    return cache_folder() / "recipes" / version("spillover") / f"{identity}.json"


@cache
def shipped() -> list[Tuning]:
    """The longest search first: that one serves other weights of its architecture."""
    return sorted(
        map(Tuning.load, sorted(SHIPPED.glob("*.json"))), key=lambda each: -(each.search["evaluations"] or 0)
    )


def general_kind(model: Sighting) -> str:
    if model.sites and not model.sites.of(Kind.CONV, Kind.ATTENTION_MAP):
        return "other models"
    if model.side <= SMALL_SIDE:
        return "small images"
    return "transformers" if model.sites and model.sites.of(Kind.ATTENTION_MAP) else "CNNs"


def recipe_for(model: Sighting) -> tuple[Tuning, str]:
    """The recipe, and the words for where it came from."""
    if (file := cached_file(model.identity)).is_file():
        return Tuning.load(file), "searched on this machine"
    kind, fingerprint = general_kind(model), model.sites and model.sites.fingerprint()
    alike = [each for each in shipped() if each.fingerprint == fingerprint and kind != "small images"]
    own = [each for each in alike if each.surrogate and each.surrogate.weights_hash == model.weights_hash]
    if alike and (tuning := (own or alike)[0]).surrogate:
        return tuning, f"shipped for {tuning.surrogate.name}"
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
        attack, chosen = self._shared_out(attack, len(models)), [self._recipe(model) for model in models]
        tactics = [self._tactics(attack, model) for model in models]
        edits = [
            OnMembers(edit, (member,))
            for member, (model, recipe, own) in enumerate(zip(models, chosen, tactics, strict=True))
            for edit in _edits(model, *recipe, own)
        ]
        recipe, first = chosen[0][0], tactics[0]
        share = first.stride * recipe.step * math.sqrt(TUNED_STEPS / attack.steps)
        adapted = replace(
            attack,
            transforms=_transforms(attack, models[0], recipe.view, first),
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
        like = torch.empty(1, 3, model.image_side, model.image_side, device="meta")
        family = "small images" if model.image_side <= SMALL_SIDE else general_kind(model)
        tactics = tactics_for(Setting(family, attack.targeted, attack.budget.per_pixel(like), attack.steps))
        can_decay = self.rereads and model.sites and model.sites.of(Kind.TRUNK)
        return tactics if can_decay else tactics._replace(seen=tactics.seen * tactics.kept, kept=1)

    def _recipe(self, model: Sighting) -> tuple[Tuning, str]:
        if self.tuning is None:
            return recipe_for(model)
        require(
            not self.tuning.fingerprint
            or (model.sites and model.sites.fingerprint() == self.tuning.fingerprint),
            f"This recipe was searched on another architecture than {model.name}'s. Make one with "
            "spillover tune.",
        )
        return self.tuning, "given"


def _edits(model: Sighting, tuning: Tuning, source: str, tactics: Tactics) -> Iterator[Refinement]:
    if model.sites and tuning.edits.rules(model.sites):
        yield TunedEdits(tuning.edits, source, tuning.validators)
    if tactics.kept < 1:
        yield DecayTwice(tactics.kept)


def _transforms(attack: Attack, model: Sighting, view: Reframe, tactics: Tactics) -> tuple[Transform, ...]:
    view = _MILD_VIEW if model.image_side <= SMALL_SIDE < model.side else view
    view = Reframe(**{name: tactics.view * getattr(view, name) for name in ("shrink", "zoom", "angle")})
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
