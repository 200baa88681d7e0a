"""Whether calls on two ranks can have been at the same time, when nothing is known of the offset of their clocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from traceattn.trace.events import Indexes, Ints, Nanoseconds

# Chosen, not measured: well above the error of a GPU's timestamps, and the drift of a quartz clock.
TIMESTAMP_ERROR_NS = 500_000
CLOCK_DRIFT = 1e-4
ODD_SHARE = 0.1  # of the calls may disagree, since the profiler now and then gets a time wrong

Spans = tuple[Nanoseconds, Nanoseconds]  # starts and ends


@dataclass(frozen=True)
class Times:
    """Of all the job's calls, each on its own rank's clock."""

    step: Ints  # the same number on all ranks
    start_ns: Nanoseconds
    end_ns: Nanoseconds

    def spans(self, calls: Indexes) -> Spans:
        return self.start_ns[calls], self.end_ns[calls]

    def duration_ns(self, calls: Indexes) -> Nanoseconds:
        return self.end_ns[calls] - self.start_ns[calls]

    def take(self, calls: Indexes) -> "Times":
        return Times(self.step[calls], self.start_ns[calls], self.end_ns[calls])

    def shifted(self, members: Sequence[Indexes], offsets_ns: Ints) -> "Times":
        """With each member's offset added to the times of its calls."""
        shift_ns = np.zeros(len(self.step), np.int64)
        shift_ns[np.concatenate(members)] = np.repeat(offsets_ns, list(map(len, members)))
        return Times(self.step, self.start_ns + shift_ns, self.end_ns + shift_ns)


def nearest(ascending: Nanoseconds, wanted: Nanoseconds) -> Indexes:
    after = np.minimum(np.searchsorted(ascending, wanted), len(ascending) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted - ascending[before] <= ascending[after] - wanted, before, after)


def tolerance_ns(times_ns: Nanoseconds) -> float:
    return TIMESTAMP_ERROR_NS + CLOCK_DRIFT * float(np.ptp(times_ns))


def can_overlap(own: Spans, other: Spans) -> bool:
    """Whether one offset makes each of the own calls overlap its partner, as members of one collective must.

    own      [ start ........ end ]         Each pair allows the offsets from own start - other end
    other             [ start ... end ]     to own end - other start. Some offset must suit them all.
    """
    (own_start_ns, own_end_ns), (other_start_ns, other_end_ns) = own, other
    odd = int(ODD_SHARE * len(own_start_ns))
    least_offset_ns = np.sort(own_start_ns - other_end_ns)[-1 - odd]
    most_offset_ns = np.sort(own_end_ns - other_start_ns)[odd]
    return bool(least_offset_ns - most_offset_ns <= tolerance_ns(own_end_ns))
