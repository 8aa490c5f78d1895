import zipfile
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import timm
import tiny
import torch
import torch.nn.functional as F
import torchvision
import transformers
from safetensors.torch import save_file

import spillover
from spillover import SpilloverError, load_model
from spillover.data.images import MAX_SIDE, Framing, bundled_photos
from spillover.models.foreign import Intake

IMAGES = tiny.pictures(3)
ESPRESSO = 967


@pytest.mark.parametrize("name", ["resnet18", "deit_tiny_patch16_224.fb_in1k"])
def test_timm_models_are_the_librarys_own(name):
    model, photos = load_model(name), bundled_photos(Framing((224, 224)))
    plain = timm.create_model(name, pretrained=True).eval()
    normalise = torchvision.transforms.Normalize(plain.pretrained_cfg["mean"], plain.pretrained_cfg["std"])
    torch.testing.assert_close(model(photos), plain(normalise(photos)))
    assert model.size == (224, 224) and model.weights.startswith(name) and "." in model.weights
    assert model(photos)[1].argmax() == ESPRESSO


def test_a_hugging_face_model_knows_its_preprocessing():
    model = load_model("hf:microsoft/resnet-50")
    assert model.size == (224, 224) and model.std.flatten().tolist() == pytest.approx([0.229, 0.224, 0.225])
    assert model(bundled_photos(Framing((300, 260))))[1].argmax() == ESPRESSO


def test_a_hugging_face_folder_loads_but_not_one_without_a_head(tmp_path):
    config = transformers.ViTConfig(
        image_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.1] * 3, image_std=[0.4] * 3
    )
    network = transformers.ViTForImageClassification(config).eval()
    for name, saved in (("whole", network), ("headless", network.vit)):
        saved.save_pretrained(tmp_path / name)
        processor.save_pretrained(tmp_path / name)
    torch.testing.assert_close(
        load_model(f"hf:{tmp_path / 'whole'}")(IMAGES), network((IMAGES - 0.1) / 0.4).logits
    )
    with pytest.raises(SpilloverError, match="not a trained classifier"):
        load_model(f"hf:{tmp_path / 'headless'}")


def test_a_torchvision_model_takes_its_weights_preset(monkeypatch):
    stored = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: stored)
    model = load_model("torchvision:resnet18")
    assert (model.size, model.weights) == ((224, 224), "ResNet18_Weights.IMAGENET1K_V1")
    assert model.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert torch.equal(model.body.network.fc.weight, stored["fc.weight"])


def test_checkpoints_load_safely(tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    save_file(state, tmp_path / "a.safetensors")
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "b.pth")
    first, second = (load_model(f"test_resnet@{tmp_path / name}") for name in ("a.safetensors", "b.pth"))
    assert first(IMAGES).shape == (3, 3) and first.weights_hash() == second.weights_hash()

    torch.save(tiny.cnn(), tmp_path / "pickled.pth")
    (tmp_path / "page.pth").write_text("<html>404</html>")
    for name in ("pickled.pth", "page.pth"):
        with pytest.raises(SpilloverError, match="plain tensors"):
            load_model(f"test_resnet@{tmp_path / name}")


def test_a_factory_file_gives_the_same_model_each_time_and_spares_the_global_seed(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef make():\n    return torch.nn.Conv2d(3, 4, 32)\n")
    before = torch.get_rng_state()
    first, second = (load_model(f"{tmp_path / 'net.py'}:make") for _ in range(2))
    assert first.weights_hash() == second.weights_hash() and first(IMAGES).shape == (3, 4)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "form",
    [
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: {"hidden": -logits, "logits": logits},
        lambda logits: (logits, None),
        lambda logits: logits.softmax(1),
        lambda logits: logits[:, :, None, None],
        torch.squeeze,
    ],
)
def test_every_form_of_output_gives_the_same_attack(form):
    model, attack = tiny.cnn().double(), spillover.attack("mi", steps=2)
    expected = spillover.craft(attack, model, IMAGES, [0, 1, 2])
    assert torch.equal(spillover.craft(attack, tiny.Wrapped(model, after=form), IMAGES, [0, 1, 2]), expected)


@pytest.mark.parametrize("form", [lambda logit: logit, lambda logit: logit[:, 0], torch.sigmoid])
def test_a_one_output_head_has_two_classes(form):
    model = tiny.cnn(classes=1)
    torch.testing.assert_close(
        load_model(tiny.Wrapped(model, after=form))(IMAGES).softmax(1)[:, 1:], model(IMAGES).sigmoid()
    )


def test_a_model_that_returns_labels_is_not_mistaken_for_one_logit():
    model, labels = (
        tiny.Wrapped(tiny.cnn(), after=lambda logits: logits.argmax(1)),
        tiny.predicted(tiny.cnn(), IMAGES),
    )
    assert spillover.evaluate(model, IMAGES, IMAGES, labels).clean_correct == len(IMAGES)
    with pytest.raises(SpilloverError, match="not labels"):
        spillover.craft(spillover.attack("mi"), model, IMAGES, labels)


def test_a_background_class_is_dropped():
    model = tiny.cnn(classes=1001)
    assert torch.equal(load_model(model)(IMAGES), model(IMAGES)[:, 1:])


