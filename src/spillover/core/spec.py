"""Parse specs such as `fpr(blocks=[0, 4])+di`. A spec is never evaluated as Python."""

import re
from collections.abc import Iterator

from spillover.core.errors import SpilloverError, require

MAX_LENGTH = 10_000
Value = str | list[str]

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[^"']""")
_CLOSERS = {"(": ")", "[": "]"}


def parse_spec(spec: str) -> list[tuple[str, dict[str, Value]]]:
    """Each part's name and options. Values stay text until a method says what type it wants."""
    require(len(spec) <= MAX_LENGTH, f"A spec may have at most {MAX_LENGTH} characters.")
    parts = []
    for part in _split(spec, "+"):
        match = re.fullmatch(r"([\w-]+)\s*(?:\((.*)\))?", part, re.DOTALL)
        if not match:
            raise SpilloverError(
                f"Cannot read '{part}' in '{spec}'. Write parts as name or name(option=value), joined by +."
            )
        parts.append((match[1].lower(), parse_options(match[2] or "", part)))
    return parts


def parse_options(text: str, owner: str) -> dict[str, Value]:
    """What stands between the brackets of `owner`."""
    options: dict[str, Value] = {}
    for option in filter(None, _split(text, ",")):
        key, equals, value = (text.strip() for text in option.partition("="))
        require(equals and value, f"Write '{option}' in '{owner}' as option=value, and a list as [0, 1].")
        require(key not in options, f"'{key}' is given twice in '{owner}'.")
        is_list = _CLOSERS.get(value[0]) == value[-1]
        options[key] = (
            [_unquote(item) for item in _split(value[1:-1], ",") if item] if is_list else _unquote(value)
        )
    return options


def parse_number(text: str, what: str) -> float:
    """A decimal, or a fraction such as 16/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise SpilloverError(f"{what} must be a number or a fraction such as 16/255; got '{text}'.") from None


def _unquote(text: str) -> str:
    return text[1:-1] if text[0] in "'\"" and text[-1] == text[0] else text


def _split(text: str, separator: str) -> Iterator[str]:
    """Split outside brackets and quotes."""
    tokens = _TOKEN.findall(text)
    require("".join(tokens) == text, f"A quote in '{text}' is never closed.")
    depth, piece = 0, ""
    for token in tokens:
        depth += (token in _CLOSERS) - (token in _CLOSERS.values())
        if token == separator and depth == 0:
            yield piece.strip()
            piece = ""
        else:
            piece += token
    require(depth == 0, f"The brackets in '{text}' do not match.")
    yield piece.strip()
