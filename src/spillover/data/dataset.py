"""Images with their labels, wherever they came from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from spillover.core.errors import Problems, SpilloverError, require, some
from spillover.core.keywords import spelled
from spillover.core.progress import Progress
from spillover.core.team import Team
from spillover.data.images import Framing, Stored, verify
from spillover.data.pipeline import in_batches, read_ahead
from spillover.store.records import DataEntry

_CHECKED_AT_ONCE = 64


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

    def verified(self, skip_bad: bool, problems: Problems, progress: Progress, team: Team) -> "Dataset":
        """Decode every file once, so that a bad one is named before any long work, and hash the data.

        Bad files are left out either way, so that the other checks can go on.
        """
        mine = team.share(self.items)
        progress.start("Checking images", len(mine))
        results: list[bytes | str] = []
        for digests in read_ahead(_digests, in_batches(mine, _CHECKED_AT_ONCE), workers=4):
            results += digests
            progress.advance(len(digests))
        digest, good, faults = hashlib.sha256(), [], {}
        for item, result in zip(self.items, team.gather_shares(results), strict=True):
            if isinstance(result, bytes):
                good.append(item)
                digest.update(result + repr((item.source, item.label, item.target)).encode())
            else:
                faults[item.source] = result
        named = some(faults.values(), 20, " ")
        require(good, named)
        with problems:
            require(
                skip_bad or not faults,
                f"{named} Pass {spelled('skip_bad', True)} to go on without such files.",
            )
        return replace(self, items=good, skipped=tuple(faults), hash=digest.hexdigest())


def _digests(items: Sequence[Item]) -> list[bytes | str]:
    results: list[bytes | str] = []
    for item in items:
        try:
            results.append(verify(item.path))
        except SpilloverError as error:
            results.append(str(error))
    return results
