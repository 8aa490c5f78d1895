"""Victims that are files, functions and servers."""

import io
import json
import time
import traceback
import zipfile
from itertools import pairwise

import numpy as np
import pytest
import servers
import tiny
import torch
from helpers import CPU, attacked, contents, crafter_of

import spillover
from spillover import SpilloverError
from spillover.engine.predictor import Predictor
from spillover.models.foreign import Intake

IMAGES = tiny.pictures(7) * torch.linspace(0.2, 1, 7).view(-1, 1, 1, 1)
IMAGES = (255 * IMAGES).round() / 255


def predictor(model):
    return Predictor(spillover.load_model(model), IMAGES.shape[1:], 0, CPU)


def agrees(model, original):
    return torch.allclose(predictor(model).outputs(IMAGES).softmax(1), original(IMAGES).softmax(1), atol=1e-4)


def keras_like(model):
    return tiny.Wrapped(
        model, lambda pixels: pixels.permute(0, 3, 1, 2) / 255, lambda logits: logits.softmax(1)
    )


@pytest.mark.parametrize(("dtype", "options"), [(torch.uint8, ""), (torch.float32, "(input=0-255)")])
def test_onnx_with_a_fixed_batch_nhwc_levels_and_probabilities(dtype, options, tmp_path):
    file = tmp_path / "model (1).onnx"
    torch.onnx.export(keras_like(tiny.cnn()).eval(), (torch.zeros(3, 32, 32, 3, dtype=dtype),), file)
    assert agrees(f"{file}{options}", tiny.cnn())
    with pytest.raises(SpilloverError, match="only be a victim"):
        spillover.craft(spillover.attack("mi"), file, IMAGES, [0] * 7)


def test_an_onnx_hash_covers_weights_in_a_file_beside_it(tmp_path):
    hashes = set()
    for seed in (0, 1):
        torch.onnx.export(tiny.cnn(seed=seed), (IMAGES,), tmp_path / "model.onnx", external_data=True)
        hashes.add(spillover.load_model(tmp_path / "model.onnx").weights_hash())
    assert len(hashes) == 2


@pytest.fixture(scope="module")
def exported():
    file, model = (
        io.BytesIO(),
        tiny.Wrapped(tiny.hybrid(), after=lambda logits: {"best": logits.argmax(1), "logits": logits}),
    )
    torch.export.save(
        torch.export.export(model, (IMAGES,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), file
    )
    return file


def edited(archive, file, ending, change):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, change(source.read(name)) if name.endswith(ending) else source.read(name))
    return file


def test_an_exported_program_is_a_victim_and_a_surrogate_with_sites(exported, tmp_path):
    (file := tmp_path / "model.pt2").write_bytes(exported.getvalue())
    assert agrees(file, tiny.hybrid())
    ours, original = (
        spillover.craft(spillover.attack("fpr", steps=1), each, IMAGES, [0] * 7)
        for each in (file, tiny.hybrid())
    )
    assert (ours == original).float().mean() > 0.99


def test_an_exported_program_is_edited_on_the_cpu_whatever_the_device(exported, tmp_path):
    (file := tmp_path / "model.pt2").write_bytes(exported.getvalue())
    crafter = crafter_of(spillover.attack("fpr", steps=1), file, len(IMAGES), torch.device("meta"))
    assert crafter.device == CPU
    assert not torch.equal(attacked(crafter, IMAGES, torch.arange(7)).adversarial, IMAGES)


def test_an_exported_program_with_a_fixed_batch_takes_any_number(tmp_path):
    torch.export.save(torch.export.export(tiny.cnn(), (IMAGES[:2],)), tmp_path / "model.pt2")
    assert agrees(tmp_path / "model.pt2", tiny.cnn())
    assert not torch.equal(
        spillover.craft(spillover.attack("auto"), tmp_path / "model.pt2", IMAGES, [0] * 7), IMAGES
    )


@pytest.mark.parametrize(
    ("ending", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "pickled"),
        ("model.json", b"Symbol(", b"print(", "not safe"),
        ("model.json", b"torch.ops.aten.conv2d.default", b"torch.load", "not safe"),
        ("model.json", b'"images"', b'"images=print()"', "not safe"),
    ],
)
def test_an_exported_program_that_holds_code_is_refused(exported, tmp_path, ending, old, new, message):
    file = edited(exported, tmp_path / "model.pt2", ending, lambda content: content.replace(old, new))
    with pytest.raises(SpilloverError, match=message):
        spillover.load_model(file)


