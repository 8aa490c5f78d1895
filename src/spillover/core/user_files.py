"""Run a Python file that the user has named, for its methods or its model."""

import sys
from pathlib import Path
from types import ModuleType


def run_file(path: Path) -> ModuleType:
    """As when it is run as a script, it can import its neighbours.

    Its module's name follows from its own, so one file may hold a model and methods, and be run for each.
    """
    name, whole = f"_spillover_factory_{path.stem}", path.resolve()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(whole)
    if str(whole.parent) not in sys.path:
        sys.path.append(str(whole.parent))
    # Cached bytecode would miss an edit that was made within the same second.
    exec(compile(whole.read_bytes(), whole, "exec", dont_inherit=True), vars(module))
    return module
