"""The run folder. Every file in it is written whole or not at all."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from spillover.core.errors import SpilloverError, first_line, require, some
from spillover.core.files import (
    as_csv,
    check_format_version,
    differences,
    exclusively,
    remove_leftovers,
    replacing,
    require_exists,
    require_writable,
    short_hash,
    write_json,
    write_text,
)
from spillover.core.team import ALONE, Team

FORMAT_VERSION = 1
_PNG_END = b"IEND\xaeB`\x82"
_SUBFOLDERS = ("clean", "adversarial")


class Sample(NamedTuple):
    source: str
    label: int
    clean: str
    adversarial: str
    target: int | None = None

    @classmethod
    def numbered(cls, index: int, source: str, label: int, target: int | None) -> "Sample":
        """The number keeps outputs from colliding, and nothing of the name can leave the folder."""
        name = f"{index:06d}-{re.sub(r'[^A-Za-z0-9_-]', '_', PurePosixPath(source).stem)[:60]}.png"
        return cls(source, label, f"clean/{name}", f"adversarial/{name}", target)


class Prediction(NamedTuple):
    source: str
    victim: str
    defense: str
    label: int
    clean_prediction: int
    adversarial_prediction: int


class Chunks:
    """One victim's predictions so far, so that an interrupted evaluation loses only its last few."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _file(self, rows: Sequence[int]) -> Path:
        return self.folder / f"{rows[0]}-{rows[-1]}.json"

    def read(self, rows: Sequence[int]) -> list[int]:
        return json.loads(self._file(rows).read_bytes())

    def has(self, rows: Sequence[int]) -> bool:
        with suppress(OSError, ValueError):
            return len(self.read(rows)) == len(rows)
        return False

    def write(self, rows: Sequence[int], predicted: list[int]) -> None:
        with replacing(self._file(rows)) as scratch:
            scratch.write_text(json.dumps(predicted))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.report = self.path / "report.html"

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has_images(self, sample: Sample) -> bool:
        """Both files are there to their last byte, which a machine that went down may have lost."""
        return all(_is_whole(self.path / name) for name in (sample.clean, sample.adversarial))

    def chunks(self, victim: object) -> Chunks:
        return Chunks(self.path / f".scoring-{short_hash(victim)}")

    def require_usable(self) -> None:
        """The folder is new, empty, or a run: nothing of the user's can be overwritten."""
        require_writable(self.path / "run.json")
        if self.path.exists() and not self.has("run.json"):
            foreign = [file.name for file in self.path.iterdir() if not file.name.startswith(".")]
            require(not foreign, f"{self.path} is not empty and is not a run folder. Choose a new folder.")

    @contextmanager
    def locked(self, team: Team = ALONE) -> Iterator[None]:
        for entry in (*(self.path / name for name in _SUBFOLDERS), *self.path.glob(".scoring-*")):
            require(not entry.is_symlink(), f"{entry} is a link, and could lead outside the run.")
        with exclusively(self.path / ".lock", self.path) if team.leads else nullcontext():
            for name in ("", *_SUBFOLDERS) if team.leads else ():
                remove_leftovers(self.path / name)
            yield

    def read_record(self) -> dict[str, Any]:
        require(self.has("run.json"), f"{self.path} is not a run folder: it has no run.json.")
        with self._reading("run.json") as text:
            record = json.loads(text)
            check_format_version(record, FORMAT_VERSION, self.path)
        return record

    def read_finished_record(self) -> dict[str, Any]:
        require_exists(self.path)
        record = self.read_record()
        require(self.has("summary.json"), f"{self.path} is not finished. Run the command that made it again.")
        return record

    def matching_record(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """The record of an earlier command, if there was one. It must have had the same settings."""
        if not self.has("run.json"):
            return None
        earlier = self.read_record()
        changes = list(differences({key: earlier.get(key) for key in settings}, settings))
        require(
            not changes,
            f"{self.path} holds a run with other settings: {some(changes, 3, '; ')}. Choose a new folder.",
        )
        return earlier

    def read_audit(self) -> dict[str, Any]:
        with self._reading("audit.json") as text:
            audit = json.loads(text)
            check_format_version(audit, FORMAT_VERSION, self.path / "audit.json")
        return audit

    def write_audit(self, audit: dict[str, Any]) -> None:
        write_json(self.path / "audit.json", {"format_version": FORMAT_VERSION, **audit})

    def write_record(self, record: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format_version": FORMAT_VERSION, **record})

    def read_summary(self) -> dict[str, Any]:
        with self._reading("summary.json") as text:
            return json.loads(text)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", summary)

    def read_samples(self) -> list[Sample]:
        with self._reading("samples.csv") as text:
            samples = [
                Sample(
                    row["source"],
                    int(row["label"]),
                    row["clean"],
                    row["adversarial"],
                    int(row["target"]) if "target" in row else None,
                )
                for row in _rows(text)
            ]
        for sample in samples:
            for name in (sample.clean, sample.adversarial):
                require(
                    re.fullmatch(r"(clean|adversarial)/[\w-]+\.png", name),
                    f"{self.path / 'samples.csv'} points to '{name}', outside the run's images.",
                )
        return samples

    def write_samples(self, samples: Sequence[Sample]) -> None:
        columns = len(Sample._fields) - (samples[0].target is None)
        self._write_table("samples.csv", Sample._fields[:columns], (sample[:columns] for sample in samples))

    def read_predictions(self) -> list[Prediction]:
        if not self.has("predictions.csv"):
            return []
        with self._reading("predictions.csv") as text:
            kinds = Prediction.__annotations__.items()
            return [Prediction(*(kind(row[name]) for name, kind in kinds)) for row in _rows(text)]

    def write_predictions(self, predictions: Iterable[Prediction]) -> None:
        self._write_table("predictions.csv", Prediction._fields, predictions)

    @contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            yield (self.path / name).read_bytes().decode("utf-8-sig")
        except SpilloverError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, csv.Error) as error:
            raise SpilloverError(
                f"{self.path / name} is missing or damaged ({first_line(error)})."
            ) from error

    def _write_table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        write_text(self.path / name, as_csv(header, rows))


def _is_whole(image: Path) -> bool:
    with suppress(OSError), image.open("rb") as file:
        file.seek(-len(_PNG_END), os.SEEK_END)
        return file.read() == _PNG_END
    return False


def _rows(text: str) -> Iterator[dict[str, str]]:
    for row in csv.DictReader(io.StringIO(text, newline="")):
        yield {key: value.removeprefix("'") for key, value in row.items()}
