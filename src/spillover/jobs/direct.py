"""Attack the victim itself, on tensors."""

import warnings
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from spillover.attackers.access import (
    allowed_queries,
    check_access,
    expected_queries,
    is_random,
    masking_signs,
    query_attacker,
    white_box_for,
)
from spillover.core.attacker import AttackResult
from spillover.core.errors import WeakerAttackWarning
from spillover.core.imagenet import IMAGENET_CLASSES
from spillover.core.keywords import with_keywords
from spillover.core.options import PUBLIC_SURROGATES, DirectOptions, ModelLike, Models
from spillover.data.tensors import Labels, checked_goal, checked_images
from spillover.defenses.stages import Defenses, chained
from spillover.engine.victim import Victim
from spillover.jobs.job import Job, started
from spillover.methods.compose import budget_of
from spillover.models.class_order import in_order_of
from spillover.models.classifier import Classifier
from spillover.models.loaders import as_list, load_model
from spillover.parts.auto import SMALL_SIDE


@with_keywords
def attack_directly(
    model: ModelLike,
    images: Tensor,
    labels: Labels,
    *,
    targets: Labels | None = None,
    surrogate: Models | None = None,
    defense: Defenses = (),
    options: DirectOptions,
) -> AttackResult:
    """Attack a model through its own weights or answers. Returns `adversarial`, `gradients` and `queries`.

    The images come back in [0, 1] on the 1/255 grid, and the costs hold one count for each.

    Args:
        model: The victim. For queries it may be a plain function that gives scores or labels.
        images: Floats in [0, 1], shaped (batch, channel, height, width).
        labels: Their classes.
        targets: The classes to aim at, for a targeted attack.
        surrogate: Models with the victim's classes, which guide the queries. By default ResNet-18 and DeiT-T
            guide those on a model of 1000 classes. An empty list is none.
        defense: These stand in front of the model, in order.

    Example:
        >>> result = spillover.attack_directly("model.py:build", images, labels, access="weights")
        >>> spillover.evaluate("model.py:build", images, result.adversarial, labels).success
        1.0
    """
    images, budget = checked_images(images), budget_of(options.norm, options.eps)
    check_access(options.access, ("queries", "weights"))
    with started(options, images) as job:
        victim, probes = _victim(job, load_model(model), images, defense, options)
        goal, clean = checked_goal(labels, targets, len(images), victim.predict.classes), images.cpu().clone()
        white_box, reason = white_box_for(victim, images.shape[1:], options)
        doubts = [reason] if reason and not victim.model.is_opaque else []
        names, none = [f"image {index}" for index in range(len(images))], torch.zeros_like(goal.classes)
        adversarial, gradients, queries, left = clean.clone(), none.clone(), none.clone(), none == 0
        if white_box:
            adversarial, gradients, queries = white_box.at(budget)(clean, goal, names)
            signs = masking_signs(white_box, clean, torch.as_tensor(labels).cpu(), unbounded=False)
            doubts += [sign["text"] for sign in signs]
            left = ~goal.is_met_by(victim(adversarial)) if signs else none != 0
        for doubt in doubts:
            warnings.warn(f"{doubt} Queries took its gradients' place.", WeakerAttackWarning, stacklevel=3)
        if left.any():
            # Finding out what the model answers with takes a query or so, which the images share.
            charged = min(-(-probes // len(images)), allowed := allowed_queries(victim, options))
            guides, rest = _guides(victim, surrogate, clean), replace(options, queries=allowed - charged)
            attacker = query_attacker(victim, guides, clean[left].shape, budget, goal.targeted, rest)
            found = attacker(clean[left], goal[left], [*compress(names, left)])
            adversarial[left] = found.adversarial.to(adversarial)
            gradients[left] += found.gradients
            queries[left] += found.queries + charged
    dtype = torch.promote_types(images.dtype, torch.float32)
    return AttackResult(adversarial.to(images.device, dtype), gradients, queries)


def _guides(victim: Victim, surrogate: Models | None, images: Tensor) -> list[Classifier]:
    knows_imagenet = victim.predict.classes == IMAGENET_CLASSES and max(images.shape[2:]) > SMALL_SIDE
    named = PUBLIC_SURROGATES * knows_imagenet if surrogate is None else surrogate
    return [in_order_of(victim.model.class_names, load_model(each)) for each in as_list(named)]


def _victim(
    job: Job, model: Classifier, images: Tensor, defense: Defenses, options: DirectOptions
) -> tuple[Victim, int]:
    """And how many images it was asked about on the way."""
    asked: list[int] = []
    shape, count = images.shape[1:], expected_queries(model, len(images)) * (options.access == "queries")
    with model.body.register_forward_pre_hook(lambda _, inputs: asked.append(len(inputs[0]))):
        model.profile(torch.empty(0, *shape, device=job.device))
    victim = Victim(job.predictor(model, shape, count), chained(defense), options.seed)
    can_probe = model.gives_gradients and options.access != "queries"
    return replace(victim, is_random=options.random or is_random(victim, can_probe)), sum(asked)
