"""An option is declared once. Its Python keyword, its flag and its line in the reference derive from that."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, NamedTuple, Self

from spillover.core.errors import nearest

FROM_COMMAND_LINE = ContextVar("from_command_line", default=False)


class Help(NamedTuple):
    """`flag` is the type that the command line reads, or None for Python alone. `shown` names the default."""

    text: str
    flag: Any
    metavar: str | None
    shown: str | None


def option(default: object, text: str, flag: Any = str, metavar: str = "", shown: str = "") -> Any:
    return field(default=default, metadata={"help": Help(text, flag, metavar or None, shown or None)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """One concern's options. A command's options inherit from the concerns that it has."""

    def into[Result](self, kind: type[Result], **changes: object) -> Result:
        """The options that `kind` shares with these."""
        shared = {each.name for each in fields(kind)} & vars(self).keys()  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in shared} | changes)

    @classmethod
    def of(cls, function: str, keywords: dict[str, object]) -> Self:
        known = [each.name for each in fields(cls)]
        for name in keywords.keys() - known:
            raise TypeError(f"{function}() has no keyword '{name}'.{nearest(name, known)}")
        return cls(**keywords)


def with_keywords[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Replace the parameter `options` by one keyword for each of its fields."""
    signature = inspect.signature(function)
    *own, last = signature.parameters.values()
    kind, names = last.annotation, {parameter.name for parameter in own}

    @wraps(function)
    def call(*arguments: object, **keywords: object) -> Result:
        direct = {name: keywords.pop(name) for name in names & keywords.keys()}
        return function(*arguments, **direct, options=kind.of(function.__name__, keywords))

    added = [
        last.replace(name=each.name, default=each.default, annotation=each.type) for each in fields(kind)
    ]
    lines = "".join(f"\n    {each.name}: {each.metadata['help'].text}" for each in fields(kind))
    call.__doc__ = (inspect.getdoc(function) or "").replace(
        "\n\nExample:", f"\n\nOptions:{lines}\n\nExample:"
    )
    call.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    return call


def flag_of(name: str) -> str:
    """Python keeps the word `import` for itself."""
    return "--import" if name == "imports" else f"--{name.replace('_', '-')}"


def spelled(name: str, value: object = ...) -> str:
    """An option as this user would write it: `--label-base 0` in a shell, and `label_base=0` in Python."""
    if FROM_COMMAND_LINE.get():
        return flag_of(name) + ("" if value is ... or value is True else f" {value}")
    return f"{name}=" + ("" if value is ... else repr(value))
