"""Every method that a spec can name: the built-in ones, then those of installed packages."""

from functools import cache
from importlib.metadata import entry_points

from spillover.core.errors import SpilloverError, first_line, unknown
from spillover.methods import catalog  # noqa: F401
from spillover.methods.recipe import METHODS, Method, MethodEntry


@cache
def _load_plugins() -> None:
    for entry in sorted(entry_points(group="spillover.methods"), key=lambda entry: entry.name):
        try:
            entry.load()
        except Exception as error:
            raise SpilloverError(
                f"The methods in {entry.value} could not be loaded ({first_line(error)})."
            ) from error


def find_method(name: str) -> Method:
    if name not in METHODS:
        _load_plugins()
    if name not in METHODS:
        raise unknown("attack", name, METHODS)
    return METHODS[name]


def list_methods() -> list[MethodEntry]:
    """Each method's name, summary, paper, needs, gradients per image, and options with their defaults.

    Example:
        >>> spillover.list_methods()[0]["name"]
        'noise'
    """
    _load_plugins()
    return [each.describe() for each in METHODS.values()]
