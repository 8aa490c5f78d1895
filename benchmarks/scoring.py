"""Scoring a run's PNG files with `evaluate_run`, against a plain DataLoader loop at its best batch size.

Each side starts in a new process, and its time includes loading the model, but not its imports.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timm
import torch
from common import VICTIMS, alternating, linked_copies, seconds, state_machine
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose, Normalize, ToTensor

import spillover
from spillover import evaluate_run
from spillover.store.results import Results


class Files(Dataset):
    def __init__(self, files: list[Path], config: dict) -> None:
        self.files, self.read = (
            files,
            Compose([Image.open, ToTensor(), Normalize(config["mean"], config["std"])]),
        )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.read(self.files[index])


@torch.inference_mode()
def plain_loop(name: str, run: Path, workers: int) -> tuple[float, list[int]]:
    samples = Results.open(run).samples
    files = [run / file for each in samples for file in (each.clean, each.adversarial)]
    start = time.perf_counter()
    model = timm.create_model(name, pretrained=True).eval()
    loading, images = time.perf_counter() - start, torch.zeros(16, 3, 224, 224)
    size = min(
        (2, 4, 8, 16), key=lambda size: min(seconds(partial(model, images[:size])) for _ in range(2)) / size
    )
    start = time.perf_counter()
    context = "fork" if workers else None
    loader = DataLoader(
        Files(files, model.pretrained_cfg), size, num_workers=workers, multiprocessing_context=context
    )
    answers = torch.cat([model(batch).argmax(1) for batch in loader]).tolist()
    return loading + time.perf_counter() - start, answers


def ours(name: str, run: Path) -> tuple[float, list[int]]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(run, Path(scratch, "run"))
        taken, results = seconds(partial(evaluate_run, copy, name)), Results.open(copy)
        rows = results.rows(results.summary["victims"][0])
        return taken, [
            answer for row in rows for answer in (row.clean_prediction, row.adversarial_prediction)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--victim", nargs="+", default=VICTIMS)
    parser.add_argument("--files", type=int, default=2000, help="half clean, and half with noise")
    parser.add_argument("--workers", type=int, default=1, help="the DataLoader's")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for later runs")
    options = parser.parse_args()
    answers = {}

    def timed(side, *arguments) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            taken, answers[side] = process.submit(side, *arguments).result()
        return taken

    state_machine()
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(options.keep or scratch, f"run-{options.files}")
        if not (run / "summary.json").exists():
            data = linked_copies(options.data, options.files // 2, Path(scratch, "data"))
            spillover.run(data, "resnet18.a1_in1k", "noise", out=run)
        for name in options.victim if options.rounds else ():
            plain, own = (
                partial(timed, plain_loop, name, run, options.workers),
                partial(timed, ours, name, run),
            )
            alternating({f"{name}, plain loop": plain, "evaluate_run": own}, options.rounds)
            same = sum(first == second for first, second in zip(*answers.values(), strict=True))
            print(f"{same} of {len(answers[ours])} answers are the same.")


if __name__ == "__main__":
    main()
