"""Writes api.md from the public functions themselves: python docs/api_page.py"""

import inspect
import re
from pathlib import Path
from textwrap import dedent

import spillover

PAGE = Path(__file__).with_name("api.md")
HEAD = """# Python API

<!-- Made by api_page.py. -->

A [model](models.md) is a spec or an object, and so is an [attack](running.md#attack-specs). Bad input raises
`spillover.SpilloverError`. In the examples, `images/` holds class folders, the `.py` files are factories,
and `images` and `labels` are a batch of four.
"""


def section(name: str) -> str:
    function = getattr(spillover, name)
    signature = inspect.signature(function)
    text, _, example = inspect.getdoc(function).partition("\n\nExample:\n")
    summary, *lists = re.split(r"\n\n(?:Args|Options):", text)
    meanings = dict(re.findall(r"\n    (\w+): (.*(?:\n {8}.*)*)", "".join(lists)))
    rows = "".join(
        f"| `{each.name}` | {default(each)} | {' '.join(meanings[each.name].split())} |\n"
        for each in signature.parameters.values()
    )
    positional = [each.name for each in signature.parameters.values() if each.kind is not each.KEYWORD_ONLY]
    shown = ", ".join(positional + ["..."] * (len(positional) < len(signature.parameters)))
    table = f"| Argument | Default | Meaning |\n|---|---|---|\n{rows}\n" if rows else ""
    return f"\n## `{name}({shown})`\n\n{summary}\n\n{table}```pycon\n{dedent(example)}\n```\n"


def default(parameter: inspect.Parameter) -> str:
    is_plain = parameter.default is None or isinstance(parameter.default, str | int | float | tuple)
    return f"`{parameter.default!r}`" if is_plain else ""


def page() -> str:
    names = sorted(name for name in spillover.__all__ if inspect.isfunction(getattr(spillover, name)))
    return HEAD + "".join(map(section, names))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
