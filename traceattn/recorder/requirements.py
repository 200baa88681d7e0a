"""What recording needs of an environment, and how a script's process says that its own falls short.

That process may lack traceattn's dependencies, so only the standard library is imported here.
"""

import os
import re
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.recorder.messages import say

OLDEST_TORCH = (2, 4)
_FAILURE_SUFFIX = ".failure"
_EXIT_STATUS = 2  # as for any recording that cannot be made


def require_torch() -> None:
    """Without importing it, which takes seconds."""
    if find_spec("torch") is None:
        raise TraceError(
            "recording and benchmarking need PyTorch, which is not installed: pip install torch (the `record` extra)."
        )
    with suppress(metadata.PackageNotFoundError):  # a source tree on the path has no metadata
        require_version(metadata.version("torch"))


def require_version(torch_version: str) -> None:
    release = re.match(r"(\d+)\.(\d+)", torch_version)
    if release and (int(release[1]), int(release[2])) < OLDEST_TORCH:
        raise TraceError(
            f"recording and benchmarking need torch {'.'.join(map(str, OLDEST_TORCH))} or later, and {sys.executable} "
            f"has {torch_version}. Upgrade it, or write a trace with torch.profiler for `traceattn report`."
        )


def report_failure(error: Exception, status_folder: str, *, leave: bool = True) -> None:
    """Tell traceattn that the recorder did not load here. `leave` ends the process, which would train for nothing."""
    message = str(error) if isinstance(error, TraceError) else _loading_failure(error)
    try:
        Path(status_folder, f"{os.getpid()}{_FAILURE_SUFFIX}").write_text(message, errors="replace")
    except OSError:  # The folder is on another machine.
        say(message)
    if leave:
        os._exit(_EXIT_STATUS)  # An exception would come out of the script's `import torch`, and run its handlers.


def read_failure(status_folder: Path) -> str | None:
    messages = (path.read_text(errors="replace") for path in sorted(status_folder.glob(f"*{_FAILURE_SUFFIX}")))
    return next(filter(None, messages), None)


def _loading_failure(error: Exception) -> str:
    lacks_package = isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("torch")
    torch_version = getattr(sys.modules.get("torch"), "__version__", "unknown")
    remedy = (
        "Install traceattn[record] in that environment."
        if lacks_package
        else f"Please report this as a bug, with the version of torch: {torch_version}."
    )
    return (
        f"its recorder did not load in {sys.executable} ({type(error).__name__}: {error}). "
        f"The script is not at fault. {remedy}"
    )
