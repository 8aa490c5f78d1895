"""Images that another tool made, scored on equal terms."""

import csv
import io
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import contents, levels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import spillover
from spillover.data.dataset import Item
from spillover.data.pairing import paired
from spillover.reporting.commands import command as command_of
from spillover.store.results import Results


@pytest.fixture
def made(data, tmp_path):
    """Write what a tool would: each clean image, as it `sees` it, brighter by some levels."""

    def write(by=16, sees=lambda picture: picture, name="{}.png"):
        for file in (data / "images").iterdir():
            (path := tmp_path / "theirs" / name.format(file.stem)).parent.mkdir(parents=True, exist_ok=True)
            values = (np.asarray(sees(Image.open(file))).astype(int) + by).clip(0, 255)
            if path.suffix == ".npy":
                np.save(path, (values / 255).transpose(2, 0, 1).astype(np.float32))
            else:
                Image.fromarray(values.astype(np.uint8)).save(path)
        return tmp_path / "theirs"

    return write


def scored(folder, data, **options):
    return spillover.evaluate_images(folder, data, "tiny:Brightness", out=folder.with_name("run"), **options)


def test_our_own_images_score_as_they_did_and_the_folder_is_an_ordinary_run(data, command, tmp_path):
    ours = spillover.run(data, "tiny:dimmer", "pgd", "tiny:Brightness", out=tmp_path / "ours", eps="8/255")
    (tmp_path / "theirs").mkdir()
    for sample in Results.open(tmp_path / "ours").samples:
        Image.open(tmp_path / "ours" / sample.adversarial).save(
            tmp_path / "theirs" / f"{Path(sample.source).stem}.bmp"
        )
    job = "evaluate", tmp_path / "theirs", "--clean", data, "--victim", "tiny:Brightness", "--eps", "8/255"
    status, printed, _ = command(*job, "--surrogate", "tiny:dimmer", "--out", tmp_path / "run")

    theirs = Results.open(tmp_path / "run")
    assert status == 0 and "Warning" not in printed and theirs.summary["measured_eps"] == 8 / 255
    assert theirs.summary["victims"] == ours["victims"] and theirs.summary["gradients_per_image"] is None
    assert "(surrogate: not black-box)" in command("evaluate", tmp_path / "run", "--victim", "tiny:dimmer")[1]
    spillover.report([tmp_path / "ours", tmp_path / "run"], out=tmp_path / "both.csv")
    assert list(csv.DictReader((tmp_path / "both.csv").read_text().splitlines()))[1]["difference"] == "0.0"
    assert command(*shlex.split(command_of(theirs))[1:-1], tmp_path / "again")[0] == 0
    assert contents(tmp_path / "again/adversarial") == contents(tmp_path / "ours/adversarial")


def plain_resize(picture):
    values = F.interpolate(transforms.ToTensor()(picture)[None], 24, mode="bilinear")[0]
    return (255 * values).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("sees", "name", "note"),
    [
        (lambda picture: picture.resize((24, 24)), "{}.png", "a bicubic resize:"),
        (transforms.Resize((43, 43)), "images/{}.JPEG.png", "a bilinear resize:"),
        (transforms.Compose([transforms.Resize(24), transforms.CenterCrop(21)]), "{}.tif", "crop of 87.5%"),
        (plain_resize, "{}.png", "a plain bilinear resize:"),
        (lambda picture: picture.convert("L"), "{}.png", ""),
        (lambda picture: picture, "{}.npy", ""),
    ],
)
def test_the_true_budget_is_found_however_the_tool_read_and_wrote(sees, name, note, made, data, tmp_path):
    summary = scored(made(15, sees, name), data)
    assert round(255 * summary["measured_eps"]) in ((15, 16) if sees is plain_resize else (15,))
    assert not summary["warnings"] and summary["victims"][0]["fooled"] == 8
    assert note in " ".join(Results.open(tmp_path / "run").record["notes"])


def test_images_of_many_sizes_are_measured_at_their_own(made, data, tmp_path):
    Image.open(data / "images/3.png").resize((50, 40)).save(data / "images/3.png")
    assert scored(made(), data)["measured_eps"] == 16 / 255
    assert "differ in size" in Results.open(tmp_path / "run").record["notes"][0]


