"""Check spillover on an accelerator, offline and in under eight minutes.

It runs the device tests, compares five methods with the CPU's results, and times them beside torchattack.
For a machine that has only torch and torchvision, run it with --pack first, on one that has a network.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What these checks import beyond torch's own needs. Pip resolves the first group; the second would bring
# torch along, and timm a hub client too.
WITH_DEPENDENCIES = (
    *("lazy-loader", "platformdirs", "pydantic", "pyyaml", "rich", "safetensors", "typer", "urllib3"),
    *("hypothesis", "pytest", "pytest-xdist"),
)
ALONE = ("timm", "torchattack")
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
METHODS = ("mi", "fpr", "pas", "fia", "auto")
COLUMNS = ("Check", "Model", "Measured", "Needed", "Verdict")
# The time limit in parts: a stage may use its share of what is left, so a quick one leaves more to the rest.
INSTALL_PARTS, METHOD_PARTS, TEST_PARTS = 1, 3, 5


def pack(folder: Path, python: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Two versions of one package cannot be installed together.
    for old in folder.glob("*.whl"):
        old.unlink()
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    download += [f"--python-version={python}", *(f"--platform={platform}" for platform in PLATFORMS)]
    subprocess.run([*download, *WITH_DEPENDENCIES], check=True)
    subprocess.run([*download, "--no-deps", "--ignore-requires-python", *ALONE], check=True)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {folder}")


@dataclass
class Stages:
    """Runs each stage in a process of its own, so that a hang or a broken device ends only that one."""

    scratch: Path
    deadline: float
    parts_left: int
    rows: list[list[str]] = field(default_factory=list)

    def run(self, name: str, parts: int, *arguments: str) -> tuple[list[str], str]:
        """The lines that Python printed, and what went wrong."""
        limit = max(self.deadline - time.monotonic(), 0) * parts / self.parts_left
        self.parts_left -= parts
        print(f"{name}, for at most {limit:.0f} s", file=sys.stderr, flush=True)
        paths = (self.scratch / "site", ROOT / "src", ROOT / "tests", os.environ.get("PYTHONPATH"))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "SPILLOVER_CACHE": str(self.scratch / "cache"),
        }
        log = self.scratch / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            fault = f"exit status {process.returncode}" if process.wait(limit) else ""
        except subprocess.TimeoutExpired:
            fault = f"stopped after {limit:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        lines = log.read_text().splitlines()
        if fault:
            print(*lines[-60:], sep="\n", file=sys.stderr)
        return lines, fault

    def report(self, name: str, lines: Sequence[str], fault: str) -> None:
        measured = "; ".join(filter(None, [fault, *(line.strip("= ")[:160] for line in lines[-1:])]))
        self.rows.append([name, "", measured, "", "FAILED" if fault else "ok"])


def check(device: str, small: bool, wheels: Path, seconds: float) -> list[list[str]]:
    packed = sorted(map(str, wheels.resolve().glob("*.whl")))
    parts = INSTALL_PARTS * bool(packed) + METHOD_PARTS * len(METHODS) + TEST_PARTS
    with tempfile.TemporaryDirectory() as scratch:
        stages = Stages(Path(scratch), time.monotonic() + seconds, parts)
        # The source runs uninstalled, but asks for its own version.
        metadata = Path(scratch, "site", "spillover-0.dist-info", "METADATA")
        metadata.parent.mkdir(parents=True)
        metadata.write_text(f"Name: spillover\nVersion: {PROJECT['version']}\n")
        if packed:
            install = ("-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile")
            install += ("--ignore-requires-python",)
            lines, fault = stages.run("wheels", INSTALL_PARTS, *install, f"--target={scratch}/site", *packed)
            stages.report("wheels", lines if fault else [f"{len(packed)} installed for this run"], fault)
        for method in METHODS:
            script = str(ROOT / "benchmarks" / "accelerator_checks.py")
            lines, fault = stages.run(method, METHOD_PARTS, script, method, device, *["--small"] * small)
            stages.rows += [
                json.loads(line.removeprefix("row ")) for line in lines if line.startswith("row ")
            ]
            if fault:
                stages.report(method, [line for line in lines if not line.startswith("row ")], fault)
        # Most of the tests' time goes to compiling, which several processes share out.
        workers = f"--numprocesses={0 if device == 'cpu' else 4}"
        tests = ("-m", "pytest", "tests/test_accelerators.py", "-v", "--tb=short", workers)
        stages.report("device tests", *stages.run("device tests", TEST_PARTS, *tests))
    return stages.rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cuda, cuda:N or mps; cpu is a rehearsal")
    parser.add_argument("--small", action="store_true", help="small models and few images, as on cpu")
    parser.add_argument("--out", type=Path, help="also write the table to this file")
    parser.add_argument("--seconds", type=float, default=460, help="the time limit (default %(default)s)")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help="used if it holds any")
    parser.add_argument("--pack", action="store_true", help="download the wheels, for Linux on x86-64")
    parser.add_argument("--python", default="3.12", help="the version to pack for (default %(default)s)")
    given = parser.parse_args()
    if given.pack:
        return pack(given.wheels, given.python)
    start = time.monotonic()
    rows = check(given.device, given.small or given.device == "cpu", given.wheels, given.seconds)
    failed = sum(row[-1] == "FAILED" for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (COLUMNS, ["---"] * len(COLUMNS), *rows)]
    table = "\n".join([*lines, "", f"{failed} failed, in {time.monotonic() - start:.0f} s."])
    print(table)
    if given.out:
        given.out.write_text(table + "\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
