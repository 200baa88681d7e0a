"""What the replay needs to know of a step, in records that are small enough to send between processes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import numpy as np

from traceattn.attention.finder import Attention
from traceattn.quantities import share_of
from traceattn.replay.constants import FUSED_HOST_COST, LAYOUT_COPY_SHARE
from traceattn.replay.queues import infer_queues
from traceattn.replay.turns import Order, order_turns
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import NOTHING, Intervals, share_out
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Indexes, Ints, Kind, Mask, Nanoseconds
from traceattn.waits.host import Host
from traceattn.waits.lasting import Lasting, find_lasting
from traceattn.waits.transfers import is_transfer


def unfused_host_time(timeline: Timeline, attention: Attention) -> Intervals:
    """The host spans of the calls that `fused=K` would replace."""
    events = timeline.events
    unfused = attention.calls_where(lambda kind: not kind.fused)[attention.host_call]
    rows = attention.host_rows[unfused]
    return Intervals.union(events.start_ns[rows], events.end_ns[rows])


def fused_host_share(timeline: Timeline, attention: Attention, unfused: Intervals) -> float:
    """The host time of fused calls, as a share of that of the unfused ones that they would replace."""
    intervals_ns = np.diff(timeline.work.launch_ns)
    elsewhere_ns = intervals_ns[attention.work_call[1:] < 0]
    intervals_ns = elsewhere_ns if len(elsewhere_ns) >= len(attention.call_kind) else intervals_ns
    if not unfused.total_ns or not len(intervals_ns):
        return 1.0
    usual_ns = np.minimum(intervals_ns, np.percentile(intervals_ns, 95)).mean()
    costs = np.array([0 if kind.fused else FUSED_HOST_COST[kind.phase] for kind in attention.kinds])
    return min(1.0, float(costs[attention.call_kind].sum() * usual_ns / unfused.total_ns))


def layout_copy_share(category: Ints, attention: Attention) -> Floats:
    """For each piece of work, the share that is left once unfused attention has been fused."""
    share = np.ones(len(category))
    last = np.full(len(attention.call_kind), -1)
    last[attention.work_call[attention.work_call >= 0]] = np.flatnonzero(attention.work_call >= 0)
    for number, kind in enumerate(attention.kinds):
        following = last[attention.call_kind == number] + 1
        following = following[following < len(category)]
        if not kind.fused:
            share[following[category[following] == Category.COPIES]] = LAYOUT_COPY_SHARE[kind.phase]
    return share


MAX_LAUNCHES = 12_000  # a longer trace is replayed from as many steps in its middle
FULL_QUEUE_STRIDE = 32  # launches held up by a full queue come in runs; one in this many ties the host to the device

NO_MARKS = np.zeros(0, np.int64)


class HostPart(IntEnum):
    """What the host spends its time on. Where two overlap, the first has the time."""

    BLOCKED = 0
    DATA = 1
    COMMUNICATION = 2
    COMPILE = 3
    ALLOCATOR = 4
    SYNC = 5  # the host's own time in an op such as `.item()`
    UNFUSED = 6  # in attention calls that a fused kernel would replace
    PROFILER = 7
    STALL = 8
    DISPATCH = 9


DISPATCH_PARTS = (HostPart.DISPATCH, HostPart.SYNC, HostPart.UNFUSED, HostPart.PROFILER)  # what the profiler slows
FIXED_PARTS = (HostPart.DATA, HostPart.COMMUNICATION, HostPart.COMPILE, HostPart.ALLOCATOR, HostPart.STALL)


@dataclass(frozen=True)
class PlannedWork:
    """One entry for each piece of work, in the order of the launches."""

    category: Ints
    stream: Ints
    dependency: Indexes  # the work on another stream that it waits for, or -1
    duration_ns: Nanoseconds
    gap_ns: Nanoseconds  # before it, when it is already queued
    latency_ns: Nanoseconds  # from its launch to its start, when the device is idle
    staging_ns: Nanoseconds  # the part of an upload's latency that is the copying of its data to pinned memory
    is_download: Mask
    is_unfused: Mask  # part of an unfused attention call
    is_main: Mask  # the longest kernel of its attention call
    layout_copy_share: Floats  # what is left of it once attention is fused
    host_elapsed_ns: Floats  # a row for each `HostPart`: how much of that part has passed at the launch
    is_transfer: Mask = field(default_factory=lambda: np.zeros(0, bool))  # between host and GPU; empty on the CPU

    def __len__(self) -> int:
        return len(self.category)


@dataclass(frozen=True)
class PlannedBlocks:
    """One entry for each host call that waits for some work."""

    target: Indexes  # that work
    launched_before: Ints  # how many pieces of work the host has launched by then
    is_sync: Mask  # and not a full launch queue
    is_upload: Mask
    is_blocking_launch: Mask  # a launch that waits for its own kernel
    early_ns: Nanoseconds  # a copy to the device returns this long before it has finished
    host_elapsed_ns: Floats


@dataclass(frozen=True)
class Moments:
    """Points on the host's way through the steps."""

    launched_before: Ints
    host_elapsed_ns: Floats


