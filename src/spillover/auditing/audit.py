"""From a model and images to a verdict."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from spillover.attackers.access import allowed_queries, masking_signs, white_box_for
from spillover.auditing import gate
from spillover.auditing.checked import AuditInputs, CheckedModel, audit_inputs, check_model
from spillover.auditing.outcome import audit_of, save_worst_cases
from spillover.auditing.sampling import picture_key
from spillover.auditing.surrogates import Candidate, SurrogateMaker
from spillover.auditing.sweep import Sweep
from spillover.auditing.trials import Trial, query_trial, transfer_trials, weights_trial
from spillover.core.errors import require
from spillover.core.files import short_hash
from spillover.core.keywords import with_keywords
from spillover.core.options import AuditOptions, CheckOptions, Data, ModelLike
from spillover.core.tensors import to_levels
from spillover.data.images import save_image
from spillover.data.sources import shown_as
from spillover.jobs.attempt import Attempt
from spillover.jobs.job import started
from spillover.jobs.run import given_speed, samples_of, versions
from spillover.methods.description import describe
from spillover.reporting.for_ci import write_for_ci
from spillover.reporting.page import write_page
from spillover.store.records import Audit, AuditSettings, Caution, Checks, RunRecord, VictimKey
from spillover.store.results import Results
from spillover.store.run_folder import RunFolder

# With scores, this many queries find most of what good surrogates would.
_ENOUGH_QUERIES = 500
# These may change on a finished audit.
_EXTENT = ("eps", "access", "queries")


@with_keywords
def audit(data: Data, model: ModelLike, *, out: str | Path, options: AuditOptions) -> Audit:
    """How easily is a model fooled, by transfer, by queries and through its weights? Returns audit.json.

    Its `passed` is false if the gate is not met. An invalid audit raises. The same call again resumes, and
    may change the gate, the budget or the access without redoing the rest.

    Args:
        data: Images, best with labels.
        model: The model to audit.
        out: The audit's folder.

    Example:
        >>> quick = {"surrogate": "other.py:build", "limit": 20, "queries": 20}
        >>> result = spillover.audit("images", "model.py:build", out="audit", max_success=0.2, **quick)
        >>> result["access"], result["passed"]
        ('weights', False)
    """
    folder, limits = RunFolder(out), gate.limits_of(options)
    folder.require_usable()
    with started(options) as job:
        inputs = audit_inputs(job, data, model, options)
        request = _request(inputs)
        earlier = folder.matching_record({"audit": request}, may_change=_EXTENT)
        baseline = gate.open_baseline(options.baseline, folder.path)
        backbones = inputs.all_backbones()
        checked = check_model(inputs, backbones)
        finished = Results.open(out) if folder.has("summary.json") else None
        if finished:
            _require_unchanged(inputs, checked, finished)
        maker = SurrogateMaker(inputs, checked, folder)
        trials, warnings = _trials(inputs, checked, maker, maker.candidates(backbones))
        request |= {"access": trials[-1].access, "queries": allowed_queries(checked.victim, options)}
        record = _record(inputs, checked, trials, request) | {"notes": maker.notes}
        named = {"data": data, "fit": options.fit, "classes": options.classes}
        record["given"] = {name: None if each is None else shown_as(each) for name, each in named.items()}
        record["given"] |= given_speed(options)
        folder.matching_record({"outline": record["outline"]}, may_change=("trials", "recipes"))
        items, labels = checked.dataset.items, checked.labels.tolist()
        samples = samples_of(items, labels, checked.classes * options.targeted, options.seed, picture_key)
        gate.require_pairable(baseline, record, samples, lambda row: inputs.framing.read(items[row].path))
        is_same = bool(
            finished and earlier and all(earlier.get(key) == record.get(key) for key in ("audit", "trials"))
        )
        require(
            is_same or not finished or len(finished.summary["victims"]) == 1,
            f"{out} holds other victims' scores on its images, which would be lost. Choose a new folder.",
        )
        with folder.locked():
            if not is_same:
                (folder.path / "summary.json").unlink(missing_ok=True)
                folder.write_record(record)
                maker.save()
                for item, sample in zip(items, samples, strict=True):
                    save_image(to_levels(inputs.framing.read(item.path)), folder.path / sample.clean)
                folder.write_samples(samples)
                sweep = Sweep(folder, inputs, checked, samples, trials)
                sweep.run()
                save_worst_cases(sweep, audit_of(sweep, warnings), _key(inputs, checked))
            judged = folder.write_audit(gate.judged(Results.open(out), limits, baseline))
            write_page([results := Results.open(out)], folder.report)
            write_for_ci(results)
    return judged


@with_keywords
def check(data: Data, model: ModelLike, *, options: CheckOptions) -> Checks:
    """Run an audit's checks alone, on a sample, and write nothing. It raises where an audit would be invalid.

    Args:
        data: Images, best with labels.
        model: The model to check.

    Example:
        >>> spillover.check("images", "model.py:build")["access"]
        'weights'
    """
    with started(options) as job:
        inputs = audit_inputs(job, data, model, options.into(AuditOptions), is_quick=True)
        checked = check_model(inputs, ())
        white_box, reason = white_box_for(checked.victim, inputs.framing.shape, inputs.settings.options)
    accuracy = (
        float((checked.answers == checked.labels).float().mean()) if checked.dataset.labels_from else None
    )
    return {
        "model": checked.victim.model.name,
        "access": "weights" if white_box else "queries",
        "images": len(checked.labels),
        "clean_accuracy": accuracy,
        "checks": checked.checks,
        "notes": [*checked.dataset.notes, *filter(None, [reason])],
    }


def _trials(
    inputs: AuditInputs, checked: CheckedModel, maker: SurrogateMaker, found: Sequence[Candidate]
) -> tuple[list[Trial], list[Caution]]:
    """And every reason that is known beforehand not to believe a low figure."""
    options, victim = inputs.settings.options, checked.victim
    white_box, reason = white_box_for(victim, inputs.framing.shape, options)
    maker.notes += filter(None, [reason])
    trials = transfer_trials(inputs, checked, found)
    warnings = list({each["text"]: each for trial in trials for each in trial.warnings}.values())
    if options.access != "transfer":
        trials.append(query_trial(inputs, checked, found, trials))
    if white_box:
        trials.append(weights_trial(inputs, white_box))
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


def _request(inputs: AuditInputs) -> AuditSettings:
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


def _record(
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


def _key(inputs: AuditInputs, checked: CheckedModel) -> VictimKey:
    name, weights = (inputs.defense.name, inputs.defense.weights_hash) if inputs.defense else (None, None)
    described = checked.victim.model.describe(inputs.framing.shape, inputs.job.device)
    return {**described, "defense": name, "defense_hash": weights}


def _require_unchanged(inputs: AuditInputs, checked: CheckedModel, results: Results) -> None:
    """A finished audit must not vouch for whatever answers at the same address today."""
    rows = zip(results.samples, results.rows(results.summary["victims"][0]), strict=True)
    Attempt(inputs.job, results.folder, inputs.framing, {}).require_same_answers(
        checked.victim, {sample.adversarial: row.adversarial_prediction for sample, row in rows}
    )
