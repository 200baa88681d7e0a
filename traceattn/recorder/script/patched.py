"""Has a process of the script run patched copies in place of some of its Python files, under their own names.

The files on disk stay as they are. It runs as each process starts, so it imports next to nothing.
"""

import io
import json
import linecache
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType, ModuleType
from typing import IO

PATCHED_VARIABLE = "TRACEATTN_PATCHED"  # JSON: from the real path of each file to that of its copy
_STARTER = os.path.join(os.path.dirname(__file__), "startup", "run_patched.py")


def use_patched_files() -> None:
    copies: dict[str, str] = json.loads(os.environ[PATCHED_VARIABLE])
    if os.path.realpath(sys.argv[0]) in copies:
        _start_again_through_us()
    get_code, open_code = SourceFileLoader.get_code, io.open_code

    def patched_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """It neither reads nor writes a .pyc, which belongs to the file on disk."""
        path = str(loader.path)
        return _compiled(path) if os.path.realpath(path) in copies else get_code(loader, name)

    def open_patched(path: str) -> IO[bytes]:
        """Through this, a spawned child runs the main script."""
        return open_code(copies.get(os.path.realpath(path), path))

    SourceFileLoader.get_code = patched_code  # type: ignore[method-assign, assignment]
    io.open_code = open_patched


def _start_again_through_us() -> None:
    """Python reads the main script itself, past every hook."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    command = [sys.executable, *flags, _STARTER, *sys.argv]
    if sys.platform == "win32":  # where exec would end this process at once
        import subprocess

        os._exit(subprocess.call(command))
    os.execv(sys.executable, command)


def run_main() -> None:
    del sys.argv[0]
    if os.path.realpath(sys.path[0]) == os.path.realpath(os.path.dirname(_STARTER)):
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(sys.argv[0])
    main.__loader__ = SourceFileLoader("__main__", main.__file__)
    exec(_compiled(main.__file__), vars(main))


def _compiled(path: str) -> CodeType:
    with io.open_code(path) as file:
        source = file.read()
    # Tracebacks, Triton and TorchScript read a function's source from here.
    linecache.cache[path] = (len(source), None, decode_source(source).splitlines(keepends=True), path)
    return compile(source, path, "exec", dont_inherit=True)
