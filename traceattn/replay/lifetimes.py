"""The blocks of memory of one step, each from its allocation to its free, and the peak that they make."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traceattn.cost.growth import MOST_ROUNDING_BYTES, Growth
from traceattn.replay.study import Study
from traceattn.trace.events import Floats, Ints, Mask, Nanoseconds
from traceattn.waits.memory import MOST_BYTES, NEVER, Allocations


@dataclass(frozen=True)
class Lifetimes:
    """An entry for each block. Moments only say what comes first: a block is alive from `born` until `freed`."""

    resident_bytes: float  # what outlives all steps: weights, the optimizer's state and the like
    size_bytes: Floats
    born: Floats  # -inf for a block that the step before has left
    freed: Floats  # inf for one that the next step frees
    place: Ints  # of the op that allocated it
    time_ns: Nanoseconds  # when it did, on the host
    freed_ns: Nanoseconds  # NEVER for a block that outlives the step
    growth: Sequence[Growth] = ()  # of blocks that are modelled from shapes; the others' is told from their ops
    weight: Floats | float = 1.0  # how often each block counts; modelled ones are weighted to meet the recorded peak

    @property
    def is_modelled(self) -> bool:
        return bool(self.growth)

    def __len__(self) -> int:
        return len(self.size_bytes)

    @property
    def peak_bytes(self) -> float:
        return self.resident_bytes + float(self._held_bytes()[1].max(initial=0))

    @property
    def alive_at_peak(self) -> Mask:
        moments, held_bytes = self._held_bytes()
        peak = moments[held_bytes.argmax()] if len(self) else 0
        return (self.born <= peak) & (self.freed > peak)

    def _held_bytes(self) -> tuple[Floats, Floats]:
        moments = np.append(self.freed, self.born)  # of two events at one moment, the free is first
        order, counted_bytes = np.argsort(moments, kind="stable"), self.size_bytes * self.weight
        return moments[order], np.cumsum(np.append(-counted_bytes, counted_bytes)[order])

    def weighted(self, which: Mask, weight: float) -> "Lifetimes":
        return replace(self, weight=np.where(which, weight, 1.0))


def recorded_peak_bytes(study: Study) -> int | None:
    recording = study.timeline.trace.header.recording
    peak_bytes = recording.peak_memory_bytes if recording else None
    return peak_bytes if peak_bytes is not None and 0 <= peak_bytes < MOST_BYTES else None


def traced_peak_bytes(study: Study) -> int | None:
    """On the CPU the profiler leaves out older tensors, so only the recorder knows the whole."""
    allocations, recorded_bytes = study.allocations, recorded_peak_bytes(study)
    if allocations is None or (allocations.on_cpu and recorded_bytes is None):
        return recorded_bytes
    seen_bytes = int(allocations.total_bytes[allocations.peak])
    return max(seen_bytes, recorded_bytes or 0) if allocations.on_cpu else seen_bytes


def read_lifetimes(allocations: Allocations, peak_bytes: float) -> Lifetimes:
    """Those of the step with the peak."""
    events = np.flatnonzero(allocations.step == allocations.step[allocations.peak])
    size_bytes = allocations.size_bytes
    made = events[size_bytes[events] > 0]
    outlives = allocations.freed_at[made] > events[-1]
    freed_at = np.where(outlives, -1, allocations.freed_at[made])
    frees_older = np.setdiff1d(events[size_bytes[events] < 0], freed_at)
    twins = _twins(-size_bytes[frees_older], made[outlives], size_bytes)
    # Without a twin, the older block is put down to the op that frees it.
    like = np.append(made, np.where(twins >= 0, twins, frees_older))
    lifetimes = Lifetimes(
        resident_bytes=0,
        size_bytes=np.append(size_bytes[made], -size_bytes[frees_older]).astype(float),
        born=np.append(made, np.full(len(frees_older), -np.inf)),
        freed=np.append(np.where(outlives, np.inf, freed_at), frees_older),
        place=allocations.place[like],
        time_ns=allocations.time_ns[like],
        freed_ns=np.append(np.where(outlives, NEVER, allocations.time_ns[freed_at]), np.full(len(twins), NEVER)),
    )
    return replace(lifetimes, resident_bytes=max(peak_bytes - lifetimes.peak_bytes, 0))


def _twins(older_bytes: Ints, outliving: Ints, size_bytes: Ints) -> Ints:
    """Steps repeat, so each older block that the step frees is like one that it leaves to the next. -1 for none."""
    by_size: defaultdict[int, list[int]] = defaultdict(list)
    for event in outliving.tolist():
        by_size[int(size_bytes[event])].append(event)
    twins = []
    for wanted in older_bytes.tolist():
        size = wanted if wanted in by_size else min(by_size, key=lambda one: abs(one - wanted), default=None)
        if size is None or abs(size - wanted) > max(MOST_ROUNDING_BYTES, wanted / 2):  # lengths may vary
            twins.append(-1)
            continue
        twins.append(by_size[size].pop())
        if not by_size[size]:
            del by_size[size]
    return np.array(twins, np.int64)
