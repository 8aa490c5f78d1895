"""The commands that audit a model."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit, Option

import spillover
from spillover.cli.commands import Data, RunOut, command, watched
from spillover.cli.display import print_run, say
from spillover.core.errors import SpilloverError, first_line, require, unknown
from spillover.core.files import MAX_BYTES, require_exists
from spillover.core.options import AuditOptions, CheckOptions

_GATE_FAILED = 3
Model = Annotated[str, Option("--model", metavar="MODEL", help="Your model: a name, file, factory or URL.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


def _configure(context: Context, file: Path | None) -> None:
    """The file's values become the flags' defaults, so they are read alike, and flags override them."""
    if file is None:
        return
    require_exists(file)
    require(file.stat().st_size <= MAX_BYTES, f"{file} is too large to be a configuration.")
    try:
        content = tomllib.loads(file.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SpilloverError(f"{file} is not a TOML file in UTF-8 ({first_line(error)}).") from None
    flags = {
        each.opts[0].lstrip("-").lower(): each for each in context.command.params if each.name != "config"
    }
    context.default_map = {}
    for key, value in content.items():
        if (flag := flags.get(key.replace("_", "-"))) is None:
            raise unknown(f"key of {file}:", key, flags)
        values = value if isinstance(value, list) else [value]
        is_plain = all(isinstance(each, str | int | float) for each in values)
        require(is_plain and (flag.multiple or len(values) == 1), f"{key} in {file} takes one plain value.")
        context.default_map[str(flag.name)] = [*map(str, values)] if flag.multiple else str(values[0])


@command(AuditOptions)
def audit(
    data: Data,
    model: Model,
    out: RunOut,
    config: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Defaults for any option.", is_eager=True, callback=_configure),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Find how easily your model is fooled: by transfer, by queries, and through its weights."""
    result = watched(spillover.audit, data, model, out=out, **options)
    if as_json:
        say(json.dumps(result, indent=1))
    else:
        print_run(out)
    if not result["passed"]:
        raise Exit(_GATE_FAILED)


@command(CheckOptions)
def check(data: Data, model: Model, as_json: AsJson = False, **options: Any) -> None:
    """Run an audit's checks alone, in seconds."""
    result = watched(spillover.check, data, model, **options)
    ready = f"{result['model']} can be audited, at the access '{result['access']}'."
    lines = [ready, *result["checks"], *(f"Note: {note}" for note in result["notes"])]
    say(json.dumps(result, indent=1) if as_json else "\n".join(lines))
