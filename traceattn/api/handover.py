"""Opening traces in HolisticTraceAnalysis."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from traceattn.errors import TraceError
from traceattn.kineto.source import Source


def open_in_hta(files: Sequence[tuple[int, str]]) -> Any:
    """HTA takes one file per rank, so of several profiling cycles it gets the last."""
    try:
        from hta.trace_analysis import TraceAnalysis
    except ImportError as error:
        raise TraceError(
            "to_hta() needs HolisticTraceAnalysis: pip install holistictraceanalysis (the `hta` extra)."
        ) from error
    # By default HTA rounds to microseconds, which loses a quarter of short kernels' time, and drops the last step.
    with (
        tempfile.TemporaryDirectory(prefix="traceattn-") as folder,
        patch.dict(os.environ, HTA_DISABLE_NS_ROUNDING="1"),
    ):
        plain = {rank: str(Path(folder) / f"rank{rank}.json") for rank, _ in files}
        for rank, location in dict(files).items():
            # It reads only local .json and .gz files.
            with Source(location) as source, Path(plain[rank]).open("wb") as file:
                file.writelines(source.chunks())
        return TraceAnalysis(trace_files=plain, trace_dir=folder, include_last_profiler_step=True)
