"""The audited model with its images, once every check has passed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from spillover.attackers.access import expected_queries, is_random
from spillover.auditing import checks
from spillover.auditing.sampling import in_fair_order, stratified, unseen
from spillover.auditing.selection import (
    audited_count,
    classes_of,
    knows_classes,
    labelled,
    labels_of,
    read_class_names,
)
from spillover.auditing.settings import Settings
from spillover.core.errors import Problems, require
from spillover.core.options import AuditOptions, Data, ModelLike
from spillover.data.dataset import Dataset, Item
from spillover.data.images import Framing
from spillover.defenses.stages import Defense, chained
from spillover.engine.predictor import Predictor
from spillover.engine.victim import Victim
from spillover.jobs.inputs import framing_for, opened, predictions
from spillover.jobs.job import Job
from spillover.models.classifier import Classifier
from spillover.models.loaders import as_list, load_backbone, load_model
from spillover.models.preprocessing import Preprocessing
from spillover.parts.auto import SMALL_SIDE


@dataclass(frozen=True)
class AuditInputs:
    """`sample` starts with the images to audit. `fit`, `surrogates` and `backbones` are the user's own."""

    job: Job
    settings: Settings
    model: Classifier
    defense: Defense | None
    class_list: list[str] | None
    framing: Framing
    sample: Dataset
    fit: Dataset | None
    surrogates: list[Classifier]
    backbones: list[Classifier]

    def victim(self, predict: Predictor) -> Victim:
        options = self.settings.options
        victim = Victim(predict, self.defense, options.seed)
        return replace(victim, is_random=options.random or is_random(victim, asks_the_model=False))

    def all_backbones(self) -> list[Classifier]:
        public = () if self.surrogates else self.settings.effort.backbones
        named = [each.name for each in self.backbones]
        return self.backbones + [load_backbone(name) for name in public if name not in named]


def audit_inputs(
    job: Job, data: Data, model: ModelLike, options: AuditOptions, is_quick: bool = False
) -> AuditInputs:
    """One that `is_quick` reads a sample of the images, where an audit reads them all."""
    settings, names, problems = Settings(options), read_class_names(options.classes), Problems()
    reading = replace(options, limit=None)

    def few(whole: Dataset) -> Dataset:
        by_name = stratified({item.source: item for item in whole.items}, options.seed)
        return replace(whole, items=by_name[: 3 * settings.limit])

    def ordered(source: Data) -> Dataset:
        whole = opened(job, source, reading, problems, few if is_quick else lambda whole: whole)
        return in_fair_order(whole, options.seed, job.progress)

    with problems:
        defense = chained(options.defense)
    with problems:
        whole, fit = ordered(data), None if options.fit is None else ordered(options.fit)
    job.progress.start("Loading models")
    with problems:
        victim = load_model(model).variant(class_names=names) if names else load_model(model)
        own, named = (
            [*map(load_model, as_list(options.surrogate))],
            [*map(load_backbone, as_list(options.backbone))],
        )
    problems.raise_any()
    victim.forget()
    victim.offer_names(whole.class_order)
    framing = framing_for(victim, options, job.device, [item.path for item in whole.items])
    settings = Settings(options, max(framing.size) <= SMALL_SIDE)
    spare = settings.effort.spare
    sample = replace(whole, items=whole.items[: settings.limit + (0 if fit else spare)])
    fit = fit and replace(fit, items=fit.items[:spare])
    return AuditInputs(job, settings, victim, defense, names, framing, sample, fit, own, named)


@dataclass(frozen=True)
class CheckedModel:
    """`answers` are the model's for the audited images, which are those of `dataset`. They are also the
    `labels` where the data has none. `preprocessing` is what the checks found, if it states none."""

    victim: Victim
    preprocessing: Preprocessing | None
    dataset: Dataset
    classes: int
    class_names: list[str] | None
    spare: Sequence[Item]
    labels: Tensor
    answers: Tensor
    checks: list[str]


def check_model(inputs: AuditInputs, backbones: Sequence[Classifier]) -> CheckedModel:
    """The spare images are those to fit on, or else the rest of the sample."""
    job, model, framing, sample = inputs.job, inputs.model, inputs.framing, inputs.sample
    job.progress.start(f"Checking {model.name}")
    predictor_of = partial(
        job.predictor, shape=framing.shape, count=expected_queries(model, inputs.settings.limit)
    )
    options, first = inputs.settings.options, framing.read_all([item.path for item in sample.items[:16]])
    # The module itself is checked, and not a graph of it.
    passed = [] if options.random else [checks.check_repeatable(predictor_of(model, count=0), first)]
    predict = predictor_of(model)
    classes = classes_of(predict, sample, framing)
    dataset, names = labelled(sample, classes), classes.shown(sample.class_order)
    items, count, adopted = dataset.items, inputs.settings.limit, None
    if dataset.labels_from:
        model, adopted, finding = checks.settle_preprocessing(model, predict, items, framing)
        predict, passed = predictor_of(model) if adopted else predict, [*passed, finding]
        needs_spare = backbones and inputs.fit is None
        if needs_spare and not knows_classes(backbones[0], items, labels_of(items), framing, job.device):
            count = audited_count(items, count)
    audited, spare = items[:count], items[count:] if dataset.labels_from else []
    if inputs.fit is not None:
        fit = labelled(inputs.fit, classes)
        require(fit.labels_from, "The images to fit on need labels.")
        spare = unseen(fit.items, audited)
    victim = inputs.victim(predict)
    if victim.is_random:
        passed.append(f"It is random, so each answer is the commonest of {victim.draws} fresh draws.")
    labels = answers = predictions(victim, audited, framing)
    if dataset.labels_from:
        labels = labels_of(audited)
        passed.append(checks.check_class_order(model.name, answers, labels, names or ()))
        passed.append(checks.check_accuracy(model.name, answers, labels))
    else:
        passed.append(checks.check_varied(model.name, answers))
    spare, dataset = spare if backbones else [], replace(dataset, items=audited)
    return CheckedModel(victim, adopted, dataset, classes.count, names, spare, labels, answers, passed)
