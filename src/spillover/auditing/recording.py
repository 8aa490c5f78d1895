"""What an audit was asked, and how it ran, as records."""

from collections.abc import Sequence
from datetime import date

from spillover.auditing.checked import AuditInputs, CheckedModel
from spillover.auditing.trials import Trial
from spillover.core.files import short_hash
from spillover.core.options import AuditOptions
from spillover.jobs.crafting import versions
from spillover.methods.description import describe
from spillover.parts.auto import cached_folder
from spillover.store.records import AuditSettings, RunRecord, VictimKey


def request_of(inputs: AuditInputs) -> AuditSettings:
    settings, options, shape = inputs.settings, inputs.settings.options, inputs.framing.shape
    attacks = [settings.build(spec, settings.usual_eps) for spec in settings.attacks]
    return {
        "eps": settings.eps,
        "thorough": options.thorough,
        "limit": settings.limit,
        "attack": [attack.name for attack in attacks],
        "identity": short_hash(list(map(describe, attacks))),
        "steps": options.steps,
        "seed": options.seed,
        "precision": options.precision,
        "norm": options.norm,
        "targeted": options.targeted,
        "random": options.random,
        "defense": [inputs.defense.name, inputs.defense.weights_hash] if inputs.defense else None,
        "model": inputs.model.describe(shape, inputs.job.device),
        "images": [inputs.sample.hash, inputs.fit.hash if inputs.fit else None, inputs.sample.label_base],
        "framing": [*shape, inputs.framing.resize],
        "classes": inputs.class_list,
        "surrogate": [each.describe(shape, inputs.job.device) for each in inputs.surrogates],
        "backbone": [each.name for each in inputs.backbones],
    }


def record_of(
    inputs: AuditInputs, checked: CheckedModel, trials: Sequence[Trial], request: AuditSettings
) -> RunRecord:
    surrogates = dict.fromkeys(each for trial in trials for each in trial.surrogates)
    budget = type(inputs.settings.budget(request["eps"])).__name__
    return {
        "attack": {
            "name": "audit",
            "budget": {"part": budget, "eps": request["eps"]},
            "targeted": request["targeted"],
        },
        "audit": request,
        "outline": {
            "trials": [trial.name for trial in trials],
            "recipes": {trial.name: trial.recipe_hash for trial in trials if trial.recipe_hash},
            "answers": checked.answers.tolist(),
            "preprocessing": checked.preprocessing,
        },
        "trials": [short_hash(trial.identity) for trial in trials],
        "validators": [each for trial in trials for each in trial.validators],
        "seed": request["seed"],
        "surrogates": [each.describe(inputs.framing.shape, inputs.job.device) for each in surrogates],
        "data": {**checked.dataset.describe(inputs.framing), "spare": len(checked.spare)},
        "classes": checked.classes,
        "class_names": checked.class_names,
        "precision": request["precision"],
        "prepared": [],
        "device": str(inputs.job.device),
        "notes": [],
        "versions": versions(),
        "date": date.today().isoformat(),
    }


def key_of(inputs: AuditInputs, checked: CheckedModel) -> VictimKey:
    name, weights = (inputs.defense.name, inputs.defense.weights_hash) if inputs.defense else (None, None)
    described = checked.victim.model.describe(inputs.framing.shape, inputs.job.device)
    return {**described, "defense": name, "defense_hash": weights}


def stamp_of(options: AuditOptions, request: AuditSettings) -> str:
    """While it is the same, a finished audit needs no new work. An upgrade or `tune` changes the attacks."""
    tuned = sorted((file.name, file.read_bytes()) for file in cached_folder().glob("*.json"))
    return short_hash((request["eps"], options.access, options.queries, versions()["spillover"], tuned))
