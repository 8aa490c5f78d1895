"""The `spillover` command. Heavy libraries load inside each command, so that help is instant."""

import atexit  # noqa: I001
import gc
import os
import sys

from spillover.cli import auditing, jobs, comparing, searching, inspecting  # noqa: F401
from spillover.cli.commands import app
from spillover.cli.display import errors
from spillover.core.errors import SpilloverError
from spillover.core.keywords import FROM_COMMAND_LINE


def tune_the_collector() -> None:
    # Importing torch and tracing a model make millions of lasting objects. Scanning them for cycles over
    # and over, and once more on exit, would take a third of a short job's time.
    gc.set_threshold(100_000)
    atexit.register(_leave_uncollected)


def _leave_uncollected() -> None:
    gc.freeze()
    # As the interpreter ends, Triton's bindings would report every uncollected object as a leak.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # The hub's own bars and advice would break up ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # A user's model may hold operators that MPS lacks. Torch reads this when it is imported.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    # `package.module:factory` finds the working directory's modules, as it does under `python -m`.
    sys.path.append("")
    tune_the_collector()
    spelling = FROM_COMMAND_LINE.set(True)
    try:
        app(prog_name="spillover")
    except (SpilloverError, OSError) as error:
        errors.print(f"Error: {error}", soft_wrap=True)
        sys.exit(2)
    finally:
        FROM_COMMAND_LINE.reset(spelling)
