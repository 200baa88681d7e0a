"""The time of one step, with where it comes from and how well it is known."""

import math
import statistics
from typing import Literal

from msgspec import Struct

StepSource = Literal["recorded", "given", "traced"]

STANDARD_ERRORS = 2  # about 95% of repeated measurements fall this near


class StepTime(Struct, frozen=True):
    """The true step, timed without the profiler, or the traced step where nothing better is known."""

    ms: float
    source: StepSource
    samples_ms: tuple[float, ...] = ()  # the single steps that it is the mean of; none for a given time

    @property
    def is_true(self) -> bool:
        return self.source != "traced"

    @property
    def noise_ms(self) -> float | None:
        """How far the mean of as many other steps of this run might lie; None without two samples."""
        if len(self.samples_ms) < 2:
            return None
        return STANDARD_ERRORS * statistics.stdev(self.samples_ms) / math.sqrt(len(self.samples_ms))


def best_known_step(given_ms: float | None, recorded_ms: tuple[float, ...], traced: StepTime) -> StepTime:
    if given_ms is not None:
        return StepTime(given_ms, "given")
    if any(recorded_ms):
        return StepTime(statistics.fmean(recorded_ms), "recorded", recorded_ms)
    return traced
