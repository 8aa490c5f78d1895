"""Errors whose message is meant for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class SpilloverError(ValueError):
    """Bad input, or a result that cannot be trusted. The command prints the message and exits with 2."""


class CaptureError(SpilloverError):
    """A model that cannot be turned into a faithful graph."""


class BrokenGradientError(SpilloverError):
    """An attack that could not move an image, which would otherwise pass for a robust victim."""


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest valid choice, if there is any."""
    matches = get_close_matches(name, list(choices), n=1, cutoff=0)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def unknown(what: str, name: str, choices: Iterable[str]) -> SpilloverError:
    return SpilloverError(f"Unknown {what} '{name}'.{nearest(name, choices)}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpilloverError(message)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def some(items: Iterable[str], most: int = 5, separator: str = ", ") -> str:
    listed = list(items)
    return separator.join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
