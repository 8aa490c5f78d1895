"""What a network's outputs mean: which one holds its answer, and in what form."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spillover.core.errors import SpilloverError, require, some, unknown

SCORES = ("logits", "probabilities", "labels")
_SCORE_NAMES = (r"logits?", r"prob(s|ability|abilities)?|softmax|scores?")
_FEATURE_NAME = re.compile(
    r"(last_)?hidden_states?|pooler_output|(image_)?(embeds|embeddings?|features?)", re.I
)
_LABEL_NAME = re.compile(r"(output_|predicted_)?(labels?|class(es|_ids?)?)", re.I)
_BACKGROUND_NAME = re.compile(r"background|dummy|^\W*(bg|none|other|unknown|label_0|0|)\W*$", re.I)
# Operators as autograd and ONNX name them.
_MOVES_ONLY = re.compile(
    r"(Unsafe)?View|Reshape|Select|Slice|(Uns|S)queeze|Index|ToCopy|Clone|Alias|Add(?!mm)|Flatten|Identity|Cast|Gather"
)
_ENDINGS = {
    "sigmoid": "(Hard)?[Ss]igmoid",
    "softmax": "Softmax",
    "linear": "Addmm|Mm|Linear|Conv|Gemm|MatMul|LogSoftmax",
}
SINGLE_LABEL_ADVICE = "If its highest score is its one answer, load it with the option scores=logits."


class Profile(NamedTuple):
    """What a few images show about a network. One that answers with labels alone has 0 `classes`.

    `classes` leaves out a background class. `guessed_for` names a model whose kind of output was told from
    its values alone, and so is checked against every later answer.
    """

    classes: int
    gives_probabilities: bool
    flops: int
    has_background: bool = False
    guessed_for: str | None = None
    order: tuple[int, ...] | None = None


class Output(NamedTuple):
    name: str
    is_floating: bool
    shape: Sequence[object]


def chosen_output(model: str, outputs: Sequence[Output], wanted: str | None, advice: str = "") -> int:
    """The one that the user names or numbers, or else the only one that can hold the classes' scores."""
    names = [output.name for output in outputs]
    if wanted is not None:
        if wanted not in names and not (wanted.isdecimal() and int(wanted) < len(names)):
            raise unknown(f"output of {model}", wanted, names)
        return names.index(wanted) if wanted in names else int(wanted)
    listed = some((f"{output.name} {list(output.shape)}" for output in outputs), 10)
    answers = [output for output in outputs if not _FEATURE_NAME.fullmatch(output.name)]
    require(
        answers,
        f"{model} gives features, not classes: {listed}. Give a model with a classifier head. If these are "
        f"scores after all, {advice or f'load it with the option output={names[0]}'}.",
    )
    flat = [each for each in answers if sum(size != 1 for size in each.shape[1:]) < 2] or answers
    # Scores say all that a column of classes does. Beside several columns, they are only the top few.
    is_ranking = any(not each.is_floating and any(size != 1 for size in each.shape[1:]) for each in flat)
    scores = [each for each in flat if each.is_floating and not _LABEL_NAME.fullmatch(each.name)]
    found = flat if is_ranking or not scores else scores
    if len(found) == 1 and len(flat) > 1 and all(size == 1 for size in found[0].shape[1:]):
        found = flat  # One number beside a class may be no more than its confidence.
    for pattern in () if found is flat else _SCORE_NAMES:
        found = [each for each in found if re.fullmatch(pattern, each.name, re.I)] or found
    require(
        len(found) == 1,
        f"{model} has several outputs: {listed}. To say which holds the classes, "
        f"{advice or f'load it with an option such as output={found[0].name}'}.",
    )
    return outputs.index(found[0])


def choice_among(outputs: Sequence[Output], chosen: int) -> str:
    """For a model's identity. The first rows of scores add nothing, so saved results stay valid."""
    usual = min(
        range(len(outputs)),
        key=lambda index: (outputs[index].is_floating, len(outputs[index].shape)) != (True, 2),
    )
    return "" if chosen == usual else f"output {chosen}"


def ending_of(operators: Sequence[str]) -> str | None:
    """'sigmoid', 'softmax', 'linear' or None, from a network's operators, last first."""
    last = next((name for name in operators if not _MOVES_ONLY.match(name)), "")
    return next((ending for ending, pattern in _ENDINGS.items() if re.match(pattern, last)), None)


