"""Which images are audited. Their pixels decide, so names, order, format and copies change nothing."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from spillover.core.errors import require, some
from spillover.core.progress import Progress
from spillover.data.dataset import Dataset, Item
from spillover.data.images import open_picture
from spillover.data.pipeline import in_batches, read_ahead

_READ_AT_ONCE, _READERS = 64, 4


def picture_key(item: Item) -> str:
    picture = open_picture(item.path).convert("RGB")
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).hexdigest()


def in_fair_order(dataset: Dataset, seed: int, progress: Progress) -> Dataset:
    """Each picture once, in an order whose every start is a fair sample of the classes."""
    progress.start("Reading images", len(dataset.items))
    copies: dict[str, list[Item]] = defaultdict(list)
    batches = in_batches(dataset.items, _READ_AT_ONCE)
    for items, keys in zip(
        batches, read_ahead(lambda items: [*map(picture_key, items)], batches, _READERS), strict=True
    ):
        for item, key in zip(items, keys, strict=True):
            copies[key].append(item)
        progress.advance(len(items))
    clashes = {key: items for key, items in copies.items() if len({item.label for item in items}) > 1}
    kept = {
        key: min(items, key=lambda item: item.source) for key, items in copies.items() if key not in clashes
    }
    require(kept, "Every picture has identical copies under other labels, so none can be audited.")
    notes = list(dataset.notes)
    if repeats := sum(len(copies[key]) - 1 for key in kept):
        notes.append(f"{repeats} images are duplicates of others, so each picture is counted once.")
    if clashes:
        named = (" and ".join(sorted(item.source for item in items)[:3]) for items in clashes.values())
        notes.append(
            f"Identical pictures with different labels were left out: {some(sorted(named), 10, '; ')}."
        )
    return replace(dataset, items=stratified(kept, seed), notes=tuple(notes))


def stratified(items: dict[str, Item], seed: int) -> list[Item]:
    def draw(*key: object) -> float:
        return int.from_bytes(hashlib.sha256(repr((seed, key)).encode()).digest()[:6]) / 2**48

    by_class: dict[object, list[str]] = defaultdict(list)
    for key in sorted(items, key=draw):
        by_class[items[key].label].append(key)
    places = {
        key: (rank + draw(keys[0], "class")) / len(keys)
        for keys in by_class.values()
        for rank, key in enumerate(keys)
    }
    return [items[key] for key in sorted(places, key=places.__getitem__)]


def unseen(spare: Sequence[Item], audited: Sequence[Item]) -> list[Item]:
    """Without copies of audited images."""
    taken = set(map(picture_key, audited)) if spare else set()
    return [item for item in spare if picture_key(item) not in taken]
