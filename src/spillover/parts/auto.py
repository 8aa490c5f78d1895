"""`auto`: the best recipe known for each surrogate, chosen once the surrogates have been seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from spillover.core.attack import Attack, FeatureLoss, Sighting
from spillover.core.errors import SpilloverError, require
from spillover.core.files import cache_folder
from spillover.core.rules import Binding, OnMembers
from spillover.core.sites import Kind, SiteMap
from spillover.parts.reframing import STILL, Reframe
from spillover.parts.tuning import EVERY_SITE, Edits, TunedEdits, Tuning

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
class Auto:
    """`steps` is what the gradients buy on one surrogate. A `tuning` takes the place of the known recipes."""

    steps: int = TUNED_STEPS
    tuning: Tuning | None = None

    def bind(self, sites: SiteMap) -> Binding:
        raise SpilloverError("auto sets the whole attack, so it cannot be put on one member of an ensemble.")

    def adapt(self, attack: Attack, models: Sequence[Sighting]) -> tuple[Attack, list[str]]:
        chosen = [self._recipe(model) for model in models]
        edits = tuple(
            OnMembers(TunedEdits(tuning.edits, source, tuning.validators), (member,))
            for member, (model, (tuning, source)) in enumerate(zip(models, chosen, strict=True))
            if model.sites and tuning.edits.rules(model.sites)
        )
        first = chosen[0][0]
        view = _MILD_VIEW if models[0].image_side <= SMALL_SIDE < models[0].side else first.view
        # A feature loss compares positions, which a view would move.
        view = STILL if isinstance(attack.loss, FeatureLoss) else view
        views = (
            replace(view, copies=each.copies) if isinstance(each, Reframe) else each
            for each in attack.transforms
        )
        steps = max(attack.steps // len(models), 1) if attack.steps == self.steps else attack.steps
        share = min(max(first.step * math.sqrt(TUNED_STEPS / steps), 1 / steps), 1)
        adapted = replace(
            attack,
            transforms=tuple(each for each in views if each != STILL),
            refinements=(*(each for each in attack.refinements if each is not self), *edits),
            steps=steps,
            step_size=attack.step_size or share * attack.budget.eps,
        )
        return adapted, [_note(model, *pair) for model, pair in zip(models, chosen, strict=True)]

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


def _note(model: Sighting, tuning: Tuning, source: str) -> str:
    note = f"auto's recipe for {model.name}: {source}."
    if model.sites is None:
        return note
    is_own = source == "given" or (tuning.surrogate and tuning.surrogate.weights_hash == model.weights_hash)
    return note if is_own else f"{note} spillover tune searches one for these weights, which auto then uses."