def test_an_exported_programs_pickled_inputs_are_never_read(exported, tmp_path):
    assert agrees(
        edited(exported, tmp_path / "model.pt2", "model.pt", lambda content: b"no pickle"), tiny.hybrid()
    )


@pytest.mark.parametrize("name", ["page.onnx", "page.pt2", "weights.pth"])
def test_a_file_that_is_no_model_gets_one_line(name, tmp_path):
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(SpilloverError, match=rf"^[^\n]*{name}[^\n]*$"):
        spillover.load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "arranged"),
    [
        (["n", 1, 4, 4], (2, 1, 4, 4)),
        ([-1, 4, 4, 1], (2, 4, 4, 1)),
        ([None, 4, 4], (2, 4, 4)),
        ([2, 16], (2, 16)),
    ],
)
def test_layouts_follow_the_declared_shape(shape, arranged):
    intake = Intake.of("model", shape, torch.float32)
    assert (intake.size, intake.channels) == ((4, 4), 1)
    assert intake.arrange(torch.zeros(2, 1, 4, 4)).shape == arranged


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, lambda labels: list(map(str, labels))])
def test_a_function_that_gives_labels_scores_like_its_model(convert):
    labels, adversarial = tiny.labeller(IMAGES), (IMAGES + 0.05).clamp(0, 1)
    score = spillover.evaluate(lambda images: convert(tiny.labeller(images)), IMAGES, adversarial, labels)
    assert score == spillover.evaluate(tiny.Brightness(), IMAGES, adversarial, labels) and score.fooled


@pytest.mark.parametrize("answer", [None, -1, "timeout", float("nan")])
def test_an_answer_that_is_no_class_is_never_counted(answer):
    with pytest.raises(SpilloverError, match=r"class|NaN"):
        spillover.evaluate(lambda images: [answer] * len(images), IMAGES, IMAGES, [0] * 7)


def test_kserve_scores_like_its_model():
    with servers.kserve_serving(tiny.cnn()) as url:
        assert agrees(f"{url}/infer(batch=3)", tiny.cnn())


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("spillover.models.connection._FIRST_WAIT", 0.001)
    with servers.Plain(tiny.Brightness()) as running:
        yield running
        running.shutdown()


def test_requests_are_paced_retried_and_not_repeated(server):
    server.fault = lambda number: (503, "busy") if number in (3, 4) else None
    predict = predictor(f"{server.url}(rate=20, batch=2)")
    assert predict(IMAGES).tolist() == predict(IMAGES).tolist() == tiny.labeller(IMAGES)
    times, sizes, _ = zip(*server.requests, strict=True)
    assert sizes == (1, 2, 2, 2, 2, 2, 1)
    assert sum(after - before for before, after in pairwise(times)) > 4 / 20


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        (lambda: (500, "down"), 3),
        (lambda: (401, "who"), 1),
        (lambda: (302, ""), 1),
        (lambda: (200, {"error": "full"}), 1),
        (lambda: (200, {"outputs": [{"datatype": "INT64", "shape": [1], "data": [0]}]}), 1),
        (lambda: time.sleep(1.5), 1),
    ],
)
def test_a_failed_request_is_an_error_after_bounded_tries(server, fault, tries):
    predict = predictor(f"{server.url}(retries={2 if tries > 1 else 0}, timeout=1, rate=1000)")
    server.fault, server.requests = lambda number: fault(), []
    with pytest.raises(SpilloverError, match="no answer"):
        predict(IMAGES)
    assert len(server.requests) == tries


