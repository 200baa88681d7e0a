"""The calls in which the host waits for the device: blocking copies, syncs, and launches that are held up."""

from dataclasses import dataclass, fields

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import Intervals, pick
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Ints, Kind, Mask, Nanoseconds, Rows
from traceattn.waits.threads import Threads


class Launched(Struct, frozen=True):
    """One entry for each piece of work."""

    start_ns: Nanoseconds
    end_ns: Nanoseconds
    first_of_launch: Mask  # one launch of a graph starts many kernels
    queue_depth: Ints  # how many earlier launches had not yet begun to run
    is_upload: Mask  # a copy from pageable memory to the device


def follow_launches(timeline: Timeline) -> Launched:
    work = timeline.work
    start_ns = work.start_ns + timeline.clock_skew_ns
    first_of_launch = np.append(True, np.diff(work.launch) != 0)[: len(work)]
    return Launched(
        start_ns=start_ns,
        end_ns=work.end_ns + timeline.clock_skew_ns,
        first_of_launch=first_of_launch,
        queue_depth=_own_queue_depth(timeline, start_ns, first_of_launch) + _earlier_queue_depth(timeline),
        is_upload=timeline.events.named(work.row, r"HtoD \(Pageable"),
    )


def _own_queue_depth(timeline: Timeline, start_ns: Nanoseconds, first_of_launch: Mask) -> Ints:
    launched_before = np.cumsum(first_of_launch) - 1
    begun_before = np.searchsorted(np.sort(start_ns[first_of_launch]), timeline.work.launch_ns)
    return np.maximum(launched_before - begun_before, 0)


def _earlier_queue_depth(timeline: Timeline) -> Ints:
    """The work that was queued before the recording, and still waits at each launch."""
    starts_ns = np.sort(timeline.events.start_ns[timeline.earlier_work(0)]) + timeline.clock_skew_ns
    return len(starts_ns) - np.searchsorted(starts_ns, timeline.work.launch_ns)


# Chosen, not measured. CUDA holds the host back at about 1,000 queued launches, and a trace shows only some of them.
FULL_QUEUE_DEPTH = 200
FULL_QUEUE_SLOWDOWN = 4  # times a usual launch
FULL_QUEUE_LAUNCHES = 8  # per step. A full queue holds up many launches, and a few slow ones are only jitter
USUAL_LAUNCH_PERCENTILE = 25  # below the median, since a full queue can hold up most launches
# With CUDA_LAUNCH_BLOCKING=1 every launch outlasts its kernel; without it, under 5% did on H100 and H200.
BLOCKING_SHARE = 0.9
BLOCKING_PROOFS = 5  # kernels that are too long to end within their launch by chance
# Where the device's clock runs ahead, only lengths can prove it, so the kernels must be longer than any usual launch.
LONG_KERNEL_NS = 50_000
MOST_CLOCK_LEAD_NS = 1_000_000  # behind a full queue launches are long too, but their kernels end far later

_SYNC_CALL = r"^(cu|cuda|hip)(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Free$|^ur(QueueFinish|EventWait)"
_BLOCKING_COPY_CALL = r"^(cuda|hip)Memcpy(DtoH|HtoD|WithStream)?$"
_PAGEABLE_DOWNLOAD = r"DtoH \(Device -> Pageable"


@dataclass(frozen=True)
class Blocks:
    """Host calls that could not return before some work had finished, in order of start."""

    row: Rows
    target: Indexes  # index of that work, or -1 if it lies outside the steps
    start_ns: Nanoseconds
    free_ns: Nanoseconds  # when the wait was over; the rest of the call is the host's own time
    is_sync: Mask  # and not a launch
    is_upload: Mask  # a copy from pageable memory to the device
    is_blocking_launch: Mask  # a launch that waits for its own kernel, as under CUDA_LAUNCH_BLOCKING=1

    def __len__(self) -> int:
        return len(self.row)

    @property
    def is_full_queue(self) -> Mask:
        return ~self.is_sync & ~self.is_blocking_launch

    def intervals(self, which: Mask | slice = slice(None)) -> Intervals:
        return Intervals.union(self.start_ns[which], self.free_ns[which])


