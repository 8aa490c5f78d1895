"""Methods in a user's file, which needs no package."""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from spillover.core.errors import SpilloverError, first_line, raise_resource_error, require
from spillover.core.files import require_exists
from spillover.core.user_files import run_file

# The built-in methods come first, so that a file can neither take their names nor change their order.
from spillover.methods import catalog  # noqa: F401


def import_methods(files: str | Path | Sequence[str | Path]) -> None:
    """Run Python files, so that specs can name the methods that they register. Each call reads them afresh.

    Args:
        files: One file or several. As a script can, each may import its neighbours.

    Example:
        >>> spillover.import_methods("mine.py")
        >>> spillover.attack("contrast+di").name
        'contrast+di'
    """
    given = [files] if isinstance(files, str | Path) else files
    paths = {Path(file).resolve(): Path(file) for file in given}
    for path in paths.values():
        require_exists(path)
        require(
            path.is_file() and path.suffix.lower() == ".py",
            f"Methods are imported from .py files; got {path}.",
        )
        require(
            [each.stem for each in paths.values()].count(path.stem) == 1,
            f"Two of the files to import are named {path.name}. Rename one.",
        )
    for whole, path in paths.items():
        if getattr(sys.modules.get(path.stem), "__file__", None) != str(whole):
            _run(whole, path)


def _run(whole: Path, shown: Path) -> None:
    try:
        run_file(shown)
    except (Exception, SystemExit) as error:
        raise_resource_error(error)
        lines = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(whole)
        ]
        place = f", line {lines[-1]}," if lines else ""
        reason = error if isinstance(error, SpilloverError) else first_line(error)
        raise SpilloverError(f"{shown}{place} could not be imported ({reason}).") from error
