"""From a model and images to a verdict."""

from pathlib import Path

from spillover.attackers.access import allowed_queries, white_box_for
from spillover.auditing import gate
from spillover.auditing.checked import AuditInputs, audit_inputs, check_model
from spillover.auditing.outcome import audit_of, save_worst_cases
from spillover.auditing.recording import key_of, record_of, request_of, stamp_of
from spillover.auditing.sampling import picture_key
from spillover.auditing.surrogates import SurrogateMaker
from spillover.auditing.sweep import Sweep
from spillover.auditing.trials import all_trials
from spillover.core.errors import require
from spillover.core.keywords import with_keywords
from spillover.core.options import AuditOptions, CheckOptions, Data, ModelLike
from spillover.core.tensors import to_levels
from spillover.data.images import save_image, to_picture
from spillover.data.sources import shown_as
from spillover.jobs.attempt import Attempt
from spillover.jobs.crafting import given_imports, given_speed, samples_of
from spillover.jobs.job import started
from spillover.methods.loose import import_methods
from spillover.models.preprocessing import Preprocessing
from spillover.reporting.for_ci import write_for_ci
from spillover.reporting.page import write_page
from spillover.store.records import Audit, AuditSettings, Checks
from spillover.store.results import Results
from spillover.store.run_folder import RunFolder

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
    import_methods(options.imports)
    folder, limits = RunFolder(out), gate.limits_of(options)
    folder.require_usable()
    with started(options) as job:
        inputs = audit_inputs(job, data, model, options)
        request = request_of(inputs)
        earlier = folder.matching_record({"audit": request}, may_change=_EXTENT)
        baseline = gate.open_baseline(options.baseline, folder.path)
        finished, stamp = (
            Results.open(out) if folder.has("summary.json") else None,
            stamp_of(options, request),
        )
        if finished:
            _require_unchanged(inputs, finished)
        if finished and earlier and earlier.get("stamp") == stamp:
            gate.require_pairable(baseline, earlier, map(finished.content_of, finished.samples))
        else:
            _attack(inputs, folder, request, baseline, shown_as(data), stamp)
    with folder.locked():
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


def _attack(
    inputs: AuditInputs,
    folder: RunFolder,
    request: AuditSettings,
    baseline: Results | None,
    data: str,
    stamp: str,
) -> None:
    options, backbones = inputs.settings.options, inputs.all_backbones()
    checked = check_model(inputs, backbones)
    maker = SurrogateMaker(inputs, checked, folder)
    trials, warnings = all_trials(inputs, checked, maker, maker.candidates(backbones))
    request = request | {"access": trials[-1].access, "queries": allowed_queries(checked.victim, options)}
    record = record_of(inputs, checked, trials, request) | {"notes": maker.notes, "stamp": stamp}
    named = {"fit": options.fit, "classes": options.classes}
    record["given"] = {name: None if each is None else shown_as(each) for name, each in named.items()}
    record["given"] |= {"data": data, **given_speed(options), **given_imports(options)}
    earlier = folder.matching_record({"outline": record["outline"]}, may_change=("trials", "recipes"))
    items, labels = checked.dataset.items, checked.labels.tolist()
    samples = samples_of(items, labels, checked.classes * options.targeted, options.seed, picture_key)
    images = [to_levels(inputs.framing.read(item.path)) for item in items]
    gate.require_pairable(
        baseline,
        record,
        ((to_picture(image).tobytes(), each.goal) for image, each in zip(images, samples, strict=True)),
    )
    victims = folder.read_summary()["victims"] if folder.has("summary.json") else []
    is_same = bool(
        victims and earlier and all(earlier.get(key) == record.get(key) for key in ("audit", "trials"))
    )
    require(
        is_same or len(victims) < 2,
        f"{folder.path} holds other victims' scores on its images, which would be lost. Choose a new folder.",
    )
    if is_same:
        return
    with folder.locked():
        (folder.path / "summary.json").unlink(missing_ok=True)
        folder.write_record(record)
        maker.save()
        for image, sample in zip(images, samples, strict=True):
            save_image(image, folder.path / sample.clean)
        folder.write_samples(samples)
        sweep = Sweep(folder, inputs, checked, samples, trials)
        sweep.run()
        save_worst_cases(sweep, audit_of(sweep, warnings), key_of(inputs, checked))


def _require_unchanged(inputs: AuditInputs, results: Results) -> None:
    """A finished audit must not vouch for whatever answers at the same address today."""
    adopted = results.record["outline"]["preprocessing"]
    model = inputs.model.variant(Preprocessing(*adopted)) if adopted else inputs.model
    model.offer_names(results.record["class_names"])
    victim = inputs.victim(inputs.job.predictor(model, inputs.framing.shape))
    rows = zip(results.samples, results.rows(results.summary["victims"][0]), strict=True)
    Attempt(inputs.job, results.folder, inputs.framing, {}).require_same_answers(
        victim, {sample.adversarial: row.adversarial_prediction for sample, row in rows}
    )
