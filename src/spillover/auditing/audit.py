"""From a model and images to a verdict."""

from collections.abc import Sequence
from pathlib import Path

from spillover.auditing import gate
from spillover.auditing.checked import AuditInputs, CheckedModel, audit_inputs, check_model
from spillover.auditing.surrogates import SurrogateMaker, Trial
from spillover.auditing.sweep import Sweep
from spillover.core.files import short_hash
from spillover.core.keywords import with_keywords
from spillover.core.options import AuditOptions, Data, ModelLike
from spillover.data.sources import shown_as
from spillover.jobs.attempt import Attempt
from spillover.jobs.job import started
from spillover.jobs.run import versions
from spillover.methods.description import describe
from spillover.models.preprocessing import Preprocessing
from spillover.reporting.page import write_page
from spillover.store.records import Audit, AuditOutline, AuditSettings, RunRecord
from spillover.store.results import Results
from spillover.store.run_folder import RunFolder


@with_keywords
def audit(data: Data, model: ModelLike, *, out: str | Path, options: AuditOptions) -> Audit:
    """How easily is a model fooled by someone who does not have it? Returns the contents of audit.json.

    Its `passed` is false if the gate is not met. An invalid audit raises. The same call again resumes, and
    may change the gate.

    Args:
        data: Images, best with labels.
        model: The model to audit.
        out: The audit's folder.

    Example:
        >>> result = spillover.audit("images", "model.py:build", out="audit", surrogate="other.py:build")
        >>> result["passed"], len(result["budgets"])
        (True, 4)
    """
    folder, most = RunFolder(out), gate.parse_rate("max_success", options.max_success)
    folder.require_usable()
    with started(options) as job:
        inputs = audit_inputs(job, data, model, options)
        request = _request(inputs)
        earlier = folder.matching_record({"audit": request})
        baseline = gate.open_baseline(options.baseline, folder.path, request)
        if earlier and folder.has("summary.json"):
            gate.require_same_recipes(baseline, earlier["outline"])
            _require_unchanged(inputs, Results.open(out))
        else:
            backbones = inputs.all_backbones()
            checked = check_model(inputs, backbones)
            maker = SurrogateMaker(inputs, checked)
            trials = maker.trials(backbones)
            record = _record(inputs, checked, trials, request) | {"notes": maker.notes}
            named = {"data": data, "fit": options.fit, "classes": options.classes}
            record["given"] = {name: None if each is None else shown_as(each) for name, each in named.items()}
            folder.matching_record({"outline": record["outline"]})
            gate.require_same_recipes(baseline, record["outline"])
            warnings = {each["text"]: each for trial in trials for each in trial.adapted(inputs).warnings}
            with folder.locked():
                folder.write_record(record)
                Sweep(folder, inputs, checked).run(trials, list(warnings.values()))
    with folder.locked():
        judged = folder.write_audit(gate.judged(Results.open(out), most, baseline))
        write_page([Results.open(out)], folder.report)
    return judged


def _request(inputs: AuditInputs) -> AuditSettings:
    settings, options, shape = inputs.settings, inputs.settings.options, inputs.framing.shape
    attacks = [settings.build(spec, settings.eps) for spec in settings.attacks]
    return {
        "eps": settings.eps,
        "thorough": options.thorough,
        "limit": settings.limit,
        "attack": [attack.name for attack in attacks],
        "identity": short_hash(list(map(describe, attacks))),
        "steps": options.steps,
        "seed": options.seed,
        "precision": options.precision,
        "model": inputs.model.describe(shape, inputs.job.device),
        "images": [inputs.sample.hash, inputs.fit.hash if inputs.fit else None, inputs.sample.label_base],
        "framing": [*shape, inputs.framing.resize],
        "classes": inputs.class_list,
        "surrogate": [each.describe(shape, inputs.job.device) for each in inputs.surrogates],
        "backbone": [each.name for each in inputs.backbones],
    }


def _record(
    inputs: AuditInputs, checked: CheckedModel, trials: Sequence[Trial], request: AuditSettings
) -> RunRecord:
    surrogates = dict.fromkeys(each for trial in trials for each in trial.surrogates)
    adapted = {trial.name: trial.adapted(inputs) for trial in trials}
    outline: AuditOutline = {
        "trials": list(adapted),
        "recipes": {name: short_hash(describe(each.attack)) for name, each in adapted.items() if each.notes},
        "answers": checked.answers.tolist(),
        "preprocessing": checked.preprocessing,
    }
    return {
        "attack": {"name": "audit", "budget": {"part": "LInf", "eps": request["eps"]}, "targeted": False},
        "audit": request,
        "outline": outline,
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
    }


def _require_unchanged(inputs: AuditInputs, results: Results) -> None:
    """A finished audit must not vouch for whatever answers at the same address today."""
    adopted = results.record["outline"]["preprocessing"]
    victim = inputs.model.variant(Preprocessing(*adopted)) if adopted else inputs.model
    victim.offer_names(results.record["class_names"])
    rows = zip(results.samples, results.rows(results.summary["victims"][0]), strict=True)
    Attempt(inputs.job, results.folder, inputs.framing, {}).require_same_answers(
        inputs.job.predictor(victim, inputs.framing.shape),
        {sample.adversarial: row.adversarial_prediction for sample, row in rows},
    )