def find_blocks(timeline: Timeline, threads: Threads, launched: Launched) -> Blocks:
    is_own_launch = launched.first_of_launch & threads.drive(timeline.work.launch) & timeline.has_launches
    is_copy = is_own_launch & _is_blocking_copy(timeline, launched)
    usual_ns = _usual_launch_ns(timeline, is_own_launch)
    is_blocking = _waits_for_its_kernel(timeline, launched, is_own_launch)
    is_held = _met_full_queue(timeline, launched, is_own_launch, usual_ns) & ~is_copy & ~is_blocking
    return _in_order(
        _copy_blocks(timeline, launched, np.flatnonzero(is_copy)),
        _sync_blocks(timeline, threads, launched),
        _full_queue_blocks(timeline, launched, timeline.work.launch[is_held], usual_ns),
        _launch_blocks(timeline, launched, np.flatnonzero(is_blocking)),
    )


def _is_blocking_copy(timeline: Timeline, launched: Launched) -> Mask:
    """Pageable memory makes even an "async" copy wait for its turn on the stream."""
    events, work = timeline.events, timeline.work
    can_block = (
        launched.is_upload | events.named(work.row, _PAGEABLE_DOWNLOAD) | events.named(work.launch, _BLOCKING_COPY_CALL)
    )
    return can_block & (events.end_ns[work.launch] > launched.start_ns)


def _launch_call_ns(timeline: Timeline) -> Nanoseconds:
    return timeline.events.end_ns[timeline.work.launch] - timeline.work.launch_ns


def _usual_launch_ns(timeline: Timeline, is_own_launch: Mask) -> float:
    if not is_own_launch.any():
        return 0.0
    return float(np.percentile(_launch_call_ns(timeline)[is_own_launch], USUAL_LAUNCH_PERCENTILE))


def _met_full_queue(timeline: Timeline, launched: Launched, is_own_launch: Mask, usual_ns: float) -> Mask:
    """Slow launches that the driver says were held up, or of which there are many behind a long queue."""
    work, call_ns = timeline.work, _launch_call_ns(timeline)
    is_slow = is_own_launch & (call_ns > FULL_QUEUE_SLOWDOWN * usual_ns)
    buffer_full = timeline.overhead.named("Command Buffer Full").intervals()
    is_reported = is_slow & (buffer_full.overlap(work.launch_ns, work.launch_ns + call_ns) > 0)
    is_behind_many = is_slow & (launched.queue_depth >= FULL_QUEUE_DEPTH)
    if np.count_nonzero(is_behind_many) < FULL_QUEUE_LAUNCHES * timeline.steps:
        return is_reported
    return is_reported | is_behind_many


def _waits_for_its_kernel(timeline: Timeline, launched: Launched, is_own_launch: Mask) -> Mask:
    """The launches that return only after their kernel has ended, if that is the rule in this trace.

    A tiny kernel can end before a slow launch returns, or seem to where the clocks disagree. So nearly all launches
    must do so, by number and by their kernels' time, and some of those kernels must fill most of their call.
    """
    events, work = timeline.events, timeline.work
    is_kernel = is_own_launch & (events.kind[work.row] == Kind.KERNEL) & ~events.named(work.launch, "GraphLaunch")
    overrun_ns = launched.end_ns - events.end_ns[work.launch]
    fits_its_call = is_kernel & (work.duration_ns <= _launch_call_ns(timeline))
    outlasts = fits_its_call & (overrun_ns <= _clock_lead_ns(timeline, overrun_ns, fits_its_call))
    fills_its_call = outlasts & (2 * work.duration_ns > _launch_call_ns(timeline))
    is_the_rule = (
        np.count_nonzero(fills_its_call) >= BLOCKING_PROOFS
        and np.count_nonzero(outlasts) >= BLOCKING_SHARE * np.count_nonzero(is_kernel)
        and work.duration_ns[outlasts].sum() >= BLOCKING_SHARE * work.duration_ns[is_kernel].sum()
    )
    return outlasts if is_the_rule else np.zeros(len(work), bool)


