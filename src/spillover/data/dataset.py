"""Images with their labels, wherever they came from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from spillover.core.errors import Problems, ResourceError, SpilloverError, require, some
from spillover.core.keywords import spelled
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.data.depth import shared_windows
from spillover.data.images import Framing, Stored, Verified, Windowed, verify
from spillover.data.pipeline import in_batches, read_ahead
from spillover.store.records import DataEntry

_CHECKED_AT_ONCE = 64
# On smaller files, threads spend longer passing the interpreter's lock than they save.
_BYTES_FOR_THREADS = 30_000


class Item(NamedTuple):
    """`source` is the image's name within the data. A class is an index from 0, or a name until resolved."""

    source: str
    path: Stored
    label: int | str | None = None
    target: int | str | None = None


@dataclass(frozen=True)
class Dataset:
    """`labels_from` says where the labels were found, and is None if there are none.

    `class_order` holds the names of the data's own classes, in its own order. `scratch` keeps a temporary
    folder alive.
    """

    items: list[Item]
    labels_from: str | None = None
    label_base: int = 0
    class_order: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    hash: str = ""
    scratch: object = field(default=None, repr=False)

    def describe(self, framing: Framing) -> DataEntry:
        return {
            "images": len(self.items),
            "labels_from": self.labels_from,
            "label_base": self.label_base,
            "skipped": list(self.skipped),
            "notes": list(self.notes),
            "hash": self.hash,
            "shape": list(framing.shape),
            "resize": framing.resize,
        }

    def unlabelled(self) -> "Dataset":
        items = [Item(item.source, item.path) for item in self.items]
        return replace(self, items=items, labels_from=None, class_order=())

    def noting(self, *notes: str) -> "Dataset":
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def verified(self, skip_bad: bool, problems: Problems, progress: Progress, team: Team) -> "Dataset":
        """Check every file, so that a bad one is named before any long work; hash the data; and give
        deep images their window.

        Bad files are left out either way, so that the other checks can go on.
        """
        mine = team.share(self.items)
        progress.start("Checking images", len(mine))
        results: list[Verified | str] = []
        check = partial(_checked, sound_tables=set())
        for batch in read_ahead(check, in_batches(mine, _CHECKED_AT_ONCE), _workers(mine)):
            results += batch
            progress.advance(len(batch))
        digest, good, faults, extents = hashlib.sha256(), [], {}, {}
        for item, result in zip(self.items, team.gather_shares(results), strict=True):
            if isinstance(result, str):
                faults[item.source] = result
                continue
            good.append(item)
            digest.update(result.digest + repr((item.source, item.label, item.target)).encode())
            if result.extent:
                extents[item.source] = result.extent
        named = some(faults.values(), 20, " ")
        require(good, named)
        with problems:
            require(
                skip_bad or not faults,
                f"{named} Pass {spelled('skip_bad', True)} to go on without such files.",
            )
        windows, notes = shared_windows(extents)
        for index, item in enumerate(good):
            if item.source in extents and not isinstance(item.path, Windowed):
                good[index] = item._replace(path=Windowed(item.path, windows[extents[item.source].kind]))
        return replace(self, items=good, skipped=tuple(faults), hash=digest.hexdigest()).noting(*notes)


def _workers(items: Sequence[Item]) -> int:
    files = [item.path for item in items[:16] if isinstance(item.path, Path) and item.path.is_file()]
    return 4 if sum(file.stat().st_size for file in files) > _BYTES_FOR_THREADS * len(files) else 1


def _checked(items: Sequence[Item], sound_tables: set[bytes]) -> list[Verified | str]:
    results: list[Verified | str] = []
    for item in items:
        try:
            results.append(verify(item.path, sound_tables))
        except ResourceError:
            raise
        except SpilloverError as error:
            results.append(str(error))
    return results
