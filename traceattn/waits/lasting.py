"""The host's time that is there without the profiler too.

The profiler costs some microseconds for each event that it records. It cannot have caused a long stretch in which no
event begins or ends, such as a wait for a loader's workers, a sleep or I/O.
"""

import statistics

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import NOTHING, Intervals
from traceattn.timeline.model import Timeline
from traceattn.waits.host import Host
from traceattn.waits.threads import QUIET_NS


class LastingPart(Struct, frozen=True):
    """One part of the host's time, per step."""

    traced_ms: float = 0
    mean_ms: float = 0  # how much of that the profiler cannot have caused
    usual_ms: float = 0  # the same in the usual step, which is what a user's timer gives


class Lasting(Struct, frozen=True):
    loading: LastingPart = LastingPart()
    long_work: LastingPart = LastingPart()  # stalls and compiling
    cpu_ops_ms: float = 0  # in a trace of the CPU alone: the ops that compute


def find_lasting(timeline: Timeline, host: Host) -> Lasting:
    long_work = (host.stalls | host.compiling) - host.loading
    cpu_ops = timeline.busy - host.loading - long_work if timeline.mode == "cpu" else NOTHING
    if not (len(host.loading) or len(long_work) or len(cpu_ops)):
        return Lasting()
    silences, steps = _silences(timeline, host), timeline.host_steps

    def in_each_step_ms(intervals: Intervals) -> list[float]:
        return (intervals.overlap(steps.start_ns, steps.end_ns) / 1e6).tolist()

    def mean_ms(intervals: Intervals) -> float:
        return statistics.fmean(in_each_step_ms(intervals))

    loading_ms, long_work_ms = mean_ms(host.loading & silences), in_each_step_ms(long_work & silences)
    return Lasting(
        # A loader's workers deliver in bursts, so a long wait in only some of the steps is usual.
        loading=LastingPart(mean_ms(host.loading), loading_ms, loading_ms),
        long_work=LastingPart(mean_ms(long_work), statistics.fmean(long_work_ms), statistics.median_low(long_work_ms)),
        cpu_ops_ms=mean_ms(cpu_ops & silences),
    )


def _silences(timeline: Timeline, host: Host) -> Intervals:
    """Python's calls are events too where stacks were recorded, and the profiler can hold up a CUDA call."""
    events, threads, steps = timeline.events, host.threads, timeline.host_steps
    rows = np.concatenate([threads.ops.row, threads.calls.row, threads.frames.row])
    edges_ns = np.sort(np.concatenate([events.start_ns[rows], events.end_ns[rows], steps.start_ns, steps.end_ns]))
    between = Intervals(edges_ns[:-1], edges_ns[1:]).longer_than(QUIET_NS)
    return between - threads.calls.intervals() - host.profiler_stalls
