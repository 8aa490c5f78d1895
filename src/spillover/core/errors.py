"""Errors whose message is meant for the user."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_MOST_PROBLEMS = 30
# oneDNN reports a failed allocation as the last of these; with "descriptor" it means an unsupported layer.
_NO_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|bad_alloc|_alloc_failed|allocation_failed"
    "|failed to allocate|invalid buffer size|could not create a primitive(?! descriptor)",
    re.IGNORECASE,
)


class SpilloverError(ValueError):
    """Bad input, or a result that cannot be trusted. The command prints the message and exits with 2."""


class CaptureError(SpilloverError):
    """A model that cannot be turned into a faithful graph."""


class BrokenGradientError(SpilloverError):
    """An attack that could not move an image, which would otherwise pass for a robust victim."""


class NoGradientError(SpilloverError):
    """A model whose weights cannot be attacked."""


class ResourceError(SpilloverError):
    """A failure that says nothing about a model, so nothing may fall back on account of it."""


class ServerError(ResourceError):
    """A request that got no usable answer."""


class OutOfMemoryError(ResourceError):
    """Work that does not fit on its device."""


class WeakerAttackWarning(UserWarning):
    """The attack that ran is weaker than the one that was asked for."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Compilers and loaders wrap the allocator's error, so its causes count too."""
    if error is None:
        return False
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    is_described = not isinstance(error, SpilloverError) and _NO_MEMORY.search(str(error))
    return is_named or bool(is_described) or is_out_of_memory(error.__cause__)


def raise_resource_error(error: BaseException) -> None:
    """Call this first wherever a failure is about to be blamed on a model."""
    if isinstance(error, ResourceError):
        raise error
    if is_out_of_memory(error):
        raise OutOfMemoryError(
            f"There is not enough memory ({first_line(error)}). Free some, or choose another device."
        ) from error


class Problems:
    """Use `with problems:` around each check, then `raise_any`, so that the user learns of all at once."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, SpilloverError):
            self._messages |= dict.fromkeys(str(error).splitlines())
            if len(self._messages) > _MOST_PROBLEMS:
                self._messages["There may be more problems."] = None
                self.raise_any()
        return isinstance(error, SpilloverError)

    def raise_any(self) -> None:
        if self._messages:
            raise SpilloverError("\n".join(self._messages)) from None


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest valid choice, if there is any."""
    matches = get_close_matches(name, list(choices), n=1, cutoff=0)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def unknown(what: str, name: str, choices: Iterable[str]) -> SpilloverError:
    return SpilloverError(f"Unknown {what} '{name}'.{nearest(name, choices)}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise SpilloverError(message)


def require_in(what: str, value: float | None, interval: str) -> None:
    """`interval` is written as in mathematics, such as "(0, 1]". None stands for a default, and passes."""
    low, high = map(float, interval[1:-1].split(","))
    require(
        value is None
        or low < value < high
        or (value == low and interval[0] == "[")
        or (value == high and interval[-1] == "]"),
        f"{what} must lie in {interval}; got {value}.",
    )


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def some(items: Iterable[str], most: int = 5, separator: str = ", ") -> str:
    listed = list(items)
    return separator.join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
