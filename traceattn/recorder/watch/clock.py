"""Times every step, and never waits for the device.

The host's clock will not do on a GPU. The host runs ahead, and the step in which it next waits, which is often the one
that saves, would be charged with all the steps before it. So a CUDA event marks each end, and is read afterwards.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class StepClock(Generic[T]):
    """Each step carries a note, which comes back with its time. It is made at the end of the step before the first."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._spare: list[Any] = []
        self._running: deque[tuple[Any, float, T]] = deque()  # each step's event, its time on the host, and its note
        self._last_end = self._mark()

    def end_step(self, host_s: float, note: T) -> None:
        self._running.append((self._mark(), host_s, note))

    def finished(self) -> Iterator[tuple[float, T]]:
        """The seconds and the note of each step that the device has finished since the last call."""
        while self._running:
            end, step_s, note = self._running[0]
            if end is not None:
                if not end.query():
                    return
                # The two can be out of order, if the script has changed its stream between them.
                step_s = max(0.0, self._last_end.elapsed_time(end) / 1e3) if self._last_end.query() else step_s
                self._spare.append(self._last_end)
                self._last_end = end
            self._running.popleft()
            yield step_s, note

    def unfinished(self) -> list[tuple[float, T]]:
        """The other steps, by the host's clock. For the end of a process, when a stuck device may never finish them."""
        return [(host_s, note) for _, host_s, note in self._running]

    def _mark(self) -> Any:
        if self._gpu is None:
            return None
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event
