"""What a model's outputs mean, and what is never taken for an answer."""

import pytest
import timm
import tiny
import torch
import torchvision
from torch import nn

import spillover
from spillover import SpilloverError, load_model
from spillover.models.loaders import load_backbone
from spillover.models.outputs import to_scores

IMAGES = (255 * tiny.pictures(7) * torch.linspace(0.2, 1.8, 7).view(-1, 1, 1, 1)).clamp(0, 255).round() / 255
LABELS = torch.tensor(tiny.labeller(IMAGES))


def right(model, labels=LABELS):
    return spillover.evaluate(model, IMAGES, IMAGES, labels).clean_correct


def as_function(module):
    return lambda images: module(images).detach().numpy()


def saved(module, file):
    if file.suffix == ".onnx":
        names = list(module(IMAGES)) if isinstance(module(IMAGES), dict) else None
        torch.onnx.export(module.eval(), (IMAGES,), file, output_names=names, dynamo=False)
    else:
        torch.export.save(torch.export.export(module, (IMAGES,)), file)
    return file


@pytest.mark.parametrize("wrap", [lambda module: module, as_function])
def test_class_numbers_as_floats_are_labels(wrap):
    assert right(wrap(tiny.Wrapped(tiny.Brightness(), after=lambda logits: logits.argmax(1).float()))) == 7


@pytest.mark.parametrize("gain", [1, 1e4])
@pytest.mark.parametrize("form", [lambda logit: logit, torch.sigmoid, lambda logit: (logit > 0).float()])
def test_a_one_output_function_sees_valid_images_only(form, gain):
    def model(images):
        assert images.min() >= 0 and images.max() <= 1
        return form(gain * (images.mean((1, 2, 3)) - 0.45))

    assert right(model, (IMAGES.mean((1, 2, 3)) > 0.45).long()) == 7


def test_a_logit_that_looked_like_a_probability_is_never_scored_as_one():
    def model(images):
        return torch.where((images == IMAGES[3]).flatten(1).all(1), -3.0, 0.25)

    labels = [1, 1, 1, 0, 1, 1, 1]
    with pytest.raises(SpilloverError, match=r"answered -3. .*scores=logits"):
        right(model, labels)
    assert right(load_model(model, scores="logits"), labels) == 7


def test_a_small_logit_is_known_by_its_last_layer():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1))
    model[2].weight.data.fill_(0.01), model[2].bias.data.fill_(0.2)
    assert right(model, [1] * 7) == 7


@pytest.mark.parametrize("form", ["module", "function", "model.onnx", "model.pt2"])
def test_a_multi_label_head_is_refused_unless_its_top_score_is_the_answer(form, tmp_path):
    model = tiny.Wrapped(tiny.Brightness(), after=lambda logits: (logits / 10 + 1).sigmoid())
    model = (
        saved(model, tmp_path / form) if "." in form else as_function(model) if form == "function" else model
    )
    with pytest.raises(SpilloverError, match="multi-label"):
        right(model)
    assert right(load_model(model, scores="logits")) == 7


def test_scores_between_zero_and_one_are_not_all_sigmoids():
    assert right(lambda images: images.mean((2, 3)), IMAGES.mean((2, 3)).argmax(1)) == 7


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_one_of_several_outputs_is_chosen_by_the_user_or_by_its_name(name, tmp_path):
    file = saved(tiny.Wrapped(tiny.Brightness(), after=lambda x: {"age": -x, "shade": x}), tmp_path / name)
    with pytest.raises(SpilloverError, match=r"several outputs: age \[7, 10\], shade .*output="):
        load_model(file)
    assert right(f"{file}(output=shade)") == right(f"{file}(output=1)") == 7
    first, second = (load_model(f"{file}(output={n})").describe((3, 32, 32), IMAGES.device) for n in (0, 1))
    assert first["identity"] != second["identity"]
    assert right(saved(tiny.Wrapped(tiny.Brightness(), after=lambda x: {"a": -x, "logits": x}), file)) == 7


def test_the_answer_background_is_no_other_class():
    model = load_model(
        tiny.Wrapped(nn.Identity(), after=lambda images: 9 * torch.eye(1001)[[0, 5]][: len(images)])
    )
    outputs, profile = model.body(IMAGES[:2]), model.profile(IMAGES)
    assert profile.classes == 1000 and to_scores(outputs, profile).argmax(1).tolist() == [1000, 4]
    named = load_model(tiny.cnn(classes=1001), class_names=[f"bird {n}" for n in range(1001)])
    assert named.profile(IMAGES).classes == 1001


def test_headless_weights_are_a_backbone_and_no_classifier(tmp_path):
    headless, emptied = timm.create_model("test_resnet", num_classes=0), torchvision.models.resnet18()
    emptied.fc = nn.Identity()
    torch.save(headless.state_dict(), tmp_path / "a.pt")
    for model in (f"test_resnet@{tmp_path / 'a.pt'}", headless, emptied):
        with pytest.raises(SpilloverError, match="no classifier head"):
            load_model(model)
        assert load_backbone(model)(IMAGES).shape[1] in (96, 512)
