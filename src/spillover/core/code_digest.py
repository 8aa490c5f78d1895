"""A hash of the user's own code behind some objects, so that an edit to it is noticed."""

import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

from spillover.core.files import short_hash

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NEVER_THE_USERS = {"spillover", "torch", "torchvision", "timm", "transformers", *sys.stdlib_module_names}


def code_digest(objects: Iterable[object], with_values: bool) -> str | None:
    """It follows the names that the code uses, up to other people's libraries. None if there is no such code.

    `with_values` adds the numbers and text that the code reads from its module, closure or object.
    """
    objects = list(objects)
    packages = {_package(each) for each in objects} - _NEVER_THE_USERS
    facts = list(_Walk(packages, with_values).facts(objects))
    return short_hash(facts) if any(isinstance(fact, bytes) for fact in facts) else None


def _package(value: object) -> str:
    value = value.func if isinstance(value, partial) else value
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name or "builtins").partition(".")[0]


class _Walk:
    def __init__(self, packages: set[str], with_values: bool) -> None:
        self.packages, self.with_values, self.seen = packages, with_values, dict[int, object]()

    def _is_the_users(self, value: object) -> bool:
        package = _package(value)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self.packages or not (package in _NEVER_THE_USERS or file.startswith(_INSTALLED))

    def facts(self, value: object, names: Iterable[str] = ()) -> Iterator[object]:
        """`names` are those that the code at hand might look up in a module."""
        if value is None or isinstance(value, str | int | float):
            yield from [value] * self.with_values
        elif isinstance(value, ModuleType):
            members = vars(value) if self._is_the_users(value) else {}
            for name in sorted(members.keys() & set(names)):
                yield from self.facts(members[name], set(names) - {name})
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            if isinstance(value, FunctionType) and self._is_the_users(value):
                yield from self._of_function(value)
            elif hasattr(value, "__array__") and not isinstance(value, type):
                yield from [repr(value.tolist())] if self.with_values else ()  # type: ignore[attr-defined]
            for part in self._parts(value):
                yield from self.facts(part)

    def _parts(self, value: object) -> Iterable[object]:
        match value:
            case tuple() | list():
                return value
            case dict():
                return value.values()
            case partial():
                return value.func, value.args, value.keywords
            case MethodType():
                return value.__func__, value.__self__
            case staticmethod() | classmethod() | property():
                return [value.fget if isinstance(value, property) else value.__func__]
            case FunctionType():
                return [getattr(value, "__wrapped__", None)]
            case type() if self._is_the_users(value):
                own = (each for name, each in vars(value).items() if callable(each) or name[:2] != "__")
                return *value.__bases__, *own
            case _ if not isinstance(value, type) and self._is_the_users(type(value)):
                return type(value), getattr(value, "__dict__", None)
        return ()

    def _of_function(self, function: FunctionType) -> Iterator[object]:
        codes, names = [function.__code__], list[str]()
        for code in codes:
            codes += (each for each in code.co_consts if isinstance(each, CodeType))
            names += code.co_names
            yield from (code.co_code, code.co_names)
            # The order of a set changes from process to process.
            constants = (each for each in code.co_consts if not isinstance(each, CodeType))
            yield [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += (cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell))
        for value in (*used, function.__defaults__, function.__kwdefaults__):
            yield from self.facts(value, names)
