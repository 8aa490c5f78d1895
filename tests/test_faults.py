"""Kills, full disks, hostile sizes and several processes."""

import errno
import json
import multiprocessing
import os
import random
import resource
import signal
import socket
import struct
import subprocess
import sys
import time
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from helpers import contents
from PIL import Image

import spillover
from spillover import BackwardPath, SpilloverError
from spillover.engine.predictor import Predictor
from spillover.jobs import attempt
from spillover.searching import driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and resource limits")
HERE = Path(__file__).parent


def results(folder):
    """All that a run holds, apart from its timing."""
    files = {str(name): content for name, content in contents(folder).items() if name.name != ".lock"}
    summary = json.loads(files.pop("summary.json"))
    return {**files, **summary, "seconds_per_image": None, "report.html": "report.html" in files}


def in_a_process(work, *arguments):
    """Its exit status. The processes are copies of one that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "timm", "torch._dynamo", "torch.export", "spillover.jobs.run"])
    process = context.Process(target=work, args=arguments)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def striking_at(count, strike):
    """Call `strike` just before or just after the rename that finishes a file, counting both."""
    left, rename = [count], Path.replace

    def replace(*paths):
        for act in (lambda: rename(*paths), lambda: None):
            left[0] -= 1
            if left[0] == 0:
                strike()
            act()

    return replace


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def ctrl_c():
    """Python's own handler is called, because a job in the background ignores the signal."""
    signal.default_int_handler(signal.SIGINT, None)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def small_run(data, out):
    victims, attack = ["tiny:Brightness", "tiny:dimmer"], spillover.attack("pgd+di", steps=2)
    with patch.dict(attempt._PIECE, cpu=4):
        return spillover.run(data, "tiny:Brightness", attack, victims, out=out, batch_size=3, device="cpu")


def small_search(data, out):
    with patch.object(driver, "_SECONDS_BETWEEN_SAVES", 0):
        return spillover.search(
            "tiny:cnn", "tiny:other_cnn", data / "images", out=out, evaluations=36, device="cpu"
        )


@pytest.fixture
def run(data):
    return partial(small_run, data)


def killed(point, work, *arguments):
    with patch.object(Path, "replace", striking_at(point, sigkill)):
        work(*arguments)


def test_a_run_that_is_killed_at_20_points_resumes_to_the_same_result(run, tmp_path):
    run(tmp_path / "whole")
    # The run finishes 32 files: its record, its images, then each victim's predictions, then the report.
    for point in random.Random(0).sample(range(1, 65), 20):
        out = tmp_path / str(point)
        assert in_a_process(killed, point, run, out) == -signal.SIGKILL, point
        run(out)
        assert results(out) == results(tmp_path / "whole"), point


def test_a_killed_search_resumes_to_the_same_path(data, tmp_path):
    whole = small_search(data, tmp_path / "whole.json")
    for point in (1, 6, 13, 14):
        out = tmp_path / str(point) / "path.json"
        assert in_a_process(killed, point, small_search, data, out) == -signal.SIGKILL, point
        assert small_search(data, out) == whole
        assert {file.name for file in out.parent.iterdir()} == {out.name}


@pytest.mark.parametrize("point", [1, 3, 12, 37, 41, 47, 49, 63])
@pytest.mark.parametrize(
    ("strike", "error"),
    [(disk_full, SpilloverError), (ctrl_c, KeyboardInterrupt)],
)
def test_ctrl_c_and_a_full_disk_lose_nothing(strike, error, point, run, tmp_path):
    run(tmp_path / "whole")
    with patch.object(Path, "replace", striking_at(point, strike)), pytest.raises(error):
        run(tmp_path / "run")
    run(tmp_path / "run")
    assert results(tmp_path / "run") == results(tmp_path / "whole")


def test_a_cut_off_image_is_made_again(run, tmp_path):
    run(tmp_path / "run")
    whole, image = results(tmp_path / "run"), next((tmp_path / "run/adversarial").iterdir())
    image.write_bytes(image.read_bytes()[:-1])
    run(tmp_path / "run")
    assert results(tmp_path / "run") == whole


