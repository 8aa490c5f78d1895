"""Every built-in grid end to end on tiny models, and the runner's promises on a user's grid."""

import json
import re
from functools import cache
from unittest.mock import patch

import pytest
import tiny
from helpers import contents
from timm.models.vision_transformer import VisionTransformer

import spillover
from spillover.engine.predictor import Predictor
from spillover.workflows import scoring
from spillover.workflows.reproducing.attacks import attack_of
from spillover.workflows.reproducing.grid import grid_file, grid_names, load_grid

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
    deep = tiny.seeded(lambda: VisionTransformer(32, 16, num_classes=10, embed_dim=8, depth=12, num_heads=1))
    return spillover.load_model(
        {"vit": deep, "cnn": tiny.cnn, "victim": tiny.other_cnn}[kind](), size=32, name=kind
    )


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reproductions")


@pytest.mark.parametrize("name", grid_names())
def test_a_built_in_grid_runs(name, data, shared_folder, tmp_path):
    grid = load_grid(name)
    assert all(attack_of(grid, row, spec).steps for row in grid.rows for spec in row.attacks)
    first = grid.rows[0].surrogates[0]
    rows = [row for row in grid.rows if row.surrogates[0] == first]
    # Other tests run each method, so the ends of a grid will do, with its ensembles.
    rows = [
        rows[0],
        *(row for row in rows if len(row.surrogates) > 1 or row.name == "PNA"),
        rows[1 if rows[0].x is not None else -1],
    ]
    use = {each: model("victim") for each in grid.models} | {first: model("vit" if "fpr" in name else "cnn")}
    (short := tmp_path / f"{name}.toml").write_text("steps = 1\n" + grid_file(name).read_text())
    options = {
        "search_algorithm": "gradient",
        "search_evaluations": 3,
        "limit": 2,
        "size": 32,
        "ignore_labels": True,
    }

    result = spillover.reproduce(
        short,
        data,
        out=shared_folder,
        only=[row.label.replace("[", "[[]") for row in rows],
        use=use,
        **options,
    )

    cells = [cell for row in result["rows"] for cell in row["cells"]]
    missing = 2 * len(rows) if name == "fpr-table-3" else 0
    assert sum(cell["measured"] is None for cell in cells) == missing and len(cells) == len(rows) * len(
        grid.columns
    )
    assert all(cell["stand_in"] for cell in cells if cell["measured"])
    assert (shared_folder / f"{name}.png").exists() == ("figure" in name)
    if name == "fpr-table-6":
        plain, detached, *_ = (row["cells"][0]["measured"]["gradient"] for row in result["rows"])
        assert plain > detached == 0


def test_published_averages_are_the_means_of_their_rows():
    grid = load_grid("FPR_Table2")
    for row in grid.rows:
        values = [
            value
            for column, value in zip(grid.columns, row.published[:-1], strict=False)
            if column.name not in row.surrogates
        ]
        # The paper's own average for this row is 0.8 above its cells'.
        assert sum(values) / len(values) == pytest.approx(row.published[-1], abs=0.9)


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
    runs = list((tmp_path / "out/runs").iterdir())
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

    monkeypatch.setitem(scoring._CHUNK, "cpu", 3)
    shared, asked = scored("shared")
    monkeypatch.setattr(scoring.Scorer, "_copy_from_twin", lambda *_: None)
    apart, asked_apart = scored("apart")
    # Two victims, with and without JPEG, on the six images that lie in wholly clean chunks.
    assert shared == apart and asked_apart - asked == 2 * 2 * 6


def test_a_dry_run_needs_no_weights_and_writes_nothing(data, tmp_path):
    result = spillover.reproduce("pas-table-2", data, out=tmp_path / "out", dry_run=True, only="RN50 *")
    assert [row["gradients"] for row in result["rows"]] == [10, 10, 10, 1000, 10]
    assert result["rows"][4]["seconds"] > result["rows"][3]["seconds"] > result["rows"][0]["seconds"] > 0
    assert not (tmp_path / "out").exists()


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
