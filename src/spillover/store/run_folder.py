"""The run folder. Every file in it is written whole or not at all."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

from spillover.core.errors import SpilloverError, first_line, require
from spillover.core.files import (
    as_csv,
    exclusively,
    remove_leftovers,
    require_exists,
    require_writable,
    short_hash,
    write_text,
)
from spillover.core.statistics import Score
from spillover.store.ledger import Ledger, Spent
from spillover.store.records import (
    AUDIT,
    RUN,
    SUMMARY,
    Audit,
    Caution,
    Prediction,
    RunRecord,
    Sample,
    Summary,
    VictimEntry,
    VictimKey,
)
from spillover.store.resume import require_same

_PNG_END = b"IEND\xaeB`\x82"
_TABLES: dict[type, TypeAdapter[Any]] = {
    Sample: TypeAdapter(list[Sample]),
    Prediction: TypeAdapter(list[Prediction]),
}
ATTEMPTS = ".attempts"
_SUBFOLDERS = ("clean", "adversarial", ATTEMPTS)


def numbered_sample(index: int, source: str, label: int, target: int | None) -> Sample:
    """The number keeps outputs from colliding, and nothing of the name can leave the folder."""
    name = f"{index:06d}-{re.sub(r'[^A-Za-z0-9_-]', '_', PurePosixPath(source).stem)[:60]}.png"
    return Sample(source, label, f"clean/{name}", f"adversarial/{name}", target)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.report = self.path / "report.html"

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has_image(self, name: str) -> bool:
        """It is there to its last byte, which a machine that went down may have lost."""
        with suppress(OSError), (self.path / name).open("rb") as file:
            file.seek(-len(_PNG_END), os.SEEK_END)
            return file.read() == _PNG_END
        return False

    def picture(self, name: str) -> Image.Image:
        with self._reading(name), Image.open(self.path / name, formats=["PNG"]) as picture:
            return picture.copy()

    def by_step(self, steps: Iterable[int], last: int) -> dict[int, "RunFolder"]:
        """This folder holds the images after the `last` step. Earlier steps are runs inside it."""
        return {step: RunFolder(self.path / f"step-{step}") for step in steps if step < last} | {last: self}

    def ledger(self, key: object) -> Ledger:
        return Ledger(self.path / f".scoring-{short_hash(key)}")

    def require_usable(self) -> None:
        """The folder is new, empty, or a run: nothing of the user's can be overwritten."""
        require_writable(self.path / "run.json")
        if self.path.exists() and not self.has("run.json"):
            foreign = [file.name for file in self.path.iterdir() if not file.name.startswith(".")]
            require(not foreign, f"{self.path} is not empty and is not a run folder. Choose a new folder.")

    @contextmanager
    def locked(self, leads: bool = True) -> Iterator[None]:
        """Of the processes that share a job, the one that `leads` holds the lock."""
        for entry in (
            *(self.path / name for name in _SUBFOLDERS),
            *self.path.glob(".scoring-*"),
            *self.path.glob("step-*"),
        ):
            require(not entry.is_symlink(), f"{entry} is a link, and could lead outside the run.")
        with exclusively(self.path / ".lock", self.path) if leads else nullcontext():
            for name in ("", *_SUBFOLDERS) if leads else ():
                remove_leftovers(self.path / name)
            yield

    def read_record(self) -> RunRecord:
        require(self.has("run.json"), f"{self.path} is not a run folder: it has no run.json.")
        return RUN.read(self.path / "run.json")

    def read_finished_record(self) -> RunRecord:
        require_exists(self.path)
        record = self.read_record()
        require(self.has("summary.json"), f"{self.path} is not finished. Run the command that made it again.")
        return record

    def matching_record(
        self, settings: Mapping[str, object], may_change: Sequence[str] = ()
    ) -> RunRecord | None:
        """The record of an earlier command, if there was one. It must have had the same settings."""
        if not self.has("run.json"):
            return None
        earlier = self.read_record()
        require_same(
            earlier,
            settings,
            f"{self.path} holds a run with other settings",
            "Choose a new folder.",
            may_change,
        )
        return earlier

    def write_record(self, record: RunRecord) -> None:
        RUN.write(self.path / "run.json", record)

    def read_audit(self) -> Audit:
        return AUDIT.read(self.path / "audit.json")

    def write_audit(self, audit: Audit) -> Audit:
        return AUDIT.write(self.path / "audit.json", audit)

    def read_summary(self) -> Summary:
        return SUMMARY.read(self.path / "summary.json")

    def new_summary(self, spent: Sequence[Spent], images: int, warnings: list[Caution]) -> Summary:
        """From all that was spent on this many `images`, with no victims yet."""
        is_linf = self.read_record()["attack"]["budget"]["part"] == "LInf"
        return {
            "gradients_per_image": round(sum(each.gradients for each in spent) / images),
            "seconds_per_image": sum(each.seconds for each in spent) / images,
            "measured_eps": max(each.linf if is_linf else each.l2 for each in spent),
            "victims": [],
            "warnings": warnings,
        }

    def write_summary(self, summary: Summary) -> Summary:
        return SUMMARY.write(self.path / "summary.json", summary)

    def read_samples(self) -> list[Sample]:
        samples = self._read_table("samples.csv", Sample)
        for name in (name for sample in samples for name in (sample.clean, sample.adversarial)):
            require(
                re.fullmatch(r"(clean|adversarial)/[\w-]+\.png", name),
                f"{self.path / 'samples.csv'} points to '{name}', outside the run's images.",
            )
        return samples

    def write_samples(self, samples: Sequence[Sample]) -> None:
        columns = len(Sample._fields) - (samples[0].target is None)
        table = as_csv(Sample._fields[:columns], (sample[:columns] for sample in samples))
        write_text(self.path / "samples.csv", table)

    def read_predictions(self, summary: Summary) -> list[Prediction]:
        """The summary is written last, so rows that it does not list come from an interrupted evaluation."""
        scored = {(entry["name"], entry["defense"] or "") for entry in summary["victims"]}
        rows = self._read_table("predictions.csv", Prediction) if scored else []
        return [row for row in rows if (row.victim, row.defense) in scored]

    def add_victim(
        self, summary: Summary, victim: VictimKey, clean: Sequence[int], adversarial: Sequence[int]
    ) -> Summary:
        """Score a victim's answers for every sample, and save them with those that `summary` lists."""
        samples, role = self.read_samples(), _role_of(victim["weights_hash"], self.read_record())
        rows = [
            Prediction(sample.source, victim["name"], victim["defense"] or "", sample.label, *answers)
            for sample, *answers in zip(samples, clean, adversarial, strict=True)
        ]
        repeats = set(summary.get("repeats", ()))
        counted = [
            (*row[-2:], row.label, sample.target)
            for place, (row, sample) in enumerate(zip(rows, samples, strict=True))
            if place not in repeats
        ]
        before, after, labels, targets = zip(*counted, strict=True)
        score = Score.of(before, after, labels, None if samples[0].target is None else targets)
        entry: VictimEntry = {**victim, "role": role, "black_box": role == "victim", **vars(score)}  # type: ignore[typeddict-item]
        table = as_csv(Prediction._fields, [*self.read_predictions(summary), *rows])
        write_text(self.path / "predictions.csv", table)
        return self.write_summary({**summary, "victims": [*summary["victims"], entry]})

    def _read_table[Row: (Sample, Prediction)](self, name: str, kind: type[Row]) -> list[Row]:
        with self._reading(name):
            text = (self.path / name).read_bytes().decode("utf-8-sig")
            rows = csv.DictReader(io.StringIO(text, newline=""))
            cells = [{key: value.removeprefix("'") for key, value in row.items()} for row in rows]
            return _TABLES[kind].validate_python(cells)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, AttributeError, csv.Error) as error:
            raise SpilloverError(
                f"{self.path / name} is missing or damaged ({first_line(error)})."
            ) from error


def _role_of(weights_hash: str, record: RunRecord) -> str:
    refinements = [settings for prepared in record["prepared"] for settings in prepared["refinements"]]
    validators = [model for settings in refinements for model in settings.get("validators", ())]
    validators += record.get("validators", ())
    for role, models in (("surrogate", record["surrogates"]), ("validator", validators)):
        if any(model["weights_hash"] == weights_hash for model in models):
            return role
    return "victim"
