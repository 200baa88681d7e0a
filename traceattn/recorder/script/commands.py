"""Turns what the user typed into the command that runs it."""

import importlib.machinery
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from traceattn.errors import TraceError


def script_command(target: str, args: Sequence[str], *, module: bool = False) -> list[str]:
    """A Python file or module is run by this Python. A launcher, or any other program, is run as it is."""
    if module:
        _check_module(target)
        return [sys.executable, "-m", target, *args]
    path = Path(target)
    is_program = path.suffix != ".py" and path.is_file() and os.access(path, os.X_OK)
    if path.is_file() and not is_program:
        return [sys.executable, target, *args]
    # An environment that was not activated still has its launchers beside its Python.
    program = shutil.which(target) or shutil.which(target, path=Path(sys.executable).parent)
    if program or is_program:
        return [program or str(path.absolute()), *args]
    if (path / "__main__.py").exists():
        return [sys.executable, target, *args]
    raise TraceError(
        f"{target}: no such script or program. Give the path of a Python file, a module after -m, "
        "or a launcher such as torchrun after --."
    )


def _check_module(name: str) -> None:
    # Only the top package is looked for, since looking further would run its code.
    top = name.partition(".")[0]
    if not top or not (
        importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    ):
        raise TraceError(f"{name}: no such module. Check its name, or run this from the folder that holds it.")
