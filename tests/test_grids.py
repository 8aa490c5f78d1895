"""Every built-in grid end to end, on narrow random models with the blocks of the papers' surrogates."""

from functools import cache, partial

import pytest
import tiny
from timm.models import cait, deit, densenet, pit, resnet, vision_transformer

import spillover
from spillover.reproducing.attacks import attack_of
from spillover.reproducing.grid import grid_file, grid_names, load_grid

NARROW = {"img_size": 32, "patch_size": 16, "embed_dim": 8, "num_heads": 2}
dense = partial(densenet.DenseNet, growth_rate=4, block_config=(2, 2, 2))
SURROGATES = {
    "ViT-B": partial(vision_transformer.VisionTransformer, depth=12, **NARROW),
    "DeiT-B": partial(deit.VisionTransformerDistilled, depth=12, **NARROW),
    "CaiT-S": partial(cait.Cait, depth=24, init_values=0.5, **NARROW),
    "PiT-T": partial(
        pit.PoolingVisionTransformer, 32, 4, 4, base_dims=(4, 4, 4), depth=(2, 6, 4), heads=(1, 2, 4)
    ),
    "RN152": partial(resnet.ResNet, resnet.Bottleneck, (2, 2, 2, 2), channels=(4, 4, 4, 4)),
    "DN121": dense,
    "DN201": dense,
}


@cache
def model(name):
    build = (
        tiny.seeded(lambda: SURROGATES[name](num_classes=tiny.CLASSES)) if name in SURROGATES else tiny.cnn
    )
    return spillover.load_model(tiny.other_cnn() if name == "victim" else build(), size=32, name=name)


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reproductions")


def ends(rows):
    """Other tests run each method, so the ends of the first surrogate's rows will do, with its ensembles."""
    rows = [row for row in rows if row.surrogates[0] == rows[0].surrogates[0]]
    special = [row for row in rows if len(row.surrogates) > 1 or row.name == "PNA"]
    return [rows[0], *special, rows[1 if rows[0].x is not None else -1]]


@pytest.mark.parametrize("choose", [ends, pytest.param(list, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", grid_names())
def test_a_built_in_grid_runs(name, choose, data, shared_folder, tmp_path):
    grid = load_grid(name)
    assert all(attack_of(grid, row, spec).steps for row in grid.rows for spec in row.attacks)
    rows = choose(grid.rows)
    use = {each: model("victim") for each in grid.models}
    use |= {row.surrogates[0]: model(row.surrogates[0]) for row in rows}
    (short := tmp_path / f"{name}.toml").write_text("steps = 1\n" + grid_file(name).read_text())

    result = spillover.reproduce(
        short,
        data,
        out=shared_folder,
        only=[row.label.replace("[", "[[]") for row in rows],
        use=use,
        search_algorithm="gradient",
        search_evaluations=3,
        limit=2,
        size=32,
        ignore_labels=True,
    )

    cells = [cell for row in result["rows"] for cell in row["cells"]]
    assert len(cells) == len(rows) * len(grid.columns)
    # Table 3's HGD and NRP have no checkpoints.
    assert sum(cell["measured"] is None for cell in cells) == (2 * len(rows) if name == "fpr-table-3" else 0)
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
