"""Attack the victim itself, on tensors."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spillover.attackers.access import (
    allowed_queries,
    check_access,
    is_random,
    masking_signs,
    query_attacker,
    white_box_for,
)
from spillover.core.attacker import Attacker, AttackResult
from spillover.core.errors import WeakerAttackWarning, require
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
        victim, probes = _victim(job, load_model(model), images.shape[1:], defense, options)
        goal, clean = checked_goal(labels, targets, len(images), victim.predict.classes), images.cpu().clone()
        white_box, reason = white_box_for(victim, images.shape[1:], options)
        if reason and not victim.model.is_opaque:
            warnings.warn(f"{reason} It was attacked by queries.", WeakerAttackWarning, stacklevel=3)
        names, charged = [f"image {index}" for index in range(len(images))], 0
        attacker: Attacker
        if white_box:
            require(
                not surrogate, "Surrogates guide queries alone. Pass access='queries', or leave them out."
            )
            attacker = white_box.at(budget)
            for sign in masking_signs(white_box, clean, torch.as_tensor(labels).cpu(), unbounded=False):
                warnings.warn(sign["text"], WeakerAttackWarning, stacklevel=3)
        else:
            knows_imagenet = victim.predict.classes == IMAGENET_CLASSES and max(images.shape[2:]) > SMALL_SIDE
            named = PUBLIC_SURROGATES * knows_imagenet if surrogate is None else surrogate
            # Finding out what the model answers with takes a query or so, which the images share.
            charged = min(-(-probes // len(images)), allowed := allowed_queries(victim, options))
            guides, left = (
                [in_order_of(victim.model.class_names, load_model(each)) for each in as_list(named)],
                replace(options, queries=allowed - charged),
            )
            attacker = query_attacker(victim, guides, clean.shape, budget, goal.targeted, left)
        adversarial, gradients, queries = attacker(clean, goal, names)
    dtype = torch.promote_types(images.dtype, torch.float32)
    return AttackResult(adversarial.to(images.device, dtype), gradients, queries + charged)


def _victim(
    job: Job, model: Classifier, shape: Sequence[int], defense: Defenses, options: DirectOptions
) -> tuple[Victim, int]:
    """And how many images it was asked about on the way."""
    asked: list[int] = []
    with model.body.register_forward_pre_hook(lambda _, inputs: asked.append(len(inputs[0]))):
        model.profile(torch.empty(0, *shape, device=job.device))
    victim = Victim(job.predictor(model, shape), chained(defense), options.seed)
    can_probe = model.gives_gradients and options.access != "queries"
    return replace(victim, is_random=options.random or is_random(victim, can_probe)), sum(asked)