def _clock_lead_ns(timeline: Timeline, overrun_ns: Nanoseconds, fits_its_call: Mask) -> int:
    """How far the device's clock runs ahead, seen from long kernels whose launches take just as long."""
    duration_ns = timeline.work.duration_ns
    proofs = fits_its_call & (duration_ns > LONG_KERNEL_NS) & (2 * duration_ns > _launch_call_ns(timeline))
    if np.count_nonzero(proofs) < BLOCKING_PROOFS:
        return 0
    return int(np.clip(overrun_ns[fits_its_call].max(), 0, MOST_CLOCK_LEAD_NS))


def _launch_blocks(timeline: Timeline, launched: Launched, kernels: Indexes) -> Blocks:
    """Until its kernel starts, the call does what any launch does."""
    calls = timeline.work.launch[kernels]
    # A kernel that seems to end after its call was timed by a clock that runs ahead.
    free_ns = np.minimum(launched.end_ns[kernels], timeline.events.end_ns[calls])
    start_ns = np.maximum(free_ns - timeline.work.duration_ns[kernels], timeline.events.start_ns[calls])
    return Blocks(
        row=calls,
        target=kernels,
        start_ns=start_ns,
        free_ns=np.maximum(free_ns, start_ns),
        is_sync=np.zeros(len(calls), bool),
        is_upload=np.zeros(len(calls), bool),
        is_blocking_launch=np.ones(len(calls), bool),
    )


def _copy_blocks(timeline: Timeline, launched: Launched, copies: Indexes) -> Blocks:
    """Each waits for its own copy."""
    return _synced(timeline, launched, timeline.work.launch[copies], copies, launched.is_upload[copies])


def _sync_blocks(timeline: Timeline, threads: Threads, launched: Launched) -> Blocks:
    calls = threads.calls.named(_SYNC_CALL).row
    calls = calls[timeline.host_steps.step_of(timeline.events.start_ns[calls]) >= 0]
    target = _last_finished(timeline, launched, calls)
    return _synced(timeline, launched, calls, target, np.zeros(len(calls), bool))


def _synced(timeline: Timeline, launched: Launched, calls: Rows, target: Indexes, is_upload: Mask) -> Blocks:
    """Calls that each wait from their start until their target has ended."""
    return Blocks(
        row=calls,
        target=target,
        start_ns=timeline.events.start_ns[calls],
        free_ns=_freed_ns(timeline, launched, calls, target),
        is_sync=np.ones(len(calls), bool),
        is_upload=is_upload,
        is_blocking_launch=np.zeros(len(calls), bool),
    )


def _full_queue_blocks(timeline: Timeline, launched: Launched, calls: Rows, usual_ns: float) -> Blocks:
    """Each waits for a slot, and then takes as long as any launch."""
    return Blocks(
        row=calls,
        target=_last_finished(timeline, launched, calls),
        start_ns=timeline.events.start_ns[calls],
        free_ns=timeline.events.end_ns[calls] - int(usual_ns),
        is_sync=np.zeros(len(calls), bool),
        is_upload=np.zeros(len(calls), bool),
        is_blocking_launch=np.zeros(len(calls), bool),
    )


def _last_finished(timeline: Timeline, launched: Launched, calls: Rows) -> Indexes:
    """Of the work launched before each call, that which finished last before the call returned."""
    events = timeline.events
    by_end = np.argsort(launched.end_ns, kind="stable")
    finished = pick(by_end, np.searchsorted(launched.end_ns[by_end], events.end_ns[calls], "right") - 1)
    return np.where(pick(timeline.work.launch_ns, finished) < events.start_ns[calls], finished, -1)


def _freed_ns(timeline: Timeline, launched: Launched, calls: Rows, target: Indexes) -> Nanoseconds:
    """A wait with no target in the steps was for earlier work, and lasted the whole call."""
    start_ns, end_ns = timeline.events.start_ns[calls], timeline.events.end_ns[calls]
    return np.clip(np.where(target >= 0, pick(launched.end_ns, target), end_ns), start_ns, end_ns)


def _in_order(*groups: Blocks) -> Blocks:
    order = np.argsort(np.concatenate([group.start_ns for group in groups]), kind="stable")
    columns = (np.concatenate([getattr(group, column.name) for group in groups]) for column in fields(Blocks))
    return Blocks(*(column[order] for column in columns))