def test_an_audit_through_a_server_resumes_keeps_secrets_and_notices_a_swap(
    server, class_folders, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPILLOVER_TOKEN", "secret-token")
    job = (
        "audit",
        class_folders,
        "--surrogate",
        "tiny:dimmer",
        "--limit",
        20,
        "--steps",
        2,
        "--access",
        "transfer",
    )
    served = (
        *job,
        "--model",
        f"{server.url}?key=secret-key(rate=1000, retries=0, batch=32)",
        "--out",
        tmp_path / "a",
    )
    server.fault = lambda number: (
        (403, "bad secret-token secret-key") if len([*tmp_path.glob("a/.attempts/*")]) > 1 else None
    )

    status, _, refused = command(*served)
    assert status == 2 and "403" in refused and not (tmp_path / "a/summary.json").exists()
    server.fault = lambda number: None
    status, *printed = command(*served)

    assert status == 0 and server.requests[-1][2] == "Bearer secret-token"
    assert not any(
        b"secret-" in text
        for text in [*contents(tmp_path / "a").values(), *map(str.encode, [refused, *printed])]
    )
    command(*job, "--model", "tiny:Brightness", "--out", tmp_path / "local")
    ours, local = (json.loads((tmp_path / name / "audit.json").read_text()) for name in ("a", "local"))
    assert ours["fooled_at"] == local["fooled_at"] != {}

    server.requests = []
    assert command(*served)[0] == 0 and sum(size for _, size, _ in server.requests) <= 22
    server.model = tiny.hardy()
    assert "another model now" in command(*served)[2]


def test_a_run_does_not_vouch_for_a_swapped_server(server, data, tmp_path):
    url = server.url.replace("//", "//me:secret-word@") + "(rate=1000)"
    summary = spillover.run(data, "tiny:dimmer", spillover.attack("mi"), url, out=tmp_path / "run", size=32)
    assert summary["victims"][0]["fooled"] == 8 and server.requests[0][2].startswith("Basic ")
    assert not any(b"secret-" in text for text in contents(tmp_path / "run").values())
    server.model = tiny.cnn()
    with pytest.raises(SpilloverError, match="another model now"):
        spillover.evaluate_run(tmp_path / "run", url)


def test_a_servers_largest_batch_is_found(server):
    server.fault = lambda number: (400, "batch-size must be <= 2") if server.requests[-1][1] > 2 else None
    assert predictor(f"{server.url}(rate=1000)")(IMAGES).tolist() == tiny.labeller(IMAGES)
    assert [size for _, size, _ in server.requests] == [1, 7, 3, *[1] * 7]


@pytest.mark.parametrize(("datatype", "shape"), [("FP16", [-1, 3, 32, 32]), ("FP32", [3, 32, 32])])
def test_kserve_with_half_precision_or_no_batch_axis(datatype, shape):
    with servers.kserve_serving(tiny.Brightness(), datatype, shape) as url:
        assert predictor(f"{url}(rate=1000)")(IMAGES).tolist() == tiny.labeller(IMAGES)


def test_a_server_with_several_outputs_is_asked_which(server):
    outputs = [
        {"name": name, "datatype": "FP32", "shape": [1, 2], "data": data}
        for name, data in (("age", [5, 0]), ("kind", [0, 5]))
    ]
    server.fault = lambda number: (200, {"outputs": outputs})
    with pytest.raises(SpilloverError, match="several outputs: age"):
        predictor(server.url)
    assert predictor(f"{server.url}(output=kind, rate=1000)")(IMAGES[:1]).tolist() == [1]


@pytest.mark.parametrize(
    "scheme", ["", "//", "htps://", "http:/", "http:", "http//", "http;//", "http:///", "hf:"]
)
@pytest.mark.parametrize(
    "rest",
    [
        "me:HIDDEN@127.0.0.1/v2/models/mine",
        "HIDDEN@127.0.0.1:1/v2/models/mine.onnx",
        "127.0.0.1/v2/models/mine?key=HIDDEN(rate=1)",
    ],
)
def test_a_mistyped_address_keeps_its_secret(scheme, rest):
    assert "HIDDEN" not in refusal_of(scheme + rest)


@pytest.mark.parametrize(
    "ending", ["&key=HIDDEN", "(token=HIDDEN)", "(token=HIDDEN", "(rate=1, HIDDEN)", " HIDDEN"]
)
def test_a_misplaced_secret_is_kept_too(server, ending):
    assert "HIDDEN" not in refusal_of(server.url + ending)


def refusal_of(model):
    with pytest.raises(SpilloverError) as refusal:
        spillover.load_model(model)
    return "".join(traceback.format_exception(refusal.value.with_traceback(None)))


def test_a_server_is_queried_a_hundred_times_at_most(server, class_folders, tmp_path):
    server.model, model = tiny.hardy(), f"{server.url}(rate=1000, batch=32)"
    options = {"surrogate": "tiny:dimmer", "limit": 10, "steps": 1, "eps": "2/255", "out": tmp_path / "audit"}
    spillover.audit(class_folders, model, access="transfer", **options)
    before, server.requests = sum(size for _, size, _ in server.requests), []
    assert spillover.audit(class_folders, model, **options)["access"] == "queries"
    assert 10 * 50 < sum(size for _, size, _ in server.requests) - before <= 10 * 100
