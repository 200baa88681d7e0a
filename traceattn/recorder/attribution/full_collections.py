"""Times the full garbage collections that Python starts by itself. They leave no event in a trace."""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from traceattn.trace.formats.recording import ScriptCall

OLDEST_GENERATION = 2
WARM_STEPS = 3  # building and compiling a model set off collections that a training does not have


class FullCollections:
    """Counts from the end of the warm-up to that of the timed steps. Later the recorder makes garbage itself."""

    def __init__(self) -> None:
        self.is_asked = False  # the script's own gc.collect() is running
        self._is_over = False
        self._steps = self._start_ns = 0
        self._times_ms: list[float] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)

    def count_step(self) -> None:
        self._steps += not self._is_over

    def stop(self) -> None:
        self._is_over = True

    def calls(self) -> list[ScriptCall]:
        values = {"calls": len(self._times_ms), "total_ms": sum(self._times_ms), "steps": self._steps - WARM_STEPS}
        return [ScriptCall("automatic-gc", values=dict(values))] if self._times_ms else []

    def _on_collection(self, phase: str, details: Mapping[str, int]) -> None:
        if details["generation"] < OLDEST_GENERATION or self.is_asked or self._is_over or self._steps < WARM_STEPS:
            return
        if phase == "start":
            self._start_ns = time.perf_counter_ns()
        else:
            self._times_ms.append((time.perf_counter_ns() - self._start_ns) / 1e6)