def test_each_model_resizes_and_normalises_for_itself():
    model, large = tiny.vit(), tiny.pictures(2, size=48)
    loaded = load_model(model, mean=(0.1, 0.2, 0.3), std=0.5, size=32)
    resized = F.interpolate(large, 32, mode="bilinear", antialias=True)
    torch.testing.assert_close(
        loaded(large), model((resized - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5)
    )
    assert spillover.craft(spillover.attack("fpr"), [loaded, loaded], large, [0, 1]).shape == large.shape


def test_a_factory_file_imports_its_neighbours(tmp_path):
    (tmp_path / "neighbouring_layers.py").write_text("from tiny import cnn")
    (tmp_path / "own.py").write_text("from neighbouring_layers import cnn")
    assert load_model(f"{tmp_path / 'own.py'}:cnn")(tiny.pictures(1)).shape == (1, 10)


class AttributeDict(dict):
    def __new__(cls, **settings):
        AttributeDict.was_built = True
        return super().__new__(cls)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, other: {
            "state_dict": prefixed("model.", state)
            | prefixed("ema.module.", other)
            | {"loss.weight": IMAGES},
            "hyper_parameters": AttributeDict(folder=Path("a")),
        },
        lambda state, other: {"state_dict_ema": other, "state_dict": state, "args": Namespace(rate=0.1)},
        lambda state, other: {
            "net": prefixed("module._orig_mod.", state),
            "acc": np.float64(9),
            "all": np.ones(2),
        },
        lambda state, other: {"model_ema": prefixed("module.", state) | {"n_averaged": torch.tensor(3)}},
        lambda state, other: {
            "checkpoint": {"weights": state, "optimizer": {"state": {0: {"step": IMAGES}}}}
        },
    ],
)
def test_a_training_checkpoint_gives_its_weights_and_builds_nothing_else(wrap, tmp_path):
    state, other = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))
    torch.save(wrap(state, other), tmp_path / "epoch=3.ckpt")
    AttributeDict.was_built = False
    loaded = load_model(f"test_resnet@{tmp_path / 'epoch=3.ckpt'}").body.network.state_dict()
    assert all(torch.equal(loaded[key], state[key]) for key in state) and not AttributeDict.was_built


def test_an_unclear_checkpoint_gets_its_reason(tmp_path):
    state, other = (timm.create_model("test_resnet").state_dict() for _ in range(2))
    for content, message in (
        (prefixed("net.", state) | {"head.weight": IMAGES}, "outside test_resnet.*head.weight"),
        (state | {"layer9.weight": IMAGES}, "differ in layer9.weight"),
        (tiny.cnn().state_dict(), "no weights of test_resnet"),
        ({"student": state, "teacher": other}, "several networks.*entry=teacher"),
    ):
        torch.save(content, file := tmp_path / "a.pt")
        with pytest.raises(SpilloverError, match=message):
            load_model(f"test_resnet@{file}")
    assert torch.equal(
        load_model(f"test_resnet@{file}(entry=teacher)").body.network.fc.weight, other["fc.weight"]
    )


def test_torchscript_is_refused_with_a_way_to_convert_it(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "model.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py", "version"):
            archive.writestr(f"model/{name}", "")
    with pytest.raises(SpilloverError, match=r"is TorchScript.*torch\.onnx\.export"):
        load_model(file)


def test_a_model_loads_with_a_mirrors_endless_timeout(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    first = load_model("resnet18.a1_in1k")
    # The hub's first request has a short timeout of its own, so only a later connection overflows.
    huggingface_hub.close_session()
    assert load_model("resnet18.a1_in1k").weights_hash() == first.weights_hash()


def test_timm_models_load_from_the_hub_and_from_a_folder(tmp_path):
    assert (
        load_model("hf-hub:timm/resnet18.a1_in1k").weights_hash()
        == load_model("resnet18.a1_in1k").weights_hash()
    )
    network = timm.create_model("test_resnet", num_classes=2)
    timm.models.save_for_hf(network, tmp_path, {"label_names": ["ant", "bee"]}, safe_serialization=True)
    loaded = load_model(tmp_path)
    assert loaded.class_names == ["ant", "bee"] and torch.equal(
        loaded.body.network.fc.weight, network.fc.weight
    )


def saved_vit(folder, **settings):
    config = transformers.ViTConfig(
        image_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        **settings,
    )
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        (
            "EfficientNet",
            {"size": {"height": 32, "width": 32}, "rescale_offset": True, "rescale_factor": 1 / 127.5},
        ),
        ("ViT", {"do_resize": False, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_preprocessing_is_what_the_processor_does(kind, settings, tmp_path):
    saved_vit(tmp_path)
    (processor := getattr(transformers, f"{kind}ImageProcessor")(**settings)).save_pretrained(tmp_path)
    expected = processor(list((255 * IMAGES).round().byte()), return_tensors="pt")["pixel_values"].float()
    torch.testing.assert_close(load_model(tmp_path).preprocess(IMAGES), expected, atol=1e-4, rtol=1e-4)


def test_a_hugging_face_folder_needs_no_processor_but_one_class_for_each_image(tmp_path):
    network = saved_vit(tmp_path)
    assert not load_model(tmp_path).states_input and load_model(tmp_path).size == (32, 32)
    torch.testing.assert_close(
        load_model(f"{tmp_path}(input=signed)")(IMAGES), network(2 * IMAGES - 1).logits
    )
    saved_vit(tmp_path, problem_type="multi_label_classification")
    with pytest.raises(SpilloverError, match="multi-label"):
        load_model(tmp_path)


def test_the_size_limit_holds_on_every_route(tmp_path):
    saved_vit(tmp_path)
    transformers.ViTImageProcessor(size={"height": 30000, "width": 30000}).save_pretrained(tmp_path)
    for load in (
        lambda: load_model("resnet18(size=30000)"),
        lambda: load_model("tiny:cnn(size=[8, 0])"),
        lambda: load_model(tiny.cnn(), size=30000),
        lambda: load_model(tmp_path),
        lambda: Intake.of("model", [1, 3, 30000, 30000], torch.float32),
    ):
        with pytest.raises(SpilloverError, match=f"between 1 and {MAX_SIDE}"):
            load()
