"""Find the clean image behind each image that another tool made."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from spillover.core.errors import require, some
from spillover.data.dataset import Item
from spillover.data.images import SUFFIXES


class Pairing(NamedTuple):
    """`partners` holds adversarial images, by their clean images' names. `extra` names those left over."""

    partners: dict[str, Item]
    extra: list[str]


def paired(adversarial: Sequence[Item], clean: Sequence[Item]) -> Pairing:
    """By file name, whatever the extensions. Among namesakes, the folders above them decide."""
    namesakes: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for item in clean:
        parts = _parts(item.source)
        namesakes[parts[0]][item.source] = parts
    # For each clean name, the claims on it by how many parts of the two paths agree.
    claims: dict[str, dict[int, list[tuple[Item, list[str]]]]] = defaultdict(lambda: defaultdict(list))
    exact = {tuple(parts): source for found in namesakes.values() for source, parts in found.items()}
    is_unique = len(exact) == sum(map(len, namesakes.values()))
    for item in adversarial:
        parts = _parts(item.source)
        # Classes often number their files alike, and comparing all with all would then take long.
        if is_unique and (source := exact.get(tuple(parts))):
            claims[source][len(parts) + 1].append((item, [source]))
            continue
        shared = {
            source: sum(takewhile(bool, map(eq, parts, own))) for source, own in namesakes[parts[0]].items()
        }
        most = max(shared.values(), default=0)
        best = [source for source, count in shared.items() if count == most]
        # Between a.png and a.jpg in the clean data, only the extension can decide.
        best = [item.source] if item.source in best else best
        for source in best:
            claims[source][most].append((item, best))
    partners = {}
    for source, by_agreement in claims.items():
        (item, candidates), *others = by_agreement[max(by_agreement)]
        require(
            len(candidates) == 1,
            f"{item.source} could be made from any of {some(candidates)}. Keep the clean images' folders, or "
            "give them different names.",
        )
        require(
            not others,
            f"{some([item.source, *(other.source for other, _ in others)])} all stand for {source}. Keep one "
            "of them, or give the folder of one attack.",
        )
        partners[source] = item
    used = {item.source for item in partners.values()}
    return Pairing(partners, [item.source for item in adversarial if item.source not in used])


def _parts(source: str) -> list[str]:
    """From the file's name up. Tools add extensions, as in a.JPEG.png, and macOS decomposes accents."""
    *folders, name = unicodedata.normalize("NFC", source).split("/")
    while "." in name[1:] and name.lower().endswith((*SUFFIXES, ".npy")):
        name = name.rpartition(".")[0]
    return [name, *folders[::-1]]
