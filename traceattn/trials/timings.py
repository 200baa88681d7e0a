"""Whether two variants of a script differ in speed, from the mean steps of whole runs.

Steps of one process are alike, but two processes differ by more than that suggests. So a run is one sample, and the
scatter is that between runs of the same variant, pooled over all variants. Times are compared by their logarithms.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from traceattn.replay.constants import DEVICE_STEP_NOISE, HOST_STEP_NOISE
from traceattn.trials.records import TrialStatus

# The least standard deviation between runs that is assumed: half of the noise that `replay.constants` gives.
DEVICE_BOUND_SCATTER, HOST_BOUND_SCATTER = DEVICE_STEP_NOISE / 2, HOST_STEP_NOISE / 2

# A variant's first run and two without it say too little of the scatter to make even a fivefold gain sure. So a gain
# this large, and this many times their spread, counts at once. The proof has the last word on it, with runs of its own.
CLEAR_SPEEDUP, CLEAR_SPREADS = 1.25, 4
CLEAR_SLOWDOWN = 2  # chosen: no proof follows a loss, so it must be more than a busy machine can cause

Confidence = Literal[95, 99]
# Student's t, two-sided, by degrees of freedom. Between two entries the lower counts.
_STUDENT: dict[Confidence, dict[int, float]] = {
    95: {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04},
    99: {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 8: 3.36, 10: 3.17, 15: 2.95, 30: 2.75},
}
LEAST_MS = 1e-6


class Sample(NamedTuple):
    step_ms: float
    unqueued_ms: float  # without the time for which the script waited for a free core
    least_scatter: float


class Speedup(NamedTuple):
    """Above 1 is faster."""

    likeliest: float
    low: float
    high: float


class Timings:
    def __init__(self) -> None:
        self._samples: defaultdict[Hashable, list[Sample]] = defaultdict(list)

    def add(self, variant: Hashable, sample: Sample) -> None:
        self._samples[variant].append(sample)

    def runs(self, variant: Hashable) -> int:
        return len(self._samples.get(variant, ()))

    def step_ms(self, variant: Hashable, last: int = 0) -> float:
        """Of the `last` runs, or of all."""
        return math.exp(statistics.fmean(_logs(self._samples[variant][-last:], "step_ms")))

    def speedup(
        self, before: Hashable, after: Hashable, confidence: Confidence, last: int = 0, time: str = "step_ms"
    ) -> Speedup:
        sides = [self._samples[variant][-last:] for variant in (before, after)]
        gain = statistics.fmean(_logs(sides[0], time)) - statistics.fmean(_logs(sides[1], time))
        every = [_logs(samples, time) for samples in self._samples.values() if samples]
        freedom = sum(len(logs) - 1 for logs in every)
        if not freedom:
            return Speedup(math.exp(gain), 0.0, math.inf)
        scatter = math.sqrt(sum(statistics.pvariance(logs) * len(logs) for logs in every) / freedom)
        student = _STUDENT[confidence][max(known for known in _STUDENT[confidence] if known <= freedom)]
        seen = student * scatter * math.sqrt(sum(1 / len(side) for side in sides))
        normal = statistics.NormalDist().inv_cdf(0.5 + confidence / 200)
        least = normal * math.hypot(*(min(one.least_scatter for one in side) / math.sqrt(len(side)) for side in sides))
        margin = min(max(seen, least), -math.log(LEAST_MS))
        return Speedup(math.exp(gain), math.exp(gain - margin), math.exp(gain + margin))

    def status(self, before: Hashable, after: Hashable, least_gain: float) -> TrialStatus | None:
        """None if more runs could settle it. A trial asks this several times, so each answer is held to 99%.

        A change must also show without the waiting for a core, which says more about the machine than about a fix.
        """
        both = [self.speedup(before, after, 99, time=time) for time in ("step_ms", "unqueued_ms")]
        if all(one.likeliest >= 1 + least_gain for one in both):
            is_clear = all(self._is_clear(one.likeliest) for one in both)
            return "faster" if is_clear or all(one.low > 1 for one in both) else None
        if all(one.likeliest <= 1 / (1 + least_gain) for one in both):
            is_clear = all(one.likeliest <= 1 / CLEAR_SLOWDOWN and self._is_clear(1 / one.likeliest) for one in both)
            return "slower" if is_clear or all(one.high < 1 for one in both) else None
        return "same"

    def _is_clear(self, speedup: float) -> bool:
        """The spread is that between the slowest and the fastest run of a variant, for the one where it is widest."""
        logs = [_logs(samples, "step_ms") for samples in self._samples.values() if len(samples) > 1]
        spread = max((max(one) - min(one) for one in logs), default=math.inf)
        return speedup >= CLEAR_SPEEDUP and math.log(speedup) >= CLEAR_SPREADS * spread


def _logs(samples: Sequence[Sample], time: str) -> list[float]:
    return [math.log(max(getattr(sample, time), LEAST_MS)) for sample in samples]
