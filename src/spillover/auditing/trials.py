"""An audit's trials: one attacker each, from the weakest access to the strongest."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from spillover.attackers.access import allowed_queries, masking_signs, query_attacker, white_box_for
from spillover.attackers.white_box import WhiteBox
from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.settings import NOISE
from spillover.auditing.surrogates import Candidate, SurrogateMaker
from spillover.core.attack import Attack
from spillover.core.attacker import Attacker
from spillover.core.files import short_hash
from spillover.engine.crafter import Crafter, adapted
from spillover.jobs.crafting import versions
from spillover.methods.description import describe
from spillover.models.classifier import Classifier
from spillover.store.records import Caution, ModelEntry

LABEL_FREE = "auto+fda"
_MOST_GUIDES = 4
# With scores, this many queries find most of what good surrogates would.
_ENOUGH_QUERIES = 500


@dataclass(frozen=True)
class Trial:
    """`attacker` prepares it at one budget. Its saved attempts hold for as long as `identity` is the same.

    `accuracy` is its surrogate's, and `recipes` says where the settings of `auto` came from.
    """

    name: str
    access: str
    method: str
    identity: object
    attacker: Callable[[float], Attacker]
    surrogates: Sequence[Classifier] = ()
    accuracy: float | None = None
    recipes: Sequence[str] = ()
    recipe_hash: str = ""
    warnings: Sequence[Caution] = ()
    validators: Sequence[ModelEntry] = ()


def all_trials(
    inputs: AuditInputs, checked: CheckedModel, maker: SurrogateMaker, found: Sequence[Candidate]
) -> tuple[list[Trial], list[Caution]]:
    """And every reason that is known beforehand not to believe a low figure."""
    options, victim = inputs.settings.options, checked.victim
    white_box, reason = white_box_for(victim, inputs.framing.shape, options)
    maker.notes += filter(None, [reason])
    trials = _transfer_trials(inputs, checked, found)
    warnings = list({each["text"]: each for trial in trials for each in trial.warnings}.values())
    if options.access != "transfer":
        trials.append(_query_trial(inputs, checked, found, trials))
    if white_box:
        trials.append(_weights_trial(inputs, white_box))
        right = (checked.answers == checked.labels).nonzero()[:16, 0]
        inputs.job.progress.start("Looking for masked gradients")
        images = inputs.framing.read_all([checked.dataset.items[row].path for row in right.tolist()])
        warnings += masking_signs(white_box, images, checked.labels[right])
        if white_box.bridged:
            maker.notes.append(
                f"Its gradients were taken past {' and '.join(white_box.bridged)}, which can mask them."
            )
    has_scores = options.access != "transfer" and victim.predict.classes
    if (
        maker.lack
        and not white_box
        and not (has_scores and allowed_queries(victim, options) >= _ENOUGH_QUERIES)
    ):
        warnings.append({"kind": "weak-surrogates", "text": f"The attack is weak: {maker.lack}"})
    if not checked.dataset.labels_from:
        text = "Without labels its accuracy is unknown: a model that is always wrong would score the same."
        warnings.append({"kind": "no-labels", "text": text})
    return trials, warnings


def _transfer_trials(inputs: AuditInputs, checked: CheckedModel, found: Sequence[Candidate]) -> list[Trial]:
    """The last is the control."""
    settings, trial = inputs.settings, partial(_transfer, inputs, len(checked.labels))
    useful = [each for each in found if each.accuracy is not None]
    trials = [trial(spec, [model], accuracy) for model, accuracy in useful for spec in settings.attacks]
    if not settings.options.targeted:
        trials += [trial(LABEL_FREE, [model]) for model, accuracy in found if accuracy is None]
    are_alike = (
        len({model.profile(checked.victim.predict.network.photos).classes for model, _ in useful}) == 1
    )
    if settings.effort.together and len(useful) > 1 and are_alike:
        trials.append(trial(settings.attacks[0], [model for model, _ in useful]))
    return [*trials, replace(trial(NOISE, [(useful or found)[0].model]), name="Random noise")]


def _transfer(
    inputs: AuditInputs,
    images: int,
    spec: str | Attack,
    models: Sequence[Classifier],
    accuracy: float | None = None,
) -> Trial:
    settings, shape, device = inputs.settings, inputs.framing.shape, inputs.job.device
    attack, recipes, warnings = adapted(settings.build(spec, settings.usual_eps), models, shape, device)
    described, on = (
        short_hash(describe(attack)),
        models[0].name if len(models) == 1 else "all of them together",
    )

    def attacker(eps: float) -> Crafter:
        return Crafter(settings.build(spec, eps), models, shape, 4 * images, device, settings.options)

    identity = described, [each.describe(shape, device)["identity"] for each in models]
    trial = Trial(f"{attack.name} on {on}", "transfer", attack.name, identity, attacker, models, accuracy)
    refinements = (getattr(each, "refinement", each) for each in attack.refinements)
    validators: Any = [asdict(model) for each in refinements for model in getattr(each, "validators", ())]
    return replace(
        trial,
        validators=validators,
        recipes=recipes,
        recipe_hash=described if recipes else "",
        warnings=warnings,
    )


def _query_trial(
    inputs: AuditInputs, checked: CheckedModel, found: Sequence[Candidate], before: Sequence[Trial]
) -> Trial:
    """Each earlier trial, the clean image and the final score take one of an image's queries."""
    settings, victim = inputs.settings, checked.victim
    allowed = allowed_queries(victim, settings.options)
    options = replace(settings.options, queries=max(allowed - (len(before) + 2) * victim.draws, 0))
    guides, shape = [model for model, accuracy in found if accuracy][:_MOST_GUIDES], inputs.framing.shape

    def attacker(eps: float) -> Attacker:
        every = (len(checked.labels), *shape)
        return query_attacker(victim, guides, every, settings.budget(eps), options.targeted, options)

    name = f"Up to {allowed} queries for {'scores' if victim.predict.classes else 'labels'}"
    identity = name, [each.identity for each in before], versions()["spillover"]
    return Trial(name, "queries", "queries", identity, attacker)


def _weights_trial(inputs: AuditInputs, white_box: WhiteBox) -> Trial:
    identity, budget = ("weights", versions()["spillover"]), inputs.settings.budget
    return Trial("Its own gradients", "weights", "weights", identity, lambda eps: white_box.at(budget(eps)))
