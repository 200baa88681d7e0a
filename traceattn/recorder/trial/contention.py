"""Measures how long the timed steps stood in line for a core, which says more about the machine than about a fix."""

import time
from pathlib import Path

from traceattn.recorder.options import Phase

# Linux counts this for each thread: the time on a core, the time spent waiting for one, and the number of turns.
_SCHEDULER_COUNTS = Path("/proc/thread-self/schedstat")


class Contention:
    def __init__(self) -> None:
        self.share: float | None = None  # of the timed steps' time; None where the system does not tell
        self._began: tuple[int, int | None] | None = None

    def on_step(self, phase: Phase) -> None:
        """It reads only after the lead-in step and after the timing, so that no timed step pays for it."""
        if phase == "timed" and self._began is None:
            self._began = time.monotonic_ns(), _queued_ns()
        elif phase != "timed" and self._began is not None:
            (began_ns, queued_before_ns), self._began = self._began, None
            queued_ns = _queued_ns()
            if queued_ns is not None and queued_before_ns is not None:
                self.share = min(1.0, (queued_ns - queued_before_ns) / (time.monotonic_ns() - began_ns))


def _queued_ns() -> int | None:
    try:
        return int(_SCHEDULER_COUNTS.read_text().split()[1])
    except (OSError, IndexError, ValueError):
        return None