@pytest.mark.parametrize("options", [{}, {"norm": "l2", "eps": 3.5}])
def test_an_image_outside_the_budget_is_flagged_everywhere_or_clipped(options, made, data, tmp_path):
    theirs = made()
    Image.fromarray((levels(data / "images/3.png") + 40).astype(np.uint8)).save(theirs / "3.png")
    summary = scored(theirs, data, **options)

    assert summary["measured_eps"] == pytest.approx(40 / 255 * (3072**0.5 if options else 1))
    assert summary["over_budget"] == [2] and "3.png" in summary["warnings"][0]["text"]
    assert "no fair result" in (tmp_path / "run/report.html").read_text()
    for kind in ("md", "tex", "csv"):
        spillover.report(tmp_path / "run", out=tmp_path / f"table.{kind}")
        assert ("EXCEEDED" if kind != "csv" else "outside the budget") in (
            tmp_path / f"table.{kind}"
        ).read_text()
    with pytest.raises(spillover.SpilloverError, match="clipped was False"):
        scored(theirs, data, clip=True, **options)
    shutil.rmtree(tmp_path / "run")
    fair = scored(theirs, data, clip=True, **options)
    run = Results.open(tmp_path / "run")
    change = (
        torch.tensor(levels(run.folder.path / run.samples[2].adversarial) - levels(data / "images/3.png"))
        / 255
    )
    assert (
        not fair["warnings"] and 0.9 * run.eps < change.norm(2 if options else torch.inf) < 1.0001 * run.eps
    )
    assert fair["measured_eps"] <= run.eps


def test_jpeg_truncation_leftovers_and_gaps_are_each_pointed_out(made, data, command, tmp_path):
    theirs = made(17)
    job = "evaluate", theirs, "--clean", data, "--victim", "tiny:labeller", "--out"
    assert "truncates to 8 bits" in command(*job, tmp_path / "first")[1]
    (theirs / "1.png").rename(theirs / "other.png")
    shutil.copy(data / "images/2.png", theirs)
    Image.open(theirs / "3.png").save(packed := io.BytesIO(), "JPEG")
    (theirs / "3.png").write_bytes(packed.getvalue())
    assert "imported.hash was" in command(*job, tmp_path / "first", "--subset")[2]
    printed = command(*job, tmp_path / "second", "--subset")[1]
    for words in (
        "7 images",
        "match no clean image",
        "were not changed at all: 2.png",
        "JPEG",
        "not counted: 1.png",
    ):
        assert words in printed


@pytest.mark.parametrize(
    ("spoil", "more", "cause"),
    [
        (lambda theirs: (theirs / "4.png").unlink(), "", "lacks 1 of the 8 clean images: 4.png"),
        (lambda theirs: shutil.copy(theirs / "4.png", theirs / "4.jpg"), "", "all stand for 4.png"),
        (lambda theirs: (theirs / "4.png").write_text("no"), "", "4.png is not an image"),
        (
            lambda theirs: [each.rename(theirs / f"adv_{each.name}") for each in [*theirs.iterdir()]],
            "",
            "adv_1.png",
        ),
        (
            lambda theirs: shutil.copytree(theirs.parent / "data/images", theirs, dirs_exist_ok=True),
            "",
            "look robust",
        ),
        (None, "--targeted", "targets that the tool aimed at"),
        (None, "--label-base 1", "With --label-base 0"),
        (None, "--victim tiny:three_classes", "has 3 classes"),
    ],
)
def test_a_set_that_cannot_be_scored_fairly_is_refused(spoil, more, cause, made, data, command, tmp_path):
    theirs = made()
    if spoil:
        spoil(theirs)
    job = "evaluate", theirs, "--clean", data, "--victim", "tiny:Brightness", "--out", tmp_path / "run"
    status, _, message = command(*job, *more.split())
    assert status == 2 and cause in message and not (tmp_path / "run").exists()


def test_targets_come_from_the_label_file(made, data):
    rows = "".join(f"{n}.png,{n},{n + 1 if n < 4 else 0}\n" for n in range(1, 9))
    (data / "labels.csv").write_text(f"filename,label,targeted_label\n{rows}")
    assert scored(made(), data, targeted=True)["victims"][0]["fooled"] == 3


def test_the_two_forms_of_the_command_are_told_apart(made, data, command):
    job = "evaluate", made(), "--victim", "tiny:Brightness"
    assert "give --out" in command(*job, "--clean", data)[2]
    assert "take --eps. For those, give --clean" in command(*job, "--eps", "8/255")[2]


NAMES = st.tuples(st.sampled_from(["cat", "dog", "é"]), st.sampled_from(["1", "2", "a.b", "é"]))


@given(st.lists(NAMES, min_size=1, unique=True), st.sampled_from(["", "out/"]), st.booleans())
def test_files_pair_by_name_and_then_by_folder_or_not_at_all(names, above, is_flat):
    clean = [Item(f"val/{folder}/{stem}.JPEG", None) for folder, stem in names]
    written = [
        f"{above}{f'{folder}/' * (not is_flat)}{stem}.png".replace("é", "e\u0301") for folder, stem in names
    ]
    made = [Item(name, None) for name in dict.fromkeys(written)]
    if len(made) < len(clean):
        with pytest.raises(spillover.SpilloverError, match="could be made from any of"):
            paired(made, clean)
    else:
        assert paired(made[::-1], clean) == ({a.source: b for a, b in zip(clean, made, strict=True)}, [])
