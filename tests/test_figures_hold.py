"""A figure follows from the pictures, their labels and the models, and no file of the user's is lost."""

import json
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from helpers import contents
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import spillover
from spillover import SpilloverError

NAMES = list("abcdefghij")


@pytest.fixture(scope="module")
def figures(class_folders, tmp_path_factory):
    pictures = [
        (Image.open(file), NAMES.index(file.parent.name)) for file in sorted(class_folders.glob("*/*"))[::4]
    ]

    @cache
    def of(shuffle=0, copies=0, suffix="png", has_table=False, batch_size=None):
        root, stream = tmp_path_factory.mktemp("figures"), np.random.default_rng(shuffle)
        rows = [pictures[row % len(pictures)] for row in stream.permutation(len(pictures) + copies)]
        names = [
            f"{'all' if has_table else NAMES[label]}/{number}.{suffix}"
            for number, (_, label) in enumerate(rows)
        ]
        for name, (picture, _) in zip(names, rows, strict=True):
            (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            picture.save(root / "data" / name, lossless=True)
        if has_table:
            table = "".join(f"{name},{label}\n" for name, (_, label) in zip(names, rows, strict=True))
            (root / "data/labels.csv").write_text("filename,label\n" + table)
        options = {
            "surrogate": "tiny:dimmer",
            "steps": 2,
            "limit": 20,
            "queries": 12,
            "batch_size": batch_size,
        }
        result = spillover.audit(root / "data", "tiny:Brightness", out=root / "audit", eps="8/255", **options)
        return result["budgets"], result["classes"], sorted(contents(root / "audit/adversarial").values())

    return of


@settings(max_examples=5)
@given(
    st.integers(1, 99),
    st.integers(0, 40),
    st.sampled_from(["png", "bmp", "tif", "webp"]),
    st.booleans(),
    st.integers(1, 9),
)
def test_an_audit_ignores_order_names_copies_format_layout_and_batch_size(
    figures, shuffle, copies, suffix, has_table, batch_size
):
    assert 0 < figures()[0][-1]["success"] < 1
    assert figures(shuffle, copies, suffix, has_table, batch_size)[:2] == figures()[:2]


def test_a_few_images_of_another_size_do_not_change_the_size(class_folders, tmp_path):
    folder = shutil.copytree(class_folders, tmp_path / "images")
    for file in sorted(folder.glob("*/*"))[::9]:
        Image.open(file).resize((50, 70)).save(file)
    spillover.run(folder, "tiny:dimmer", "fgsm", out=tmp_path / "run", limit=40)
    assert json.loads((tmp_path / "run/run.json").read_text())["data"]["shape"] == [3, 32, 32]


def test_copies_count_once_and_conflicts_are_named(class_folders, command, tmp_path):
    folder = shutil.copytree(class_folders, tmp_path / "images")
    for name in ("a/again.png", "a/more.png"):
        shutil.copy(folder / "a/0.png", folder / name)
    shutil.copy(folder / "b/1.png", folder / "c/misfiled.png")
    models = "--surrogate", "tiny:dimmer", "--attack", "fgsm"
    printed = command("run", folder, *models, "--victim", "tiny:Brightness", "--out", tmp_path / "run")[1]
    assert (
        "120/121" in printed
        and "2 images are duplicates" in printed
        and "b/1.png and c/misfiled.png" in printed
    )
    printed = command(
        "audit", folder, *models, "--model", "tiny:Brightness", "--queries", 5, "--out", tmp_path / "audit"
    )[1]
    assert (
        "/119" in printed and "2 images are duplicates" in printed and "b/1.png and c/misfiled.png" in printed
    )


def test_a_victim_that_gives_one_class_is_refused(class_folders, tmp_path):
    spillover.run(class_folders, "tiny:dimmer", "fgsm", out=tmp_path / "run", limit=30)
    with pytest.raises(SpilloverError, match="every image the same class"):
        spillover.evaluate_run(tmp_path / "run", lambda images: [3] * len(images))


@pytest.mark.parametrize("gives_labels", [False, True])
def test_classes_are_matched_by_name(gives_labels, class_folders, tmp_path):
    def named(model, names):
        return spillover.load_model(model, class_names=names, name="".join(names))

    rolled = tiny.Wrapped(tiny.Brightness(), after=lambda logits: logits.roll(1, 1))
    other = named((lambda images: rolled(images).argmax(1)) if gives_labels else rolled, ["J", *NAMES[:-1]])
    surrogates = [named(tiny.dimmer(), NAMES)] + [other] * (not gives_labels)
    victims = [named(tiny.Brightness(), NAMES), other]
    plain, matched = spillover.run(class_folders, surrogates, "mi", victims, out=tmp_path / "run", limit=20)[
        "victims"
    ]
    assert matched["clean_correct"] == 20 and matched["fooled"] == plain["fooled"] > 10
    with pytest.raises(SpilloverError, match="another order"):
        spillover.evaluate_run(tmp_path / "run", named(rolled, ["other", *NAMES[:-1]]))


def test_a_background_answer_is_wrong():
    def scores(images):
        is_bright = (images.mean((1, 2, 3)) > 0.5).float()
        return torch.nn.functional.pad(torch.stack([4 * is_bright, 2 + 0 * is_bright], 1), (0, 999))

    dark = torch.zeros(2, 3, 8, 8)
    assert spillover.evaluate(scores, dark, dark + 1, [0, 0]).fooled == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_images_get_the_whole_budget(dtype):
    images = (60 + 130 * tiny.pictures(2)).round() / 255
    assert torch.equal(
        *(spillover.craft("mi", "tiny:cnn", each, [0, 1]) for each in (images, images.to(dtype)))
    )


def test_a_budget_between_two_levels_says_what_was_spent(data, command, tmp_path):
    printed = command("craft", data, "--surrogate", "tiny:dimmer", "--eps", 0.031, "--out", tmp_path / "run")[
        1
    ]
    assert "the largest change is 7/255" in printed
    assert json.loads((tmp_path / "run/summary.json").read_text())["measured_eps"] == 7 / 255


@dataclass(frozen=True)
class Speckle:
    copies: int = 1

    def __call__(self, images, copy, batch):
        return images * (torch.rand(images.shape) - 0.5)


def test_a_part_that_draws_from_torch_follows_the_seed():
    attack = replace(spillover.attack("mi"), transforms=(Speckle(),))
    first, _, again, other = (
        spillover.craft(attack, "tiny:cnn", tiny.pictures(1), [0], seed=seed) if seed else torch.rand(1)
        for seed in (1, None, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("name", ["labels.csv", "notes.md", "paper.tex", "index.html", "photo.png"])
def test_only_a_commands_own_result_is_overwritten(name, data, tmp_path):
    def write():
        if name.endswith("png"):
            return spillover.explain(data / "images/1.png", "tiny:cnn", out=tmp_path / name)
        return spillover.report(Path(__file__).parent / "formats/run-1", out=tmp_path / name)

    write()
    write()
    (tmp_path / name).write_text("filename,label\n")
    with pytest.raises(SpilloverError, match="not an earlier result"):
        write()
    assert (tmp_path / name).read_text() == "filename,label\n"


def test_reproducing_one_row_keeps_the_others_while_they_mean_the_same(data, tmp_path):
    grid = """format_version = 1
    title = "Two"
    columns = [{ name = "Plain", victims = ["tiny:Brightness"] }]
    rows = [
      { surrogates = ["tiny:dimmer"], name = "first", attacks = ["mi"] },
      { surrogates = ["tiny:dimmer"], name = "second", attacks = ["fgsm"] },
    ]"""

    def rows(text, only):
        (tmp_path / "grid.toml").write_text(text)
        spillover.reproduce(tmp_path / "grid.toml", data, out=tmp_path / "out", only=only)
        return [
            row["label"].split()[1] for row in json.loads((tmp_path / "out/grid.json").read_text())["rows"]
        ]

    assert rows(grid, "*second") == ["second"] and rows(grid, "*first") == ["first", "second"]
    assert rows(grid.replace("fgsm", "pgd"), "*first") == ["first"]
