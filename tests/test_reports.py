"""The page, and comparisons in four formats."""

import csv
import html
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from helpers import contents
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from skimage import metrics
from timm.data import ImageNetInfo

import spillover
from spillover.core.imagenet import imagenet_names
from spillover.reporting.tables import markdown_table
from spillover.reporting.visibility import psnr, ssim
from spillover.store.run_folder import RunFolder

AWKWARD = r"=<script>x</script>|\input{x}_$&%"


@pytest.fixture
def runs(data, tmp_path):
    victim = spillover.load_model(tiny.Brightness(), name=AWKWARD)
    surrogate = spillover.load_model(
        tiny.dimmer(), class_names=[f"{AWKWARD}{number}" for number in range(10)]
    )
    for name in ("noise", "mi"):
        spillover.run(data, surrogate, spillover.attack(name), victim, out=tmp_path / name)
    return [tmp_path / "noise", tmp_path / "mi"]


def test_four_formats_give_the_paired_difference_and_keep_names_as_text(runs, command, tmp_path):
    written = {}
    for kind in ("html", "md", "csv", "tex"):
        assert command("report", *runs, "--out", tmp_path / f"both.{kind}")[0] == 0
        written[kind] = (tmp_path / f"both.{kind}").read_text()

    first, second = csv.DictReader(written["csv"].splitlines())
    assert (first["difference"], second["difference"], second["victim"]) == ("", "1.0", f"'{AWKWARD}")
    assert all("+100.0 (" in written[kind] for kind in ("html", "md", "tex"))
    assert "<script" not in written["html"] and AWKWARD in html.unescape(written["html"])
    assert not re.search(r'(src|href)="(?!data:)', written["html"])
    assert r"\textbackslash{}input\{x\}\_\$\&\%" in written["tex"]
    assert "does not prove" in written["md"]


@given(st.text(st.sampled_from("ab \\`*_[]()<>|&~$!#=+-:/.\n"), min_size=1).filter(str.strip))
def test_any_name_renders_as_itself_in_markdown(name):
    page = (
        MarkdownIt()
        .enable(["table", "strikethrough"])
        .render(markdown_table(["name", "next"], [[name, "x"]]))
    )
    cell, following = re.findall("<td>(.*?)</td>", page)
    assert "<" not in cell and html.unescape(cell) == " ".join(name.split()) and following == "x"


def test_other_images_or_weights_are_pointed_out(runs, data, tmp_path):
    other = spillover.load_model(tiny.dimmer(), name=AWKWARD)
    spillover.run(data, "tiny:dimmer", spillover.attack("mi"), other, out=tmp_path / "few", limit=3)
    spillover.report([runs[0], tmp_path / "few"], out=tmp_path / "both.md")
    text = (tmp_path / "both.md").read_text()
    assert "shares 3 of its 3 images" in text and "other weights" in text


@pytest.mark.parametrize("out", ["report.pdf", "mi/predictions.csv"])
def test_a_bad_file_name_is_refused(runs, command, tmp_path, out):
    before = contents(tmp_path)
    assert command("report", *runs, "--out", tmp_path / out)[0] == 2 and contents(tmp_path) == before


@pytest.mark.parametrize(
    "job",
    [
        "run --victim tiny:Brightness --defense jpeg --attack auto+di --eps 7.5/255 --steps 3 "
        "--seed 2 --limit 5",
        "craft --attack pgd --label-base 0 --batch-size 3 --norm l2 --eps 1.2345678 --targeted",
        "audit --model tiny:Brightness --steps 2 --eps 4/255 --max-success 1 --queries 9 --defense jpeg",
    ],
)
def test_the_pages_command_repeats_the_job(job, data, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(*job.split(), data, "--surrogate", "tiny:dimmer", "--out", "first")[0] == 0
    shown = re.search("<pre>(.*?)</pre>", (tmp_path / "first/report.html").read_text())[1]
    assert command(*shlex.split(html.unescape(shown))[1:])[0] == 0
    assert contents(tmp_path / "first/adversarial") == contents(tmp_path / "first-again/adversarial")


def test_a_report_names_imagenets_classes_as_timm_does_without_importing_it(runs, tmp_path):
    known = ImageNetInfo()
    assert list(imagenet_names().items()) == list(
        zip(known.label_names(), known.label_descriptions(), strict=True)
    )

    folder = RunFolder(runs[1])
    folder.write_record(folder.read_record() | {"classes": 1000, "class_names": None})
    script = (
        "import sys, spillover; spillover.report(sys.argv[1], out=sys.argv[2]); assert 'timm' not "
        "in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder.path, tmp_path / "page.html"], check=True)
    assert "goldfish" in (tmp_path / "page.html").read_text()


def test_psnr_and_ssim_are_scikit_images():
    clean = tiny.pictures(1).double().cumsum(3) / 32
    changed = clean + 0.05 * tiny.pictures(1, seed=1)
    pair = clean[0].numpy(), changed[0].numpy()
    last = [each.transpose(1, 2, 0) for each in pair]
    assert psnr(*last) == pytest.approx(metrics.peak_signal_noise_ratio(*pair, data_range=1))
    assert ssim(*last) == pytest.approx(metrics.structural_similarity(*pair, data_range=1, channel_axis=0))


def test_the_page_stays_under_five_megabytes_at_ten_thousand_images(tmp_path):
    noise = tiny.pictures(1, size=299)
    spillover.run(
        (noise, torch.tensor([4])),
        "tiny:dimmer",
        spillover.attack("noise"),
        "tiny:Brightness",
        out=tmp_path / "run",
        size=299,
    )
    folder = RunFolder(shutil.copytree(tmp_path / "run", tmp_path / "large"))
    (only,) = folder.read_samples()
    samples = [only._replace(source=f"{n}.png", label=n % 1000) for n in range(10_000)]
    folder.write_samples(samples)
    summary = folder.read_summary()
    folder.add_victim(
        summary | {"victims": []}, summary["victims"][0], [each.label for each in samples], [0] * 10_000
    )
    folder.write_record(json.loads((folder.path / "run.json").read_text()) | {"classes": 1000})

    spillover.report(folder.path, out=tmp_path / "page.html")
    assert 2e6 < (tmp_path / "page.html").stat().st_size < 5e6