def probe_images(shape: torch.Size) -> Tensor:
    """Valid images that differ as much as they can: black, white, grainy colours and noise."""
    noise = torch.rand(10, *shape, generator=torch.Generator().manual_seed(0))
    colours = torch.cat([torch.eye(3), 1 - torch.eye(3)])[:, : shape[0], None, None]
    images = [torch.zeros(1, *shape), torch.ones(1, *shape), 0.8 * colours + 0.2 * noise[:6]]
    return (255 * torch.cat([*images, noise[6:8], noise[8:].round()])).round() / 255


def kind_of_scores(
    model: str, first: Tensor, ending: Callable[[], str | None], more: Callable[[], Tensor]
) -> tuple[str, bool]:
    """One of SCORES, and whether that is a guess. `first` is the outputs for one image, and `more` gives
    those for the probe images, which are only asked about where there is doubt."""
    is_single = first.shape[1] == 1
    if is_single and not first.is_floating_point():
        return "labels", False
    if not _is_in_unit_range(first) and not (is_single and _is_whole(first)):
        return "logits", False
    if (
        not is_single
        and first.is_floating_point()
        and not _is_whole(first)
        and (first.sum() - 1).abs() < 1e-3
    ):
        return "probabilities", False
    if last := ending():
        require(is_single or last != "sigmoid", _multi_label(model))
        return "logits" if last == "linear" else "probabilities", False
    outputs = torch.cat([first, more()])
    if is_single:
        if _is_whole(outputs):
            return "labels", True
        return ("probabilities", True) if _is_in_unit_range(outputs) else ("logits", False)
    if not _is_in_unit_range(outputs):
        return "logits", False
    sums = outputs.sum(1)
    if ((sums - 1).abs() < 0.05).all():
        return "probabilities" if outputs.is_floating_point() else "logits", False
    # Sigmoids never reach zero, unless they are cut to yes or no.
    require(not ((outputs > 0).all() or (_is_whole(outputs) and (sums > 1).any())), _multi_label(model))
    return "logits", False


def _multi_label(model: str) -> str:
    return (
        f"{model} scores each class on its own, as a multi-label model's sigmoids do, and only models that "
        f"choose one class can be scored. {SINGLE_LABEL_ADVICE}"
    )


def _is_in_unit_range(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _is_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values == values.round()).all())


def has_background(width: int, names: Sequence[str] | None) -> bool:
    """TensorFlow's ImageNet models put one first. A model with 1001 names of its own may have none."""
    return width == 1001 and (not names or len(names) != width or bool(_BACKGROUND_NAME.search(names[0])))


def to_scores(outputs: Tensor, profile: Profile) -> Tensor:
    """Logits, with any background class last, where it is no image's label; or one column of labels."""
    if profile.guessed_for and not outputs.requires_grad:
        _require_as_guessed(outputs, profile)
    if not profile.classes:
        answers = labels = outputs.round() if profile.guessed_for else outputs
        for place, own in enumerate(profile.order or ()):
            labels = labels.masked_fill(answers == own, place)
        return labels
    if outputs.shape[1] == 1:
        outputs = torch.cat(
            [1 - outputs if profile.gives_probabilities else torch.zeros_like(outputs), outputs], 1
        )
    if profile.gives_probabilities:
        outputs = outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
    outputs = outputs.roll(-1, 1) if profile.has_background else outputs
    return (
        outputs[:, [*profile.order, *range(profile.classes, outputs.shape[1])]] if profile.order else outputs
    )


def _require_as_guessed(outputs: Tensor, profile: Profile) -> None:
    # A probability that was exactly 0 or 1 on every probe looks like a label, and rounds to the right one.
    fits = (outputs >= 0) & (outputs <= 1)
    fits = fits if profile.classes else fits | (outputs == outputs.round())
    if len(odd := outputs[~fits & ~outputs.isnan()]):
        seemed = "a probability" if profile.classes else "class numbers"
        raise SpilloverError(
            f"{profile.guessed_for} seemed to give {seemed}, but then answered {float(odd[0]):.4g}. Say what "
            "it gives with the option scores=logits, scores=probabilities or scores=labels."
        )
