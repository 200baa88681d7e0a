"""Whose code a file holds, and a name for it that has none of the user's folders."""

import re
import sys
import sysconfig
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import torch

_OURS = Path(__file__).parents[2]
_DEMO = _OURS / "recorder" / "demo"  # stands in for a user's script
_TORCH = Path(torch.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
# These launch kernels or pass calls on, and nobody who wants a faster step would look there.
_PLUMBING = re.compile(r"(triton|sympy|IPython|ipykernel|_pytest|pluggy|coverage)/|typing_extensions")
_TYPED_IN = ("<ipython", "<stdin>", "<python-input")


class Owner(Enum):
    NOBODY = auto()
    LIBRARY = auto()
    USER = auto()


class Line(NamedTuple):
    file: str  # as `owner_and_name` gives it
    number: int

    @property
    def text(self) -> str:
        return f"{self.file}:{self.number}"


def owner_and_name(filename: str) -> tuple[Owner, str]:
    """A user's file goes by its bare name, and a library's by its path from the package on."""
    if cell := cell_number(filename):
        return Owner.USER, f"In[{cell}]"  # as IPython's tracebacks have it
    path = Path(filename)
    if filename.startswith(_TYPED_IN) or path.is_relative_to(_DEMO):
        return Owner.USER, path.name
    if filename.startswith("<") or path.is_relative_to(_OURS) or path.is_relative_to(_TORCH):
        return Owner.NOBODY, path.name
    name, is_installed = _INSTALLED.subn("", path.as_posix())
    if is_installed:
        return Owner.NOBODY if _PLUMBING.match(name) else Owner.LIBRARY, name
    return Owner.NOBODY if path.is_relative_to(_STANDARD_LIBRARY) else Owner.USER, path.name


def cell_number(filename: str) -> int | None:
    """Of the notebook's cell that was compiled under this name, which is a mere hash, such as `262716289.py`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(getattr(shell, "compile", None), "_filename_map", {}).get(filename)
