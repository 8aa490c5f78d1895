"""Every way in which users bring their images and labels."""

import json
import shutil

import datasets
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

import spillover
from spillover import SpilloverError
from spillover.core.class_names import Classes
from spillover.core.options import DataOptions
from spillover.data.class_names import resolve
from spillover.data.images import Framing
from spillover.data.sources import open_dataset
from spillover.store.run_folder import RunFolder

IMAGENET, PETS, NAMELESS = (
    Classes("net", 1000, None),
    Classes("pets", 3, ["Dog", "Guinea pig", "Cat"]),
    Classes("own", 2, None),
)
TENCH, GOLDFISH, TABBY = "n01440764", "n01443537", "n02123045"


def lay_out(folder, images, tables=()):
    for name in images.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name, "PNG")
    for name, text in dict(tables).items():
        (folder / name).write_text(text)
    return folder


def labels(data, classes=IMAGENET, **options):
    return [item.label for item in resolve(open_dataset(data, DataOptions(**options)), classes).items]


@pytest.mark.parametrize(
    ("images", "tables", "classes", "expected"),
    [
        ("a.JPEG b.JPEG", {"val_rs.csv": "filename,label\na.JPEG,1\nb.JPEG,282\n"}, IMAGENET, [0, 281]),
        ("val/a.JPEG val/b.JPEG", {"val.txt": "a.JPEG 0\r\n\r\nb.JPEG  281\r\n"}, IMAGENET, [0, 281]),
        (
            "ILSVRC/val/a.JPEG ILSVRC/val/b.JPEG",
            {
                "LOC_val_solution.csv": f"ImageId,PredictionString\na,{TENCH} 1 2 3 4 \n"
                f"b,{TABBY} 5 6 7 8 {TENCH} 1 1 2 2\n"
            },
            IMAGENET,
            [0, 281],
        ),
        (f"val/{GOLDFISH}/a.JPEG val/{TABBY}/a.JPEG", {}, IMAGENET, [1, 281]),
        (f"{TABBY}/images/a.JPEG {GOLDFISH}/images/a.JPEG", {}, IMAGENET, [1, 281]),
        (f"{TABBY}/a.JPEG", {}, IMAGENET, [281]),
        (f"{GOLDFISH}_7.png {TABBY}_ILSVRC_1.png", {}, IMAGENET, [1, 281]),
        ("Great_White_Shark/a.png tabby-cat/a.png", {}, IMAGENET, [2, 281]),
        ("cat/a.png cat/b.png guinea_pig/a.png", {}, PETS, [2, 1, 2]),
        ("cafe\u0301.png", {"labels.csv": "filename,label\ncaf\u00e9.png,2.810000e+02\n"}, IMAGENET, [281]),
        ("10/a.png 2/a.png", {}, IMAGENET, [10, 2]),
        ("ant/a.png bee/a.png", {}, NAMELESS, [0, 1]),
        ("monday/a.png tuesday/a.png", {}, IMAGENET, [None, None]),
        ("a.png b.png", {"labels.csv": "filename,label\na.png,cat\nb.png,Dog\n"}, PETS, [2, 0]),
        ("a.png b.png", {"metadata.csv": "file_name,label\na.png,tench\nb.png,5\n"}, IMAGENET, [0, 5]),
        ("a.png", {"metadata.jsonl": '{"file_name": "a.png", "label": 7}\n'}, IMAGENET, [7]),
    ],
)
def test_layouts(images, tables, classes, expected, tmp_path):
    assert labels(lay_out(tmp_path, images, tables), classes) == expected


