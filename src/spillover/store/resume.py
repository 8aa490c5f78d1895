"""The one rule for going on with earlier work: its settings are the same, or it is left alone."""

import json
from collections.abc import Collection, Iterator, Mapping
from textwrap import shorten

from spillover.core.errors import require, some

_IDENTITIES = ("identity", "code")


def require_same(
    earlier: Mapping[str, object],
    now: Mapping[str, object],
    found: str,
    advice: str,
    may_change: Collection[str] = (),
) -> None:
    """Every key of `now` is compared, but for inner ones that `may_change`. `found` starts the message."""

    def fixed(value: object) -> object:
        return (
            {key: each for key, each in value.items() if key not in may_change}
            if isinstance(value, dict)
            else value
        )

    changes = list(differences(*({key: fixed(each.get(key)) for key in now} for each in (earlier, now))))
    require(not changes, f"{found}: {some(changes, 3, '; ')}. {advice}")


def differences(before: object, now: object) -> Iterator[str]:
    """Name each setting that changed between two records."""
    return _differences(json.loads(json.dumps(before)), json.loads(json.dumps(now)), "")


def _differences(before: object, now: object, name: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        keys = [key for key in {**before, **now} if key not in _IDENTITIES]
        changes = [
            change
            for key in keys
            for change in _differences(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
        ]
        yield from changes or _changed_code(before, now, now.get("name", "the attack"))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for pair in zip(before, now, strict=True):
            yield from _differences(*pair, name)
    elif before != now:
        yield f"{name} was {shorten(str(before), 80)} and is now {shorten(str(now), 80)}"


def _changed_code(before: Mapping[str, object], now: Mapping[str, object], owner: object) -> Iterator[str]:
    for key in _IDENTITIES:
        if before.get(key) and before[key] != now.get(key):
            yield f"the code of {owner} has changed"
        # A model from a hub or a file is known by its weights, even where its code was not recorded.
        elif now.get(key) and not before.get(key) and not before.get("weights"):
            yield f"the release that wrote it did not record the code of {owner}, which may have changed"
