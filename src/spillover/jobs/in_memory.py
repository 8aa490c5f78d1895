"""Craft and score tensors, with no folder."""

import warnings
from functools import partial

import torch
from torch import Tensor, nn

from spillover.core.attack import Attack
from spillover.core.errors import WeakerAttackWarning, require, unknown
from spillover.core.keywords import with_keywords
from spillover.core.options import (
    AttackOptions,
    CraftOptions,
    EvaluateOptions,
    ModelLike,
    Models,
    PrepareOptions,
)
from spillover.core.statistics import Score
from spillover.data.tensors import Labels, checked_goal, checked_images, goal_of
from spillover.defenses import stages
from spillover.engine.crafter import Crafter
from spillover.engine.live import PreparedAttack
from spillover.jobs.job import started
from spillover.methods import compose
from spillover.methods.loose import import_methods
from spillover.models.loaders import load_model, load_models

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@with_keywords
def craft(
    attack: str | Attack,
    surrogate: Models,
    images: Tensor,
    labels: Labels,
    *,
    targets: Labels | None = None,
    options: CraftOptions,
) -> Tensor:
    """Adversarial versions of some images, in [0, 1] on the 1/255 grid, and on the images' device.

    For a long loop of short calls, pass `compile=True`. For a model that is being trained, use `prepare`.

    Args:
        attack: A spec or an Attack.
        surrogate: The model to attack. Several make a logit ensemble.
        images: Floats in [0, 1], shaped (batch, channel, height, width).
        labels: Their classes.
        targets: The classes to aim at, for a targeted attack.

    Example:
        >>> adversarial = spillover.craft("mi", "model.py:build", images, labels)
        >>> round(255 * float((adversarial - images).abs().max()))
        16
    """
    images = checked_images(images)
    if not isinstance(attack, Attack):
        attack = compose.attack(attack, targeted=targets is not None)
    with started(options, images) as job:
        crafter = Crafter(attack, load_models(surrogate), images.shape[1:], len(images), job.device, options)
        goal = goal_of(attack, labels, targets, len(images), crafter.classes)
        for caution in crafter.warnings:
            warnings.warn(caution["text"], WeakerAttackWarning, stacklevel=3)
        result = crafter(images.clone(), goal, [f"image {index}" for index in range(len(images))])
    return result.adversarial.to(images.device, torch.promote_types(images.dtype, torch.float32))


@with_keywords
def prepare(attack: str | Attack, model: ModelLike, *, options: PrepareOptions) -> PreparedAttack:
    """An attack to call on each batch of a training loop, as `prepared(images, labels, targets=None)`.

    Each call attacks the model's current weights and statistics, in evaluation mode, with fresh random draws.
    The result is unrounded, and on the images' device. The model's mode and gradients are left alone.

    Args:
        attack: A spec or an Attack.
        model: The module being trained, or `load_model(module, mean=..., std=...)`.

    Example:
        >>> prepared = spillover.prepare(spillover.attack("pgd", eps="8/255"), "model.py:build")
        >>> round(255 * float((prepared(images, labels) - images).abs().max()))
        8
    """
    if options.precision not in ("fp32", "bf16"):
        raise unknown("precision for training", options.precision, ("fp32", "bf16"))
    import_methods(options.imports)
    loaded = load_model(model)
    network = loaded.body.network
    # A copy of such a wrapper would join the other processes' reductions, or be compiled again.
    while isinstance(network, _WRAPPERS) or hasattr(network, "_orig_mod"):
        network = next(network.children())
    if network is not loaded.body.network:
        loaded = loaded.variant(network=network)
    return PreparedAttack(compose.as_attack(attack, AttackOptions()), loaded, options)


@with_keywords
def evaluate(
    victim: ModelLike,
    images: Tensor,
    adversarial: Tensor,
    labels: Labels,
    *,
    targets: Labels | None = None,
    defense: str | stages.Defense | None = None,
    options: EvaluateOptions,
) -> Score:
    """How often some adversarial images fool a victim, among those that it gets right when clean.

    Args:
        victim: The model to score. It runs in fp32.
        images: The clean images, in [0, 1].
        adversarial: The same images, attacked.
        labels: Their classes.
        targets: If given, only these classes count as fooled.
        defense: It stands in front of the victim, for the clean images too.

    Example:
        >>> spillover.evaluate("other.py:build", images, images, labels).fooled
        0
    """
    defend = None if defense is None else partial(stages.defense(defense), seed=options.seed)
    images, adversarial = checked_images(images), checked_images(adversarial, "adversarial")
    require(
        images.shape == adversarial.shape,
        f"images are shaped {tuple(images.shape)}, but adversarial is shaped {tuple(adversarial.shape)}.",
    )
    with started(options, images) as job:
        predict = job.predictor(load_model(victim), images.shape[1:], 2 * len(images))
        goal = checked_goal(labels, targets, len(images), predict.classes)
        answers = predict(images, defend), predict(adversarial, defend)
        return Score.of(*answers, torch.as_tensor(labels).cpu(), goal.classes if goal.targeted else None)
