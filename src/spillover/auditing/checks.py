"""Checks before attacking. A model that is being used wrongly must never pass for a robust one."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spillover.auditing.selection import labels_of
from spillover.core.errors import SpilloverError, raise_resource_error, some
from spillover.core.keywords import spelled
from spillover.core.statistics import Paired, binomial_tail, skill
from spillover.data.dataset import Item
from spillover.data.images import Framing
from spillover.data.pipeline import in_batches
from spillover.engine.predictor import Predictor
from spillover.models.classifier import Classifier
from spillover.models.preprocessing import PRESETS, Preprocessing

_PROBES, _PART, _BLOCK, _MOST_COMPARED = 16, 8, 32, 256
# As shares of the logits' spread. Per-batch quantisation moves them a little; batch statistics, a lot.
_ROUNDING, _BATCH_ROUNDING = 0.01, 0.1
_LEAST_SKILL, _SURE = 0.2, 0.01
# Images unlike the training set can favour another preprocessing a little, though the stated one is right.
_REFUTING_GAIN = 0.1


def _require_valid(condition: object, cause: str) -> None:
    if not condition:
        raise SpilloverError(f"The audit is invalid: {cause}")


def check_repeatable(predict: Predictor, images: Tensor) -> str:
    """Blends of two images lie near a boundary, where even a model that gives only labels shows a wobble."""
    model, images = predict.network.classifier, images[:_PROBES]
    probes = torch.cat([images, (images + images.roll(1, 0)) / 2])

    def asked(batch: Tensor) -> Tensor:
        model.forget()
        outputs = predict.outputs(batch)
        return outputs.log_softmax(1).clamp(min=-20) if predict.classes else outputs

    def change(other: Tensor) -> float:
        if not predict.classes:
            return float((other != first).float().mean())
        return float((other - first).abs().mean() / first.std(1).mean().clamp(min=1e-3))

    first = asked(probes)
    _require_valid(
        change(asked(probes)) <= _ROUNDING,
        f"{model.name} answers the same images differently each time. It is random, or has dropout left in "
        f"training mode. Switch that off; or, if it is a defence, pass {spelled('random', True)}.",
    )
    among_blanks = torch.stack([probes, torch.zeros_like(probes)], 1).flatten(0, 1)
    _require_valid(
        change(asked(among_blanks)[::2]) <= _BATCH_ROUNDING,
        f"{model.name}'s answer for an image depends on the others in its batch, as in training mode. "
        "Call eval() before exporting or serving it.",
    )
    return "Its answers repeat, and do not depend on the batch: it is neither random nor in training mode."


def settle_preprocessing(
    model: Classifier,
    own: Predictor,
    items: Sequence[Item],
    framing: Framing,
) -> tuple[Classifier, Preprocessing | None, str]:
    """Race the usual preprocessings against the model's. A winner replaces a guess, or refutes a claim."""
    first = framing.read_all([item.path for item in items[:_BLOCK]])
    mean, std = (
        tuple(round(value, 3) for value in each.tolist()) for each in torch.std_mean(first, (0, 2, 3))[::-1]
    )
    options = {f"input={name}": each for name, each in PRESETS.items() if len(each.mean) <= framing.channels}
    options = {name: each for name, each in options.items() if framing.channels == 3 or not each.bgr}
    if min(std) > 0:
        options[f"mean={list(mean)}, std={list(std)}"] = Preprocessing(mean, std)
    rivals = {name: own.with_preprocessing(each) for name, each in options.items()}
    right: dict[str, list[bool]] = {name: [] for name in ("", *rivals)}
    for number, block in enumerate(in_batches(items[:_MOST_COMPARED], _BLOCK)):
        images, labels = framing.read_all([item.path for item in block]), labels_of(block)
        right[""] += (own(images) == labels).tolist()
        # A rival must be level after one block, and ahead from then on.
        needed = sum(right[""]) + min(number, 1)
        for name, rival in rivals.items():
            for start in range(0, len(block), _PART):
                if sum(right[name]) + len(block) - start >= needed:
                    part = slice(start, start + _PART)
                    right[name] += _right_unless_refused(rival, images[part], labels[part])
        rivals = {name: each for name, each in rivals.items() if sum(right[name]) >= needed}
        if not rivals:
            break
    best = max(rivals, key=lambda name: sum(right[name]), default="")
    paired = Paired.of(right[""], right[best])
    # Against labels in the wrong order, even a preprocessing that ruins the model looks better.
    commonest = float(labels_of(items[: paired.images]).bincount().max()) / paired.images
    is_skilled = sum(right[best]) / paired.images > commonest + _LEAST_SKILL * (1 - commonest)
    if paired.p_rise > _SURE or not is_skilled or (model.states_input and paired.difference < _REFUTING_GAIN):
        given = (
            "It was run as it came"
            if model.states_input
            else "It states no preprocessing, so [0, 1] pixels are a guess"
        )
        return model, None, f"{given}. No other usual preprocessing does clearly better."
    scores = f"it gets {sum(right[best])} of {len(right[best])} images right, against {sum(right[''])}"
    _require_valid(
        not model.states_input,
        f"the preprocessing of {model.name} looks wrong. With ({best}) after its name, {scores} now.",
    )
    chosen = model.variant(options[best], name=f"{model.name}({best})".replace(")(", ", "), states_input=True)
    return (
        chosen,
        options[best],
        f"It states no preprocessing. The best guess is ({best}): so {scores} on [0, 1] pixels.",
    )


