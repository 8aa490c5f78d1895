"""Turn a function and its options' declarations into a command."""

import gc
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from spillover.cli.display import IS_DISTRIBUTED, progress
from spillover.core import options as concerns
from spillover.core.errors import require
from spillover.core.keywords import Options, flag_of

app = typer.Typer(
    help="Measure how well image classifiers stand up to adversarial examples.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_PANELS: dict[str, type[Options]] = {
    "Gate": concerns.GateOptions,
    "Attack": concerns.AttackOptions,
    "Data": concerns.DataOptions,
    "Computing": concerns.CraftOptions,
    "Access": concerns.AccessOptions,
}

Data = Annotated[Path, Argument(metavar="DATA", help="A folder, a label file, a Parquet file or one image.")]
Surrogate = Annotated[str, Option(metavar="MODEL", help="The model whose gradients are used.")]
Validators = Annotated[
    list[str], Option(metavar="MODEL", help="A model that scores what is found. May be repeated.")
]
Victims = Annotated[list[str], Option(metavar="MODEL", help="A model to score. May be repeated.")]
Defenses = Annotated[
    list[str],
    Option(metavar="SPEC", help="Also score victims behind jpeg, bit-depth, resize-pad, nrp or hgd."),
]
RunOut = Annotated[
    Path, Option(metavar="DIR", help="The folder to write. The same command again resumes it.")
]


def command(
    kind: type[Options] = Options, **settings: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The function's `**options` gets a flag for each of `kind`'s fields."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        flags = [_flag(each.name, each.default, *each.metadata["help"]) for each in fields(kind)]
        function.__signature__ = signature.replace(parameters=[*own, *filter(None, flags)])  # type: ignore[attr-defined]
        return app.command(**settings)(function)

    return register


def _flag(
    name: str, default: Any, text: str, kind: Any, metavar: str, shown: str
) -> inspect.Parameter | None:
    if kind is None:
        return None
    panel = next((title for title, concern in _PANELS.items() if name in concern.__dataclass_fields__), None)
    # Left to itself, typer gives a yes-or-no option a second flag that turns it off.
    names, parser = [flag_of(name)] * (kind != bool | None), _size if kind == concerns.Size else None
    flag = Option(
        *names, help=text, metavar=metavar, show_default=shown or True, rich_help_panel=panel, parser=parser
    )
    default, annotation = (
        list(default) if default == () else default,
        Annotated[Any if parser else kind, flag],
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _size(text: str) -> int | tuple[int, ...]:
    require(
        re.fullmatch(r"\d{1,9}(x\d{1,9})?", text), f"Write the size as 224, or as HEIGHTxWIDTH; got '{text}'."
    )
    return int(text) if text.isdecimal() else tuple(map(int, text.split("x")))


def watched[Result](function: Callable[..., Result], *arguments: object, **options: object) -> Result:
    """Call a library function, with a progress bar and torchrun's processes where it takes those.

    Whatever a user's model prints goes to stderr, so that stdout holds the result alone.
    """
    known = inspect.signature(function).parameters
    # Torch is imported by now. Its objects last, so no collection need scan them.
    gc.freeze()
    with progress() as listener, redirect_stdout(sys.stderr):
        offered = {"progress": listener, "distributed": IS_DISTRIBUTED}
        return function(*arguments, **options, **{name: offered[name] for name in offered.keys() & known})