@dataclass(frozen=True)
class Plan:
    """A few consecutive steps of one rank."""

    steps: int
    first_work: int  # the index of its first piece of work among the timeline's
    work: PlannedWork
    blocks: PlannedBlocks
    host_total_ns: Floats  # for each `HostPart`
    fused_host_share: float  # what is left of `HostPart.UNFUSED` once attention is fused
    order: Order
    first_step: int
    step_edges: Moments  # where each step begins, and where the last one ends
    marks: Moments  # those that the plan's maker asked for
    # What each piece of work adds to the time for which the GPU is busy in a mean step. Empty in a plan of the CPU.
    busy_ns: Floats = field(default_factory=lambda: np.zeros(0))
    lasting: Lasting = field(default_factory=Lasting)

    def host_ms(self, *parts: HostPart) -> float:
        """Per traced step."""
        return sum(float(self.host_total_ns[part]) for part in parts) / self.steps / 1e6


def make_plan(
    timeline: Timeline,
    host: Host,
    category: Ints,
    attention: Attention,
    *,
    also_blocked: Intervals = NOTHING,
    marks_ns: Nanoseconds = NO_MARKS,
) -> Plan:
    """A job marks the host's own collectives, and counts the waits for them as blocked, since it replays those."""
    steps = steps_to_replay(timeline)
    first, stop = np.searchsorted(timeline.step, [steps.start, steps.stop]).tolist()
    window = slice(first, stop)
    edges_ns = step_edges_ns(timeline, steps)
    begin_ns, finish_ns = edges_ns[0], edges_ns[-1]
    unfused = unfused_host_time(timeline, attention)
    claims = _host_claims(timeline, host, unfused)
    claims[HostPart.BLOCKED] |= also_blocked
    elapsed_at = partial(host_elapsed_ns, claims, begin_ns)
    marks_ns = np.clip(marks_ns, begin_ns, finish_ns)

    work = _plan_work(timeline, host, category, attention, window, elapsed_at)
    used = _blocks_to_keep(host, window, begin_ns, finish_ns)
    blocks = _plan_blocks(timeline, host, window, used, elapsed_at)
    return Plan(
        steps=len(steps),
        first_work=first,
        work=work,
        blocks=blocks,
        host_total_ns=elapsed_at(np.array([finish_ns]))[:, 0],
        fused_host_share=fused_host_share(timeline, attention, unfused),
        order=order_turns(work.stream, work.dependency, blocks.target, blocks.launched_before),
        first_step=steps.start,
        step_edges=Moments(
            np.searchsorted(timeline.step[window], np.arange(steps.start, steps.stop + 1)), elapsed_at(edges_ns)
        ),
        marks=Moments(np.searchsorted(timeline.work.launch_ns[window], marks_ns, "right"), elapsed_at(marks_ns)),
        busy_ns=_busy_ns(timeline, category, window),
        lasting=find_lasting(timeline, host),
    )


def _busy_ns(timeline: Timeline, category: Ints, window: slice) -> Floats:
    """Leaves out what could be hidden behind other work: collectives, and copies on a stream of their own."""
    work, events = timeline.work, timeline.events
    stream = timeline.work_queue
    is_side_copy = (events.kind[work.row] == Kind.MEMCPY) & (stream != np.bincount(stream).argmax())
    counted = np.flatnonzero((category != Category.COMMUNICATION) & ~is_side_copy)
    counted = counted[np.argsort(work.start_ns[counted], kind="stable")]
    start_ns, end_ns = work.start_ns[counted], work.end_ns[counted]
    # Where work overlaps, the time goes to that which began first.
    start_ns[1:] = np.maximum(start_ns[1:], np.maximum.accumulate(end_ns)[:-1])
    added_ns = np.zeros(len(work))
    added_ns[counted] = np.maximum(end_ns - start_ns, 0)
    return added_ns[window] * share_of(added_ns.sum() / timeline.steps, added_ns[window].sum())


def step_edges_ns(timeline: Timeline, steps: range) -> Nanoseconds:
    host_steps = timeline.host_steps
    return np.append(host_steps.start_ns[steps.start : steps.stop], host_steps.end_ns[steps.stop - 1])