def _right_unless_refused(rival: Predictor, images: Tensor, labels: Tensor) -> list[bool]:
    """Pixels on the wrong scale can overflow a model, which only rules that scale out."""
    try:
        return (rival(images) == labels).tolist()
    except SpilloverError as error:
        raise_resource_error(error)
        return [False] * len(labels)


def check_class_order(model: str, predicted: Tensor, labels: Tensor, names: Sequence[str]) -> str:
    from scipy.optimize import linear_sum_assignment

    classes, places = torch.stack([labels, predicted]).unique(return_inverse=True)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, tuple(places.numpy()), 1)
    # Any one image can be explained by renaming its class, so the first in each cell is no evidence.
    evidence = np.where(np.eye(len(classes), dtype=bool), counts, (counts - 1).clip(0))
    pairs = [
        pair
        for pair in zip(*linear_sum_assignment(evidence, maximize=True), strict=True)
        if pair[0] != pair[1]
    ]
    gained, lost = sum(evidence[pair] for pair in pairs), sum(counts[row, row] for row, _ in pairs)
    swaps = (
        f"'{dict(enumerate(names)).get(int(classes[row]), int(classes[row]))}' gets class {classes[column]}"
        for row, column in pairs
        if evidence[row, column]
    )
    _require_valid(
        binomial_tail(int(gained), int(gained + lost)) > _SURE,
        f"the classes of {model} are in another order than the labels: {some(swaps, 10)}. "
        f"List its classes in order with {spelled('classes')}, or set {spelled('label_base')}.",
    )
    return "No other order of the classes fits its answers better."


def check_accuracy(model: str, predicted: Tensor, labels: Tensor) -> str:
    _require_valid(
        len(labels.unique()) > 1,
        "all the images have one class, so a model that always gave that answer would look robust. "
        "Give images of two classes or more.",
    )
    right, (share, chance) = int((predicted == labels).sum()), skill(predicted, labels)
    score = (
        f"gets {right} of {len(labels)} clean images right, where chance would get {chance * len(labels):.0f}"
    )
    _require_valid(
        share >= _LEAST_SKILL and (right == len(labels) or binomial_tail(right, len(labels), chance) < 0.05),
        f"{model} {score}. That is too near chance. Check its weights, its preprocessing, its size "
        "and the labels.",
    )
    return f"It {score}."


def check_varied(model: str, predicted: Tensor) -> str:
    """All that can be checked without labels."""
    _require_valid(
        len(predicted.unique()) > 1,
        f"{model} gives every image the same class, so it could not be told from a broken model. Check its "
        "preprocessing, as in model.onnx(input=0-255), and give images of two classes or more.",
    )
    return (
        "It gives the images different classes. Without labels, accuracy and preprocessing cannot be checked."
    )
