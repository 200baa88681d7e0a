"""Why each piece of work started when it did: its launch, the work before it on its stream, or another stream."""

import numpy as np
from msgspec import Struct

from traceattn.replay.constants import BINDING_NS, FALLBACK_GAP_NS, FALLBACK_LATENCY_NS, LAUNCH_QUEUE_SLOTS
from traceattn.timeline.intervals import pick
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds
from traceattn.waits.host import Host, is_held_up
from traceattn.waits.idle import SMALL_GAP_NS


class Queues(Struct, frozen=True):
    """In the trace, start = max(launch + latency, ready + gap), where ready is when all that it waits for has ended."""

    stream: Ints
    dependency: Indexes  # index of the work on another stream that it waits for, or -1
    latency_ns: Nanoseconds
    gap_ns: Nanoseconds
    duration_ns: Nanoseconds  # less any overlap with the work before it on its stream
    usual_latency_ns: int


def infer_queues(timeline: Timeline, host: Host, is_collective: Mask) -> Queues:
    events, work = timeline.events, timeline.work
    start_ns, end_ns = host.work_start_ns, host.work_end_ns
    stream = np.unique(timeline.work_queue, return_inverse=True)[1]
    # Work at the head of a recording waited for what was queued before it.
    opens_cycle_ns = np.where(timeline.host_steps.follows, 0, timeline.step_start_ns + timeline.clock_skew_ns)
    ready_ns = np.minimum(np.maximum.accumulate(opens_cycle_ns)[timeline.step], start_ns)
    for one in range(stream.max() + 1):
        on_it = np.flatnonzero(stream == one)
        ready_ns[on_it[1:]] = np.maximum(ready_ns[on_it[1:]], np.maximum.accumulate(end_ns[on_it])[:-1])
    dependency = _dependencies(timeline, host, stream, ready_ns)
    dependency = np.where(is_collective & (dependency < 0), _producers(host, stream), dependency)
    ready_ns = np.maximum(ready_ns, pick(end_ns, dependency, 0))
    start_ns = np.maximum(start_ns, ready_ns)

    latency_ns, gap_ns = np.maximum(start_ns - work.launch_ns, 0), start_ns - ready_ns
    onto_idle = host.first_of_launch & (work.launch_ns > ready_ns)
    usual_latency_ns = int(np.median(latency_ns[onto_idle])) if onto_idle.any() else FALLBACK_LATENCY_NS
    just_in_time = (ready_ns - work.launch_ns < np.maximum(usual_latency_ns, gap_ns)) & (
        events.end_ns[work.launch] + usual_latency_ns > ready_ns
    )
    late = onto_idle | (host.first_of_launch & just_in_time)
    late &= ~is_held_up(events.end_ns[work.launch], start_ns, gap_ns)
    usual_gap_ns = int(np.median(gap_ns[~late])) if (~late).any() else FALLBACK_GAP_NS
    return Queues(
        stream,
        dependency,
        latency_ns=np.where(late, latency_ns, np.minimum(latency_ns, usual_latency_ns)),
        gap_ns=np.where(late, np.minimum(gap_ns, usual_gap_ns), gap_ns),
        duration_ns=np.maximum(end_ns - start_ns, 0),
        usual_latency_ns=usual_latency_ns,
    )


def _producers(host: Host, stream: Ints) -> Indexes:
    """For work on a side stream, the main stream's last launch before its own, if that had ended when it began.

    A collective waits for the work that made its input. The times do not show it where the collective was queued
    behind another, yet it matters as soon as that other is faster.
    """
    on_main = stream == np.bincount(stream).argmax()
    producer = np.maximum.accumulate(np.where(on_main, np.arange(len(stream)), -1))
    return np.where(~on_main & (host.work_end_ns[producer] <= host.work_start_ns), producer, -1)


def _dependencies(timeline: Timeline, host: Host, stream: Ints, ready_ns: Nanoseconds) -> Indexes:
    """The trace does not say which event a stream waited for. A side stream is taken to wait for the work that last
    ended before its own began; the main one for a side stream, where it visibly did or a wait was enqueued."""
    work, index = timeline.work, np.arange(len(stream))
    on_main = stream == np.bincount(stream).argmax()

    def last_ended(candidates: Ints) -> Ints:
        by_end = candidates[np.argsort(host.work_end_ns[candidates], kind="stable")]
        return pick(by_end, np.searchsorted(host.work_end_ns[by_end], host.work_start_ns, "right") - 1)

    dependency = np.where(on_main, last_ended(index[~on_main]), last_ended(index))
    # With many side streams, as in cuDNN's RNNs, what ended last may have been launched later, and so cannot be it.
    has_waited = (
        ~on_main & (dependency > index) & (host.work_start_ns - np.maximum(ready_ns, work.launch_ns) > SMALL_GAP_NS)
    )
    for one in np.flatnonzero(has_waited & (index > 0)).tolist():
        first = max(one - LAUNCH_QUEUE_SLOTS, 0)
        ends_ns = host.work_end_ns[first:one]
        if (has_ended := ends_ns <= host.work_start_ns[one]).any():
            dependency[one] = first + np.argmax(np.where(has_ended, ends_ns, ends_ns.min()))
    ended_ns = host.work_end_ns[dependency]
    binding = (ended_ns > ready_ns) & (host.work_start_ns - ended_ns < BINDING_NS)
    waits_ns = np.sort(timeline.events.start_ns[host.calls.named("StreamWaitEvent").row])
    told_to_wait = np.zeros(len(stream), bool)
    told_to_wait[on_main] = np.diff(np.searchsorted(waits_ns, work.launch_ns[on_main]), prepend=0) > 0
    keep = (dependency >= 0) & (dependency < index) & (stream[dependency] != stream)
    return np.where(keep & (~on_main | binding | told_to_wait), dependency, -1)
