"""A kind of JSON file: its record's type and its version. Every one is read and written here."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spillover.core.errors import SpilloverError, first_line, require
from spillover.core.files import MAX_BYTES, write_text


@dataclass(frozen=True)
class Format[Record]:
    """`migrations` maps an older version to the function that raises its content by one version.

    `maker` is the command that makes a file which users name themselves. Such a file's size is limited.
    `assumed` is the version of a file that states none.
    """

    what: str
    kind: type[Record]
    version: int = 1
    migrations: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)
    maker: str = ""
    assumed: int | None = None

    @cached_property
    def _adapter(self) -> TypeAdapter[Record]:
        return TypeAdapter(self.kind)

    def read(self, path: Path) -> Record:
        if self.maker:
            require(path.is_file(), f"The {self.what} {path} does not exist. Make one with {self.maker}.")
            require(
                path.stat().st_size <= MAX_BYTES,
                f"{path} is larger than {MAX_BYTES // 10**6} MB, so it is no {self.what}.",
            )
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise SpilloverError(f"{path} is missing or damaged ({error.strerror}).") from None
        except (ValueError, RecursionError) as error:
            raise SpilloverError(f"{path} is damaged, or not a JSON file ({first_line(error)}).") from None
        return self.parse(content, path)

    def parse(self, content: object, path: Path) -> Record:
        version = content.get("format_version", self.assumed) if isinstance(content, dict) else None
        if not isinstance(version, int) or version < 1:
            raise SpilloverError(f"{path} has no format version, so spillover did not write it.")
        require(
            version <= self.version,
            f"{path} is in format {version}, but this spillover reads up to format {self.version}. "
            "Upgrade spillover.",
        )
        try:
            for older in range(version, self.version):
                content = self.migrations[older](content)
            return self._adapter.validate_python(content)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = " ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
        except (LookupError, TypeError) as error:
            reason = first_line(error)
        raise SpilloverError(f"{path} is not a valid {self.what}: {reason}")

    def write(self, path: Path, record: Record, durable: bool = True) -> Record:
        """Returns the record as a later `read` will. A file that can be made again need not be `durable`."""
        content = dict(record) if isinstance(record, Mapping) else asdict(record)  # type: ignore[call-overload]
        text = json.dumps({"format_version": 0, **content} | {"format_version": self.version}, indent=1)
        checked = self.parse(json.loads(text), path)
        write_text(path, text + "\n", durable)
        return checked
