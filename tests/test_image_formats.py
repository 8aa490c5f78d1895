"""Deep images, other formats, arrays, and files that are not whole."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pyarrow
import pyarrow.feather
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

from spillover import SpilloverError
from spillover.core.errors import Problems
from spillover.core.progress import SILENT
from spillover.core.team import ALONE
from spillover.data.images import open_picture, verify
from spillover.data.sources import open_dataset

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOURS = np.dstack([LEVELS, LEVELS.T, 255 - LEVELS])


def checked(data):
    problems = Problems()
    dataset = open_dataset(data).verified(False, problems, SILENT, ALONE)
    problems.raise_any()
    return dataset


def seen(data):
    dataset = checked(data)
    return np.stack([np.asarray(open_picture(item.path)) for item in dataset.items]).astype(int)


def png(header, rows):
    chunks = (b"IHDR" + struct.pack(">IIBB3x", *header), b"IDAT" + zlib.compress(rows), b"IEND")
    framed = ((len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encoded(pixels, kind, **options):
    Image.fromarray(pixels).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


@pytest.mark.parametrize("container", ["tiff", "npz", "array", "examples"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("uint16", 0, 4095),
        ("uint16", 0, 65535),
        ("uint16", 30000, 31020),
        ("int32", 0, 255),
        ("uint32", 0, 2**32 - 1),
        ("int8", -128, 127),
        ("int16", -1000, 3000),
        ("float32", 0, 1),
        ("float32", 0, 255),
        ("float32", -1000, 3000),
    ],
)
def test_deep_images_share_one_range(container, dtype, low, high, tmp_path):
    images = (low + (high - low) * np.stack([RAMP, RAMP / 4])).astype(dtype)
    for index, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{index}.tif", image)
    np.savez(tmp_path / "all.npz", images)
    data = {"tiff": tmp_path, "npz": tmp_path / "all.npz", "array": images, "examples": list(images)}[
        container
    ]
    if container == "examples" and dtype == "float32" and high > 1:
        with pytest.raises(SpilloverError, match=r"\[0, 1\]"):
            seen(data)
    else:
        assert np.abs(seen(data) - [LEVELS, LEVELS / 4]).max() <= 1


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_keeps_its_low_bits(white, tmp_path):
    values = (COLOURS / 255 * white).round().astype(np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    (tmp_path / "a.png").write_bytes(png((16, 16, 16, 2), rows))
    tifffile.imwrite(tmp_path / "b.tif", values)
    tifffile.imwrite(tmp_path / "c.tif", values, compression="zlib", byteorder=">")
    assert (seen(tmp_path) == COLOURS).all()


def test_the_range_is_noted_and_mixed_depths_are_named(tmp_path):
    for name in ("a.png", "b.png"):
        Image.fromarray((4095 * RAMP).astype(np.uint16)).save(tmp_path / name)
    assert "0 to 4095" in checked(tmp_path).notes[0]
    Image.fromarray((65000 * RAMP).astype(np.uint16)).save(tmp_path / "c.png")
    with pytest.raises(SpilloverError, match=r"c.png needs, a.png, b.png would be almost black"):
        checked(tmp_path)


@pytest.mark.parametrize(
    ("name", "values", "colours", "tags", "expected"),
    [
        ("a.dcm", (4095 * RAMP).astype("u2"), "MONOCHROME2", {}, LEVELS),
        ("IM0001", (4095 * RAMP).astype("u2"), "MONOCHROME1", {}, 255 - LEVELS),
        ("a.dcm", COLOURS, "RGB", {}, COLOURS),
        (
            "a.dcm",
            LEVELS.astype("i2") * 2 + 896,
            "MONOCHROME2",
            {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 0, "WindowWidth": 256},
            np.minimum(2 * LEVELS.astype(int), 255),
        ),
    ],
)
def test_dicom_is_read_as_a_viewer_shows_it(name, values, colours, tags, expected, tmp_path):
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, colours, 8 * values.itemsize)
    scan.update(tags)
    scan.save_as(tmp_path / name, enforce_file_format=True)
    assert np.abs(seen(tmp_path) - expected).max() <= 1


def test_heic_is_read_and_other_formats_are_counted(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), (200, 90, 40))).save(tmp_path / "a.HEIC")
    for name in ("b.cr2", "c.cr2", "d.nii", "README.md"):
        (tmp_path / name).write_bytes(b"\0")
    assert np.abs(seen(tmp_path) - (200, 90, 40)).max() < 5
    assert checked(tmp_path).notes[0].endswith("2 .cr2, 1 .nii (b.cr2, c.cr2, d.nii).")
    (tmp_path / "a.HEIC").unlink()
    with pytest.raises(SpilloverError, match=r"only 2 .cr2"):
        checked(tmp_path)


def test_arrays_and_arrow_files_give_the_same_images_and_labels(tmp_path):
    images, labels = np.stack([COLOURS, 255 - COLOURS]), np.array([2, 0])
    np.savez(tmp_path / "a.npz", x=images.transpose(0, 3, 1, 2) / 255, y=np.eye(3)[labels])
    np.savez(tmp_path / "b.npz", images, labels[:, None])
    (tmp_path / "pair").mkdir()
    np.save(tmp_path / "pair/X_test.npy", images)
    np.save(tmp_path / "pair/y_test.npy", labels)
    table = pyarrow.table({"image": [encoded(each, "PNG") for each in images], "label": labels})
    pyarrow.feather.write_feather(table, tmp_path / "file.arrow")
    files = [tmp_path / name for name in ("a.npz", "b.npz", "pair", "pair/X_test.npy", "file.arrow")]
    for data in (
        *files,
        (images, labels),
        (images.astype(int), [2, 0]),
        (images / 255, torch.tensor(labels)),
    ):
        assert (seen(data) == images).all() and [item.label for item in checked(data).items] == [2, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}], object)}, "Pickled objects are never loaded"),
        ({"x_train": np.zeros((2, 8, 8)), "x_test": np.zeros((2, 8, 8))}, "Save one split"),
        ({"images": np.zeros((2, 8, 8)), "labels": np.ones((2, 3))}, "not one-hot"),
        ({"images": np.zeros((2, 8, 8)), "labels": np.ones(3)}, "has 2 images"),
        ({"images": 4 * RAMP[None] - 2}, "normalised"),
        ({"images": np.full((1, 8, 8), np.nan)}, "NaN"),
    ],
)
def test_unclear_arrays_get_their_reason(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(SpilloverError, match=message):
        checked(tmp_path / "a.npz")


def test_an_array_past_the_limit_is_refused_unread():
    with pytest.raises(SpilloverError, match="80,000,000 pixels"):
        checked([np.broadcast_to(np.uint8(0), (30000, 30000, 3))])


@pytest.mark.parametrize(("kind", "side"), [("PNG", 16), ("PNG", 160), ("JPEG", 32)])
def test_a_damaged_file_passes_the_quick_check_only_if_it_can_be_read(kind, side, tmp_path):
    stream, file, tables = np.random.default_rng(0), tmp_path / "image", set()
    whole = encoded(stream.integers(0, 256, (side, side, 3), np.uint8), kind)
    places = stream.integers(0, len(whole), 60)
    damaged = [whole[:at] + rest for at in places for rest in (b"", b"\xff\xc4" + whole[at + 2 :])]
    verdicts = []
    for content in (whole, *damaged, png((16, 16, 8, 2), bytes(100))):
        file.write_bytes(content)
        verdicts.append(succeeds(verify, file, tables))
        assert verdicts[-1] == succeeds(open_picture, file)
    assert verdicts[0] and verdicts.count(False) > 50


def succeeds(function, *arguments):
    try:
        function(*arguments)
    except SpilloverError:
        return False
    return True


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_ordinary_files_are_checked_without_decoding_and_still_hashed(kind, tmp_path, monkeypatch):
    for index in range(5):
        (tmp_path / f"{index}.{kind}").write_bytes(encoded(COLOURS[index:], kind))
    before, opened, real = checked(tmp_path).hash, [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: opened.append(file) or real(file))
    (tmp_path / f"4.{kind}").write_bytes(encoded(255 - COLOURS[4:], kind))
    assert checked(tmp_path).hash != before and len(opened) <= 1
