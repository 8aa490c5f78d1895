"""Every method that a spec can name: the built-in ones, then those of installed packages."""

from functools import cache
from importlib.metadata import entry_points

from spillover.core.errors import SpilloverError, first_line, unknown
from spillover.methods import catalog  # noqa: F401
from spillover.methods.aliases import ALIASES, bare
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


def find_methods(name: str) -> list[Method]:
    """The method of that name, or else those that the name stands for in other libraries."""
    if name not in METHODS:
        _load_plugins()
    if name in METHODS:
        return [METHODS[name]]
    meanings = ALIASES | {bare(known): (known,) for known in METHODS}
    if bare(name) not in meanings:
        # Among names this short, swapped letters are a better guess than a shared pair of them.
        raise unknown("attack", name, [each for each in METHODS if sorted(each) == sorted(name)] or METHODS)
    return [METHODS[each] for each in meanings[bare(name)]]


def list_methods() -> list[MethodEntry]:
    """Each method's name, summary, paper, needs, gradients per image, and options with their defaults.

    Example:
        >>> spillover.list_methods()[0]["name"]
        'noise'
    """
    _load_plugins()
    return [each.describe() for each in METHODS.values()]
