"""Tells a run that hangs from one that is merely slow."""

import mmap
import os
import time
from pathlib import Path

COUNT_BYTES = 8


class Heartbeat:
    """A process's count of steps, in a mapped file, so that showing it costs a timed step no system call."""

    def __init__(self, folder: Path) -> None:
        with (folder / str(os.getpid())).open("w+b") as file:
            file.truncate(COUNT_BYTES)
            self._shared = mmap.mmap(file.fileno(), COUNT_BYTES)
        self._steps = 0

    def beat(self) -> None:
        self._steps += 1
        self._shared[:] = self._steps.to_bytes(COUNT_BYTES, "little")


class HeartbeatWatch:
    """Reads the counts of all processes of a run, from outside."""

    def __init__(self, folder: Path, start_up_s: float) -> None:
        self._folder = folder
        self._counts: dict[str, bytes] = {}
        self._changed_s = time.monotonic() + start_up_s

    def silence_s(self) -> float:
        """How long ago any process last finished a step, or else the time for starting up ran out."""
        counts = {path.name: path.read_bytes() for path in self._folder.iterdir()}
        if counts != self._counts:
            self._counts, self._changed_s = counts, time.monotonic()
        return time.monotonic() - self._changed_s