def test_an_evaluation_scores_only_what_is_missing(run, tmp_path, monkeypatch):
    run(tmp_path / "run")
    predict, scored = Predictor.__call__, []
    monkeypatch.setitem(attempt._PIECE, "cpu", 4)

    def counted(self, images, defend=None):
        scored.append(len(images))
        if len(scored) == 3:
            raise KeyboardInterrupt
        return predict(self, images, defend)

    monkeypatch.setattr(Predictor, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        spillover.evaluate_run(tmp_path / "run", ["tiny:dimmer", "tiny:cnn"], device="cpu")
    spillover.evaluate_run(tmp_path / "run", ["tiny:dimmer", "tiny:cnn"], device="cpu")
    assert sum(scored) == 16 + 4


def test_changed_weights_are_named(data, tmp_path):
    spillover.run(data, tiny.Brightness(), spillover.attack("fgsm"), out=tmp_path / "run")
    with pytest.raises(SpilloverError, match=r"surrogates\.weights_hash was"):
        spillover.run(data, tiny.dimmer(), spillover.attack("fgsm"), out=tmp_path / "run")


def test_nothing_is_written_through_a_link_in_a_run_folder(run, tmp_path):
    run(tmp_path / "run")
    (tmp_path / "run/clean").rename(tmp_path / "gone")
    (tmp_path / "outside").mkdir()
    (tmp_path / "run/clean").symlink_to(tmp_path / "outside")
    with pytest.raises(SpilloverError, match="is a link"):
        run(tmp_path / "run")
    assert not contents(tmp_path / "outside")


def refusals_under_a_cap(data, folder):
    small_run(data, folder / "warm")
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 5 * 10**8,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
    for source, spec, options, message in [
        (folder / "huge.png", "mi", {}, "more than 80,000,000 pixels"),
        (folder / "huge.csv", "mi", {}, "larger than 200 MB"),
        (data, "mi", {"steps": 10**9}, "from 1 to 10000"),
        (data, "sia(copies=1000000)", {}, "must lie in"),
        (data, "sia(copies=1000)+vmi(samples=1000)", {}, "the limit is 1,000,000"),
    ]:
        with pytest.raises(SpilloverError, match=message):
            attack = spillover.attack(spec, **options)
            spillover.run(source, tiny.Brightness(), attack, out=folder / "run", device="cpu")


def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(data, tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "huge.png")
    png = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + png[24:29]
    (tmp_path / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with (tmp_path / "huge.csv").open("wb") as table:
        table.truncate(3 * 10**8)
    assert in_a_process(refusals_under_a_cap, data, tmp_path) == 0


def ranks(*arguments):
    """Start two processes as torchrun would, on loopback."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        meeting = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            "WORLD_SIZE": "2",
        }
    return [
        subprocess.Popen(
            [sys.executable, "-m", "spillover", *map(str, arguments)],
            cwd=HERE,
            env={**os.environ, **meeting, "RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "many").mkdir()
    for index, image in enumerate((tiny.pictures(40) * 255).byte()):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / f"many/{index}.png")
    models = "--surrogate", "tiny:vit", "--victim", "tiny:cnn", "--defense", "resize-pad"
    return (
        "run",
        tmp_path / "many",
        *models,
        "--attack",
        "fpr+di",
        "--batch-size",
        3,
        "--device",
        "cpu",
        "--out",
    )


def test_torchrun_gives_the_table_and_the_runs_of_one_process(job, mine, command, tmp_path):
    more = "--import", mine, "--attack", "contrast", "--steps", 2, "--at-step", 1, "--limit", 10
    job = "compare", *more, *job[1:]
    command(*job, tmp_path / "one")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr",
        "127.0.0.1",
    ]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--rdzv-conf", "is_host=1"]
    output = subprocess.check_output(
        [*launch, *meeting, "-m", "spillover", *map(str, job), tmp_path / "two"],
        cwd=HERE,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=200,
    )

    def runs(name):
        files = contents(tmp_path / name / "runs").items()
        return {file: content for file, content in files if file.name != "summary.json"}

    assert runs("two") == runs("one") and output.count("Table:") == 1
    assert len([file for file in runs("two") if file.name == "predictions.csv"]) == 4


def test_when_one_rank_is_killed_the_other_stops_and_one_process_resumes(job, command, tmp_path):
    command(*job, tmp_path / "one")
    leader, other = ranks(*job, tmp_path / "two")
    while leader.poll() is None and not list((tmp_path / "two").glob("adversarial/000003-*")):
        time.sleep(0.002)
    other.kill()
    other.communicate()
    assert (
        "Another process of this job stopped" in leader.communicate(timeout=100)[1] and leader.returncode == 2
    )

    assert command(*job, tmp_path / "two")[0] == 0
    assert results(tmp_path / "two") == results(tmp_path / "one")


@pytest.mark.parametrize("algorithm", ["gradient", "tpe"])
def test_ranks_share_a_search(algorithm, job, command, tmp_path):
    models = (
        "--surrogate",
        "tiny:cnn",
        "--validator",
        "tiny:other_cnn",
        "--device",
        "cpu",
        "--precision",
        "fp32",
    )
    search = (
        "search",
        job[1],
        *models,
        "--algorithm",
        algorithm,
        "--evaluations",
        24 if algorithm == "gradient" else 240,
    )
    processes = ranks(*search, "--out", tmp_path / "two.json")
    leader, other = (process.communicate(timeout=200)[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and other == ""
    # A slow machine gives the leader time to print its progress.
    assert all(line.startswith("Searching") for line in leader.splitlines())

    shared = BackwardPath.load(tmp_path / "two.json")
    assert len(shared.result["history"]) > 1 and not list(tmp_path.glob("two.json.*"))
    if algorithm == "gradient":
        command(*search, "--out", tmp_path / "one.json")
        alone = BackwardPath.load(tmp_path / "one.json")
        losses = (
            torch.tensor([point["loss"] for point in path.result["history"]]) for path in (shared, alone)
        )
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