def _host_claims(timeline: Timeline, host: Host, unfused: Intervals) -> dict[HostPart, Intervals]:
    """When the host was at each part. Whatever none of them claims is dispatch."""
    return {
        HostPart.BLOCKED: host.blocks.intervals(),
        HostPart.DATA: host.loading,
        HostPart.COMMUNICATION: host.communicating,
        HostPart.COMPILE: host.compiling,
        HostPart.ALLOCATOR: host.allocating,
        HostPart.SYNC: _sync_ops(timeline, host),
        HostPart.UNFUSED: unfused,
        HostPart.PROFILER: host.profiler_stalls,
        HostPart.STALL: host.stalls,
    }


def host_elapsed_ns(claims: dict[HostPart, Intervals], begin_ns: int, moments_ns: Nanoseconds) -> Floats:
    """How much of each part has passed at each moment. Where claims overlap, the first has the time."""
    elapsed_ns = np.zeros((len(HostPart), len(moments_ns)))
    elapsed_ns[list(claims)] = share_out(list(claims.values()), np.full(len(moments_ns), begin_ns), moments_ns)
    elapsed_ns[HostPart.DISPATCH] = moments_ns - begin_ns - elapsed_ns.sum(axis=0)
    return elapsed_ns


def _plan_work(
    timeline: Timeline,
    host: Host,
    category: Ints,
    attention: Attention,
    window: slice,
    elapsed_at: Callable[[Nanoseconds], Floats],
) -> PlannedWork:
    queues = infer_queues(timeline, host, category == Category.COMMUNICATION)
    dependency = queues.dependency[window] - window.start
    beyond_usual_ns = np.maximum(queues.latency_ns[window] - queues.usual_latency_ns, 0)
    return PlannedWork(
        category=category[window],
        stream=queues.stream[window],
        dependency=np.maximum(dependency, -1),
        duration_ns=queues.duration_ns[window],
        gap_ns=queues.gap_ns[window],
        latency_ns=queues.latency_ns[window],
        staging_ns=np.where(host.is_upload[window], beyond_usual_ns, 0),
        is_download=timeline.events.named(timeline.work.row[window], "DtoH"),
        is_transfer=is_transfer(timeline, category)[window],
        is_unfused=attention.work_where(lambda kind: not kind.fused)[window],
        is_main=np.isin(np.arange(window.start, window.stop), attention.call_main),
        layout_copy_share=layout_copy_share(category, attention)[window],
        host_elapsed_ns=elapsed_at(timeline.work.launch_ns[window]),
    )


def _blocks_to_keep(host: Host, window: slice, begin_ns: int, finish_ns: int) -> Mask:
    blocks = host.blocks
    in_steps = (blocks.start_ns >= begin_ns) & (blocks.start_ns <= finish_ns)
    kept = in_steps & (blocks.target >= window.start) & (blocks.target < window.stop)
    full_queue = np.flatnonzero(kept & blocks.is_full_queue)
    from_last = np.arange(len(full_queue))[::-1]
    kept[full_queue] = from_last % FULL_QUEUE_STRIDE == 0
    return kept


def _plan_blocks(
    timeline: Timeline, host: Host, window: slice, used: Mask, elapsed_at: Callable[[Nanoseconds], Floats]
) -> PlannedBlocks:
    blocks = host.blocks
    target, start_ns = blocks.target[used], blocks.start_ns[used]
    returned_ns = np.maximum(blocks.free_ns[used], start_ns)
    return PlannedBlocks(
        target=target - window.start,
        launched_before=np.searchsorted(timeline.work.launch_ns[window], start_ns, "right"),
        is_sync=blocks.is_sync[used],
        is_upload=blocks.is_upload[used],
        is_blocking_launch=blocks.is_blocking_launch[used],
        early_ns=np.maximum(host.work_end_ns[target] - returned_ns, 0),
        host_elapsed_ns=elapsed_at(start_ns),
    )


def steps_to_replay(timeline: Timeline) -> range:
    """The steps to replay: consecutive ones from the middle of the profiling cycle with the most work."""
    cycle = np.cumsum(~timeline.host_steps.follows)
    steps = np.flatnonzero(cycle == np.bincount(cycle[timeline.step]).argmax())
    count = int(np.clip(MAX_LAUNCHES * timeline.steps // len(timeline.work), 1, len(steps)))
    with_work = timeline.step[np.isin(timeline.step, steps)]
    middle = int(with_work[len(with_work) // 2])
    first = int(np.clip(middle - count // 2, steps[0], steps[-1] + 1 - count))
    return range(first, first + count)


def _sync_ops(timeline: Timeline, host: Host) -> Intervals:
    """The ops that sync, such as `.item()`, whose host time goes when they do."""
    rows = host.blocks.row[host.blocks.is_sync & ~host.blocks.is_upload]
    ops = timeline.top_ops.row_at(timeline.places.on_lane_of(rows, timeline.events.start_ns[rows]))
    rows = np.where(ops >= 0, ops, rows)
    return Intervals.union(timeline.events.start_ns[rows], timeline.events.end_ns[rows])
