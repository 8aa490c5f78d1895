"""The runner's promises, on a user's grid."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
from helpers import contents

import spillover
from spillover import BackwardPath
from spillover.engine.predictor import Predictor
from spillover.jobs import attempt, scoring
from spillover.reproducing import estimate, runner
from spillover.reproducing.grid import load_grid
from spillover.store.run_folder import RunFolder

FORMATS = Path(__file__).parent / "formats"
GRID = """format_version = 1
title = "Mine"
saved_as = "jpeg"
models = { Own = "tiny:dimmer", Other = "tiny:Brightness", Gone = "nowhere.py:build", Secret = "" }
stand_ins = { Gone = "tiny:labeller" }
columns = [
  { name = "Other", victims = ["Other"] },
  { name = "Gone", victims = ["Gone"] },
  { name = "All", victims = ["Own", "Other", "Gone", "Secret"] },
]
rows = [
  { surrogates = ["Own"], name = "MI", attacks = ["mi"], published = [12.5, nan, 3] },
  { surrogates = ["Own"], name = "Both", attacks = ["mi", "noise"] },
  { surrogates = ["Secret"], name = "MI", attacks = ["mi"] },
]
"""


@pytest.fixture
def grid(tmp_path):
    (tmp_path / "mine.toml").write_text(GRID.replace("\n", "\r\n"), "utf-8-sig")
    return tmp_path / "mine.toml"


@cache
def model(kind):
    return spillover.load_model({"cnn": tiny.cnn, "victim": tiny.other_cnn}[kind](), size=32, name=kind)


def test_cells_share_runs_and_show_what_is_missing(grid, data, command, tmp_path):
    job = "reproduce", grid, data, "--out", tmp_path / "out", "--size", 32
    status, printed, _ = command(*job)

    assert status == 0 and re.search(r"Own MI +Other +12.5 +100.0 \(68 to 100\) +100.0", printed)
    assert (
        re.search(r"Own MI +Gone +missing", printed)
        and "1 of 3 victims" in printed
        and "stand-in" not in printed
    )
    mi, both, secret = json.loads((tmp_path / "out/mine.json").read_text())["rows"]
    assert both["cells"][0]["measured"]["error"] == 0.5 and secret["cells"][0]["measured"] is None
    assert mi["runs"] == both["runs"][:1] and not secret["runs"]
    runs = [tmp_path / "out" / name for name in both["runs"]]
    assert set(runs) == set((tmp_path / "out/runs").iterdir())
    assert len(runs) == 2 and json.loads((runs[0] / "run.json").read_text())["precision"] == "fp32"

    stamps = [file.stat().st_mtime_ns for file in runs[0].glob("adversarial/*")]
    assert "2 of 3 victims, stand-in" in command(*job, "--stand-ins")[1]
    assert stamps == [file.stat().st_mtime_ns for file in runs[0].glob("adversarial/*")]
    assert mi["cells"][1]["published"] is None


def test_rows_share_their_clean_scores(grid, data, tmp_path, monkeypatch):
    def scored(name):
        with patch.object(Predictor, "decide", autospec=True, side_effect=Predictor.decide) as decide:
            spillover.reproduce(
                grid, data, out=tmp_path / name, size=32, use={"Other": model("victim")}, ignore_labels=True
            )
        files = sorted(tmp_path.glob(f"{name}/runs/*/predictions.csv"))
        return [file.read_text() for file in files], sum(len(call.args[1]) for call in decide.call_args_list)

    monkeypatch.setitem(attempt._PIECE, "cpu", 3)
    shared, asked = scored("shared")
    monkeypatch.setattr(scoring, "_clean_images", lambda *_: object())
    apart, asked_apart = scored("apart")
    # One victim, with and without JPEG, on the eight clean images.
    assert shared == apart and asked_apart - asked == 2 * 8


def test_grids_share_their_clean_scores_and_skip_a_victim_that_no_cell_counts(grid, data, tmp_path):
    options = {"out": tmp_path / "out", "size": 32}
    spillover.reproduce(grid, data, only="Own MI", **options)
    (first,) = (tmp_path / "out/runs").iterdir()
    assert {entry["name"] for entry in RunFolder(first).read_summary()["victims"]} == {"tiny:Brightness"}
    (broken := tmp_path / "out/runs/0").mkdir()
    (broken / "predictions.csv").touch()

    with (
        patch.dict(attempt._PIECE, cpu=4),
        patch.object(Predictor, "__call__", autospec=True, side_effect=Predictor.__call__) as predict,
    ):
        spillover.reproduce(grid, data, only="Own Both", **options)
    scored = [call.args[1] for call in predict.call_args_list if len(call.args) == 3]
    # The new run's eight adversarial images, with and without JPEG.
    assert sum(map(len, scored)) == 2 * 8


def test_a_searched_row_says_if_it_counts_its_validator_or_found_nothing(
    grid, data, command, tmp_path, monkeypatch
):
    def printed(path, out):
        monkeypatch.setattr(runner, "search", lambda *_, **__: path)
        return command("reproduce", grid, data / "images", "--out", tmp_path / out, "--size", 32)[1]

    grid.write_text(
        """format_version = 1
        title = "Searched"
        search = { validators = ["tiny:other_cnn"] }
        columns = [{ name = "Seen", victims = ["tiny:other_cnn"] }, { name = "New", victims = ["tiny:vit"] }]
        rows = [{ surrogates = ["tiny:cnn"], name = "PAS", attacks = ["pas"] }]"""
    )
    path = BackwardPath.load(FORMATS / "path-1.json")
    found = printed(path, "found")
    assert re.search(r"Seen .*includes its validator", found) and found.count("its validator") == 1
    assert "no better path" in printed(replace(path, weights={}), "empty") and "no better path" not in found


@pytest.mark.parametrize(
    ("name", "row", "evaluations", "expected"),
    [
        ("pas-table-4", "RN50 PAS", None, ("gradient", None)),
        ("pas-table-4", "RN50 Random", None, ("random", 600)),
        ("pas-figure-7", "RN50 Short search 25", None, ("gradient", 75)),
        ("pas-figure-7", "RN50 Short search 25", 240, ("gradient", 30)),
    ],
)
def test_a_cheaper_search_keeps_what_sets_a_row_apart(name, row, evaluations, expected, data, tmp_path):
    with (
        patch.object(runner, "search", side_effect=InterruptedError) as search,
        pytest.raises(InterruptedError),
    ):
        spillover.reproduce(
            name,
            data,
            out=tmp_path / "out",
            only=row,
            use=dict.fromkeys(load_grid(name).models, model("cnn")),
            search_algorithm="gradient",
            search_evaluations=evaluations,
        )
    assert (search.call_args.kwargs["algorithm"], search.call_args.kwargs["evaluations"]) == expected


def test_a_dry_run_needs_no_weights_and_writes_nothing(data, tmp_path):
    with patch("torch.hub.download_url_to_file", side_effect=AssertionError):
        use = {"VGG19": "torchvision:squeezenet1_1.IMAGENET1K_V1"}
        result = spillover.reproduce(
            "pas-table-2", data, out=tmp_path / "out", dry_run=True, only="RN50 *", use=use
        )
    assert [row["gradients"] for row in result["rows"]] == [10, 10, 10, 1000, 10]
    assert result["rows"][4]["seconds"] > result["rows"][3]["seconds"] > result["rows"][0]["seconds"] > 0
    assert not (tmp_path / "out").exists()


def test_a_dry_run_counts_only_what_is_left(grid, data, tmp_path):
    def seconds(**options):
        use = {"Own": model("cnn"), "Other": model("victim")}
        result = spillover.reproduce(
            grid, data, out=tmp_path / "out", only="Own MI", use=use, size=32, ignore_labels=True, **options
        )
        return result["rows"][0].get("seconds")

    with patch.object(estimate, "_rate", return_value=1):
        whole = seconds(dry_run=True)
        seconds()
        assert seconds(dry_run=True) == 0
        grid.write_text(GRID.replace('victims = ["Other"]', 'victims = ["Other"], defense = "bit-depth"'))
        assert 0 < seconds(dry_run=True) < whole / 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('["mi", "noise"]', '["mii"]', "Did you mean 'mi'"),
        ("title", "titel", "not a valid grid"),
        ("nan, 3", "3", "one published value"),
        ("version = 1", "version = 2", "Upgrade"),
        ('"jpeg"', '"jpg"', "Unknown defence"),
        ("rows = [", "rows = ", "not a TOML file"),
    ],
)
def test_a_bad_grid_is_named_before_any_work(grid, data, command, tmp_path, old, new, cause):
    grid.write_text(GRID.replace(old, new))
    status, _, message = command("reproduce", grid, data, "--out", tmp_path / "out")
    assert status == 2 and cause in message and not (tmp_path / "out").exists()


def test_a_folder_of_the_users_is_left_alone(grid, data, command):
    before = contents(data)
    assert command("reproduce", grid, data, "--out", data)[0] == 2 and contents(data) == before
