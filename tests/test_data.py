import numpy as np
import pytest
import torch
from PIL import Image

from spillover import SpilloverError
from spillover.core.options import DataOptions
from spillover.data.images import Framing
from spillover.data.sources import open_dataset

EXPECTED = [("1.png", 1), ("2.png", 2)]


def labelled(folder):
    return [(item.path.name, item.label) for item in open_dataset(folder).items]


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,label\r\n1.png,1\r\n2.png,2\r\n",
        "Filename;Label\n1.png;1\n\n;\n2.png;2,0\n",
        "My labels\n\nlabel\tFile Name\n1\t1.png\n2.0\t2.png",
        '"filename", "label",,\n"images/1.png", 1,,\n./2.png , 2\n1,1\n',
    ],
)
def test_label_files_as_people_save_them(text, data):
    (data / "labels.csv").write_bytes(text.encode())
    assert labelled(data) == EXPECTED


def test_the_nips_layout_counts_from_one(data):
    (data / "labels.csv").unlink()
    (data / "images.csv").write_text("ImageId,URL,TrueLabel,TargetClass,,\n1,x,2,5,,\n2,x,3,6,,\n")
    assert labelled(data) == EXPECTED
    assert [item.target for item in open_dataset(data).items] == [4, 5]
    assert [item.label for item in open_dataset(data, DataOptions(label_base=0)).items] == [2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"filename,label\n1.png,1\n2.png,2\n1.png,3\n", "different labels on lines 2 and 4"),
        (b"filename,label\n1.png,-1\n2.png,\n", "line 2: '-1' is not a class number.\n.*line 3 has no label"),
        (b"filename,label\n1.png,1.000\n", "line 2"),
        (b"filename,label\n1.png,1,5\n", "more values"),
        (b"filename,label\n", "lists no images"),
        (b"picture,width,height\n1.png,32,32\n", "needs the columns"),
        ("filename,label\n1.png,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_label_file_gets_its_reason(content, message, data):
    (data / "labels.csv").write_bytes(content)
    with pytest.raises(SpilloverError, match=message):
        open_dataset(data)


def test_a_plain_folder_finds_every_picture_and_nothing_else(tmp_path):
    for name in ("a.PNG", "b.webp", "deep/c.jpeg", ".hidden.png", "old-run/clean/d.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    (tmp_path / "old-run/run.json").touch()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert sorted(item.source for item in open_dataset(tmp_path).items) == ["a.PNG", "b.webp", "deep/c.jpeg"]


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    grey = (np.arange(48).reshape(6, 8) * 5).astype(np.uint8)
    plain, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    plain.save(tmp_path / "grey.png")
    plain.convert("P").save(tmp_path / "palette.png")
    plain.convert("RGB").convert("CMYK").save(tmp_path / "cmyk.tiff")
    plain.rotate(90, expand=True).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([0 * grey, 255 - grey])).save(tmp_path / "alpha.png")
    for file in tmp_path.iterdir():
        assert torch.equal(Framing((6, 8)).read(file), torch.tensor(grey).expand(3, 6, 8) / 255), file.name


def test_crop_keeps_the_centre_and_squash_keeps_everything(tmp_path):
    picture = Image.new("RGB", (300, 100))
    picture.paste("white", (100, 0, 200, 100))
    picture.save(tmp_path / "wide.png")
    assert Framing((30, 30), resize="crop").read(tmp_path / "wide.png").min() == 1
    assert Framing((30, 30)).read(tmp_path / "wide.png").mean() == pytest.approx(1 / 3, abs=0.01)
