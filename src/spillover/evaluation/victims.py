"""Score a victim, always in full precision."""

import sys
from functools import partial

import torch
from torch import Tensor

from spillover.core.errors import require
from spillover.data.tensors import Labels, checked_images, checked_labels
from spillover.engine.predictor import Predictor
from spillover.evaluation import defenses
from spillover.evaluation.statistics import Score
from spillover.graph.hardware import choose_device
from spillover.models.loaders import ModelLike, load_model


def evaluate(
    victim: ModelLike,
    images: Tensor,
    adversarial: Tensor,
    labels: Labels,
    *,
    targets: Labels | None = None,
    defense: str | defenses.Defense | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
) -> Score:
    """How often `adversarial` fools `victim` on the images that it gets right when clean.

    A `defense` stands in front of the victim for the clean images too. `seed` seeds a random one.
    """
    defend = None if defense is None else partial(defenses.defense(defense), seed=seed)
    images, adversarial = checked_images(images), checked_images(adversarial, "adversarial")
    require(
        images.shape == adversarial.shape,
        f"images are shaped {tuple(images.shape)}, but adversarial is shaped {tuple(adversarial.shape)}.",
    )
    count = len(images)
    predict = Predictor(
        load_model(victim), images.shape[1:], 2 * count, choose_device(device, images), batch_size
    )
    classes = predict.classes or sys.maxsize
    truth = checked_labels(labels, count, classes)
    goals = None if targets is None else checked_labels(targets, count, classes, "targets")
    return Score.of(predict(images, defend), predict(adversarial, defend), truth, goals)