@pytest.mark.parametrize(
    ("images", "tables", "classes", "message"),
    [
        (
            "cat/a.png dgo/a.png fish/a.png",
            {},
            PETS,
            "no class 'dgo'. Did you mean 'dog'.\n.*no class 'fish'",
        ),
        ("cat/a.png stray.png", {}, PETS, "none for stray.png"),
        ("train/cat/a.png test/cat/a.png", {}, PETS, "splits test, train"),
        ("cat/a.png", {}, Classes("twins", 2, ["cat", "Cat"]), "could be class 0 or 1"),
        ("a.png", {"labels.csv": "filename,label\na.png,cat\n"}, NAMELESS, "no names for them"),
        ("x/a.png y/a.png", {"val.txt": "a.png 1\n"}, IMAGENET, "could be x/a.png or y/a.png"),
        ("a.png", {"labels.xlsx": "PK"}, IMAGENET, "as 'CSV UTF-8'"),
        ("a.png", {"notes.csv": "when,where\n"}, IMAGENET, "ignore_labels=True"),
    ],
)
def test_an_unclear_layout_gets_its_reason(images, tables, classes, message, tmp_path):
    with pytest.raises(SpilloverError, match=message):
        labels(lay_out(tmp_path, images, tables), classes)
    assert set(labels(tmp_path, classes, ignore_labels=True)) == {None}


def test_a_limit_keeps_the_whole_datas_class_order(tmp_path):
    lay_out(tmp_path, "a.png b.png", {"labels.csv": "filename,label\na.png,bee\nb.png,ant\n"})
    assert labels(tmp_path, NAMELESS, limit=1) == [1]


def test_an_image_folder_of_some_classes_is_renumbered(tmp_path):
    assert labels(ImageFolder(lay_out(tmp_path, f"{GOLDFISH}/a.png {TABBY}/a.png"))) == [1, 281]


def table_of(data):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(10)})
    images = [{"bytes": file.read_bytes(), "path": None} for file in sorted(data.glob("images/*"))]
    return datasets.Dataset.from_dict({"image": images, "label": list(range(1, 9))}, features)


def as_parquet(data, folder):
    for index in range(2):
        table_of(data).shard(2, index).to_parquet(folder / f"data/test-{index}.parquet", batch_size=3)
    return folder


def as_saved_dataset(data, folder):
    table_of(data).save_to_disk(folder)
    return folder


def as_tensors(data, _=None):
    return Framing((32, 32)).read_all(sorted(data.glob("images/*"))), torch.arange(1, 9)


def as_class_folders(data, folder):
    for number in range(1, 9):
        (folder / str(number)).mkdir(parents=True)
        shutil.copy(data / f"images/{number}.png", folder / str(number))
    return folder


@pytest.mark.parametrize(
    "convert",
    [
        as_parquet,
        as_saved_dataset,
        as_tensors,
        as_class_folders,
        lambda data, _: table_of(data),
        lambda data, _: TensorDataset(*as_tensors(data)),
        lambda data, _: DataLoader(TensorDataset(*as_tensors(data)), 3),
        lambda data, _: ((np.array(Image.open(data / f"images/{n}.png")), n) for n in range(1, 9)),
    ],
)
def test_every_container_gives_the_same_run(convert, data, tmp_path):
    converted, state, runs = convert(data, tmp_path / "converted"), torch.get_rng_state(), []
    for source, out in ((data, tmp_path / "first"), (converted, tmp_path / "second")):
        spillover.run(source, tiny.Brightness(), spillover.attack("pgd"), out=out)
        runs.append(
            [(each.label, (out / each.adversarial).read_bytes()) for each in RunFolder(out).read_samples()]
        )
    assert runs[0] == runs[1] and torch.equal(torch.get_rng_state(), state)


def test_a_damaged_table_and_a_normalised_loader_are_refused(tmp_path):
    (tmp_path / "data.parquet").write_text("<html>Not found</html>")
    with pytest.raises(SpilloverError, match="cannot be read as a table"):
        open_dataset(tmp_path)
    with pytest.raises(SpilloverError, match="unnormalised"):
        open_dataset(DataLoader(TensorDataset(4 * tiny.pictures(2) - 2)))


@tiny.seeded
def fixed(channels, height, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * height * width, 10))


