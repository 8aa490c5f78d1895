"""Call a function with a spec's options, read as the types that it declares."""

import inspect
from collections.abc import Callable, Mapping

from pydantic import ValidationError, validate_call

from spillover.core.errors import SpilloverError, require, unknown
from spillover.core.spec import Value


def call_with_options[Built](name: str, build: Callable[..., Built], options: Mapping[str, Value]) -> Built:
    known = inspect.signature(build).parameters
    for option in options.keys() - known.keys():
        raise unknown(f"option of {name}", option, known)
    for option, parameter in known.items():
        is_given = option in options or parameter.default is not parameter.empty
        require(is_given, f"{name} needs its option {option}, as in {name}({option}=...).")
    try:
        return validate_call(build)(**options)
    except ValidationError as error:
        fault = error.errors()[0]
        advice = "write a list, as in [0, 1]" if fault["type"] == "tuple_type" else fault["msg"].lower()
        raise SpilloverError(
            f"{name}'s option {fault['loc'][0]} cannot be '{fault['input']}': {advice}."
        ) from None
