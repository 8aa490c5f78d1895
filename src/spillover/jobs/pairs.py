"""Images that another tool made, each beside its clean image as that tool saw it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import IO, Literal

import numpy as np
from PIL import Image

from spillover.core.budget import Budget, LInf
from spillover.core.errors import Problems, require, some
from spillover.core.keywords import spelled
from spillover.core.options import Data, DataOptions, EvaluateImagesOptions
from spillover.core.tensors import to_levels
from spillover.data.dataset import Dataset, Item
from spillover.data.images import ArrayImage, Framing, open_picture, to_picture, to_tensor
from spillover.data.pairing import paired
from spillover.data.pipeline import read_ahead
from spillover.data.resizing import USUAL, Pair, Resizing, likeliest
from spillover.data.sources import open_dataset, shown_as
from spillover.jobs.attempt import measured
from spillover.jobs.job import Job
from spillover.store.ledger import Spent

_TRIED_FOR_RESIZING = 6


@dataclass(frozen=True)
class Pairs:
    """`clean` and `made` hold the same number of images, in the same order."""

    clean: Dataset
    made: Dataset
    missing: list[str]
    extra: list[str]
    budget: Budget
    clip: bool

    @classmethod
    def open(
        cls,
        job: Job,
        adversarial: Data,
        data: Data,
        budget: Budget,
        options: EvaluateImagesOptions,
        problems: Problems,
    ) -> "Pairs":
        limit = options.limit
        require(limit is None or limit > 0, f"The limit must be at least 1; got {limit}.")
        made = open_dataset(adversarial, DataOptions(ignore_labels=True))
        clean = open_dataset(data, options.into(DataOptions, limit=None))
        partners, extra = paired(made.items, clean.items)
        require(
            partners,
            f"No image in {shown_as(adversarial)} has the name of one in {shown_as(data)}: the first are "
            f"{made.items[0].source} and {clean.items[0].source}. Only the extensions may differ.",
        )
        clean = replace(clean, items=clean.items[:limit]).verified(
            options.skip_bad, problems, job.progress, job.team
        )
        missing = [item.source for item in clean.items if item.source not in partners]
        require(
            not missing or (options.subset and len(missing) < len(clean.items)),
            f"{shown_as(adversarial)} lacks {len(missing)} of the {len(clean.items)} clean images: "
            f"{some(missing)}. A tool that saves only its successes would look too strong. If it was given "
            f"only some, pass {spelled('subset', True)}.",
        )
        made = replace(made, items=[partners[item.source] for item in clean.items if item.source in partners])
        made = made.verified(options.skip_bad, problems, job.progress, job.team)
        sound = {item.source for item in made.items}
        kept = [
            item for item in clean.items if item.source in partners and partners[item.source].source in sound
        ]
        with problems:
            require(
                not options.targeted or all(item.target is not None for item in kept),
                f"The targets that the tool aimed at are not known. Give {shown_as(data)} a label file "
                "with a targeted_label column.",
            )
        clean = replace(clean, items=kept, skipped=clean.skipped + made.skipped).noting(*made.notes)
        return cls(clean, made, missing, extra, budget, options.clip)

    @cached_property
    def _looks(self) -> list[tuple[tuple[int, int], bool, bool]]:
        """Each adversarial image's size, whether it is grey, and whether its clean image has another size."""

        def look(row: int) -> tuple[tuple[int, int], bool, bool]:
            clean, made = (open_picture(each.items[row].path) for each in (self.clean, self.made))
            return made.size, made.mode == "L", clean.size != made.size

        return list(read_ahead(look, range(len(self.made.items))))

    @cached_property
    def sizes(self) -> set[tuple[int, int]]:
        return {size[::-1] for size, _, _ in self._looks}

    @cached_property
    def channels(self) -> int:
        return 1 if all(is_grey for _, is_grey, _ in self._looks) else 3

    @cached_property
    def _resizing(self) -> Resizing | None:
        """One way for all, since a choice for each image would flatter the tool."""
        rows = [row for row, (*_, differs) in enumerate(self._looks) if differs]
        tried = [self._pictures(row) for row in rows[:: -(-len(rows) // _TRIED_FOR_RESIZING) or 1]]
        return (
            likeliest(tried, lambda *pair: self.size_of(measured(*map(np.asarray, pair)))) if rows else None
        )

    @property
    def resized(self) -> str | None:
        return str(self._resizing) if self._resizing else None

    def size_of(self, change: Spent) -> float:
        return change.linf if isinstance(self.budget, LInf) else change.l2

    def _pictures(self, row: int) -> Pair:
        mode = "L" if self.channels == 1 else "RGB"
        clean, made = (open_picture(each.items[row].path).convert(mode) for each in (self.clean, self.made))
        return clean, made

    def aligned(self, row: int) -> Pair:
        """The clean picture as the tool saw it, and the tool's."""
        clean, made = self._pictures(row)
        return (self._resizing or USUAL)(clean, made.size), made

    def within_budget(self, clean: Image.Image, made: Image.Image) -> Image.Image:
        before, after = to_tensor(clean)[None], to_tensor(made)[None]
        return to_picture(to_levels(self.budget.to_grid(self.budget.project(after, before), before))[0])

    def notes(self, framing: Framing) -> Iterator[str]:
        if self.resized:
            yield (
                f"The clean images have other sizes, and were compared after {self.resized}: the nearest "
                "of the usual ways. If the tool did otherwise, the measured change is too high; give its own "
                "clean images."
            )
        if len(self.sizes) > 1:
            yield (
                f"The images differ in size. Each was measured at its own, and then resized to "
                f"{'x'.join(map(str, framing.size))} for the victims, which can weaken an attack."
            )
        if any(map(_is_jpeg, self.made.items)):
            yield "Some images are JPEG files. Their compression counts as change, and weakens an attack."
        if self.extra:
            yield f"{len(self.extra)} files match no clean image, and were left out: {some(self.extra)}."


def _is_jpeg(item: Item) -> bool:
    """Tools keep the clean file's name even where they save a PNG file under it."""
    with item.path.open("rb") as file:
        return file.read(2) == b"\xff\xd8"


@dataclass(frozen=True)
class AsSeen:
    """A clean image as the tool saw it. It opens as a .npy file."""

    pairs: Pairs
    row: int

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return ArrayImage(np.asarray(self.pairs.aligned(self.row)[0]), "").open(mode)
