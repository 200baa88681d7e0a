"""Opening traces in HolisticTraceAnalysis."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from traceattn.errors import TraceError
from traceattn.files import atomic_write
from traceattn.trace.source import Source


def open_in_hta(files: Sequence[tuple[int, str]]) -> Any:
    """HTA takes one file per rank, so of several profiling cycles it gets the last."""
    try:
        from hta.trace_analysis import TraceAnalysis
    except ImportError as error:
        raise TraceError(
            "to_hta() needs HolisticTraceAnalysis: pip install holistictraceanalysis (the `hta` extra)."
        ) from error
    try:
        folder = Path(tempfile.mkdtemp(prefix="traceattn-"))
    except OSError as error:
        raise TraceError(f"no temporary folder can be made for HTA's copies ({error}). Set TMPDIR.") from error
    # It reads only local .json and .gz files.
    copies = {rank: str(folder / f"rank{rank}.json") for rank, _ in files}
    with ExitStack() as on_failure:
        on_failure.callback(_remove_copies, folder, copies)
        for rank, location in dict(files).items():
            _copy_as_plain_text(location, copies[rank])
        # By default HTA rounds to microseconds, which loses a quarter of short kernels' time, and drops the last step.
        with patch.dict(os.environ, HTA_DISABLE_NS_ROUNDING="1"):
            analysis = TraceAnalysis(trace_files=dict(copies), trace_dir=str(folder), include_last_profiler_step=True)
        # Some of its methods open the files again.
        weakref.finalize(analysis.t, _remove_copies, folder, copies)
        on_failure.pop_all()
    return analysis


def _copy_as_plain_text(location: str, copy: str) -> None:
    try:
        with Source(location) as source, atomic_write(Path(copy)) as file:
            file.writelines(source.chunks())
    except TraceError as error:
        raise TraceError(f"{location} cannot be copied for HTA: {error}") from None


def _remove_copies(folder: Path, copies: dict[int, str]) -> None:
    """What HTA wrote beside them, such as a trace with counters, is the user's and stays."""
    for copy in copies.values():
        Path(copy).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