@pytest.mark.parametrize(
    ("mode", "shape", "size"),
    [("L", (1, 28, 28), None), ("RGB", (3, 32, 48), None), ("RGB", (1, 20, 30), (20, 30))],
)
def test_grey_small_and_non_square_models(mode, shape, size, tmp_path):
    Image.new(mode, (500, 400) if size else shape[:0:-1], "grey").save(tmp_path / "a.png")
    victims = [spillover.load_model(fixed(4 - shape[0], *shape[1:]), name="other channels"), fixed(*shape)]
    attack = spillover.attack("di+ti")
    summary = spillover.run(
        tmp_path, fixed(*shape), attack, victims, out=tmp_path / "run", size=size, defense="jpeg"
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["data"]["shape"] == list(shape)
    assert len(summary["victims"]) == 4 and summary["victims"][2]["clean_correct"] == 1


def test_all_problems_are_reported_at_once(command, data):
    (data / "images/2.png").unlink()
    (data / "images/3.png").write_text("<html>")
    models = "--surrogate", "resnet5O", "--victim", "tiny:cn", "--defense", "jpg"
    status, _, error = command("run", data, *models, "--attack", "mi", "--out", data)
    expected = ("not a run folder", "'jpeg'", "2.png", "3.png is not an image", "resnet5O", "'cnn'")
    assert status == 2 and all(text in error for text in expected)

    models = "--surrogate", "tiny:cnn", "--victim", "tiny:three_classes"
    error = command("run", data, *models, "--attack", "mi", "--out", data / "run")[2]
    assert all(text in error for text in ("--skip-bad", "near chance", "has 3 classes"))


@pytest.mark.parametrize(
    ("images", "tables", "expected"),
    [
        ("train/a.jpg train/b.jpg test/c.jpg", {"labels.csv": "id,breed\na,cat\nb,dog\n"}, [2, 0]),
        (
            "train_images/0.png train_images/1.png test_images/0.png",
            {
                "train.csv": ",id_code,diagnosis,age\n0,1,2,50\n1,0,0,60\n",
                "test.csv": "id_code\n0\n",
                "sample_submission.csv": "id_code,diagnosis\n0,0\n",
            },
            [2, 0],
        ),
        ("a.png b.png", {"t.csv": "Pets\n\nImage;Dog;Cat;Age\na;;1.0e+00;7\nb;1;0;9\n"}, [2, 0]),
        ("a.png b.png", {"t.csv": "id,has_fur\na.png,1\nb.png,0\n"}, [1, 0]),
        ("cat/a.png dog/b.png", {"cameras.csv": "camera,lens\nA,35\n", "costs.xlsx": "PK"}, [2, 0]),
        ("cat/a.png dog/b.png", {"metadata.csv": "file_name,owner\ncat/a.png,1\ndog/b.png,1\n"}, [2, 0]),
    ],
)
def test_competition_tables_and_stray_ones(images, tables, expected, tmp_path):
    assert labels(lay_out(tmp_path, images, tables), PETS) == expected


@pytest.mark.parametrize(
    ("images", "tables", "message"),
    [
        ("Training/cat/a.png Testing/cat/a.png", {}, "splits Testing, Training.*Testing"),
        ("x/seg_train/cat/a.png x/seg_test/cat/a.png", {}, "splits x/seg_test, x/seg_train"),
        ("TrainSet/a.png val2017/a.png", {}, "splits"),
        ("train/cat/a.png train/dog/a.png extra/a.png", {}, "splits extra, train"),
        ("a.png", {"t.csv": "image,cat,dog\na,1,1\n"}, "multi-label"),
        ("a.png", {"t.csv": "image,breed,species\na,1,1\n"}, "breed or species"),
        ("", {"images.zip": "PK"}, "Unpack"),
    ],
)
def test_splits_and_unclear_tables_get_the_next_step(images, tables, message, tmp_path):
    with pytest.raises(SpilloverError, match=message):
        labels(lay_out(tmp_path, images, tables), NAMELESS)


def test_classes_may_be_named_like_splits_or_with_decomposed_accents(tmp_path):
    classes = Classes("net", 4, ["train", "test tube", "caf\u00e9", "the\u0301"])
    lay_out(tmp_path, "cafe\u0301/a.png test_tube/a.png th\u00e9/a.png train/a.png")
    assert labels(tmp_path, classes) == [2, 1, 3, 0]
