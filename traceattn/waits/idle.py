"""Giving every idle moment of the device one reason, and so splitting each step into parts that add up exactly."""

import numpy as np
from msgspec import Struct

from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import Intervals, distinct, pick, share_out
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds
from traceattn.waits.blocks import Blocks
from traceattn.waits.host import Host, is_held_up
from traceattn.waits.parts import WAIT_PARTS, Wait
from traceattn.waits.syncs import Syncs

SMALL_GAP_NS = 100_000  # queued work that starts later than this was held up by something that the trace does not show
NORMAL_GAP_NS = 3_000  # queued kernels follow each other within 1 to 2 µs on H100 and H200


class Idle(Struct, frozen=True):
    """The stretches of the steps in which the device ran none of their work."""

    start_ns: Nanoseconds
    end_ns: Nanoseconds
    step: Indexes
    next_work: Indexes  # the work that ended it, or -1
    wait_ns: Nanoseconds  # one row per cause; the columns add up to the stretches
    after_sync: Indexes  # the latest sync before it, as an index into the host's blocks, or -1
    stalled_ns: Nanoseconds  # the part of its waiting for the host that is long host work
    profiler_ns: Nanoseconds  # and the part that is the profiler asking for a buffer


def blame_idle(timeline: Timeline, host: Host) -> Idle:
    start_ns, end_ns, step = _idle_stretches(timeline)
    next_work = _next_work(timeline, end_ns)
    since_ns, until_ns = start_ns + timeline.clock_skew_ns, end_ns + timeline.clock_skew_ns
    wait_ns = _causes_ns(timeline, host, next_work, since_ns, until_ns)
    is_blind = _is_blind(timeline, next_work, start_ns, end_ns)
    wait_ns[:, is_blind] = 0
    wait_ns[Wait.UNKNOWN, is_blind] = (end_ns - start_ns)[is_blind]

    # Long host work and the profiler's own pauses are to blame themselves, whatever sync came before them.
    stalled_ns = np.minimum(host.stalls.overlap(since_ns, until_ns), wait_ns[Wait.HOST])
    profiler_ns = np.minimum(host.profiler_stalls.overlap(since_ns, until_ns), wait_ns[Wait.HOST] - stalled_ns)
    after_sync = _latest_sync(host.blocks, since_ns)
    lead_ns = _lead_lacking_ns(host.syncs, after_sync, wait_ns.sum(axis=0) - wait_ns[Wait.GAPS])
    wait_ns[Wait.SYNC] = np.minimum(lead_ns, wait_ns[Wait.HOST] - stalled_ns - profiler_ns)
    wait_ns[Wait.HOST] -= wait_ns[Wait.SYNC]
    return Idle(start_ns, end_ns, step, next_work, wait_ns, after_sync, stalled_ns, profiler_ns)


def _next_work(timeline: Timeline, end_ns: Nanoseconds) -> Indexes:
    work = timeline.work
    by_start = np.argsort(work.start_ns, kind="stable")
    position = np.searchsorted(work.start_ns[by_start], end_ns)
    return pick(by_start, np.where(position < len(work), position, -1))


def _causes_ns(
    timeline: Timeline, host: Host, next_work: Indexes, since_ns: Nanoseconds, until_ns: Nanoseconds
) -> Nanoseconds:
    """A row for each cause. What syncs caused is still among the waiting for the host."""
    length_ns = until_ns - since_ns
    wait_ns = np.zeros((len(WAIT_PARTS), len(length_ns)), np.int64)
    queued = _was_queued(timeline, host, next_work, since_ns, length_ns)

    late = np.flatnonzero(~queued)
    claims = {
        Wait.DATA: host.loading | host.staging,
        Wait.COMMUNICATION: host.communicating,
        Wait.COMPILE: host.compiling,
        Wait.ALLOCATOR: host.allocating,
        Wait.UNKNOWN: host.unseen_waits,
    }
    wait_ns[np.ix_(np.array([*claims]), late)] = share_out(list(claims.values()), since_ns[late], until_ns[late])
    wait_ns[Wait.HOST, late] = length_ns[late] - wait_ns[:, late].sum(axis=0)

    held_up = np.flatnonzero(queued & (length_ns > SMALL_GAP_NS))
    wait_ns[Wait.GAPS] = np.where(queued & (length_ns <= SMALL_GAP_NS), length_ns, 0)
    wait_ns[Wait.COMMUNICATION, held_up] = host.collectives.overlap(since_ns[held_up], until_ns[held_up])
    wait_ns[Wait.UNKNOWN, held_up] = length_ns[held_up] - wait_ns[Wait.COMMUNICATION, held_up]
    return wait_ns


def _is_blind(timeline: Timeline, next_work: Indexes, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Mask:
    """Whether the device may well have been running work that is lost or left out, or the host is not in the trace."""
    if timeline.mode != "cpu" and not timeline.has_launches:
        return np.ones(len(start_ns), bool)
    events, uncounted = timeline.events, timeline.uncounted_work
    busy_otherwise = Intervals.union(events.start_ns[uncounted], events.end_ns[uncounted])
    return (busy_otherwise.overlap(start_ns, end_ns) > 0) | _follows_lost_launch(timeline, next_work)


def _idle_stretches(timeline: Timeline) -> tuple[Ints, Ints, Ints]:
    """Cut at the ends of steps, so that each belongs to one."""
    step_start_ns, step_end_ns = timeline.step_start_ns, timeline.step_end_ns
    gaps = timeline.busy.gaps(int(step_start_ns[0]), int(step_end_ns[-1]))
    edges_ns = distinct(np.concatenate([gaps.start_ns, gaps.end_ns, step_start_ns, step_end_ns]))
    start_ns, end_ns = edges_ns[:-1], edges_ns[1:]
    step = np.searchsorted(step_start_ns, start_ns, "right") - 1
    idle = (gaps.overlap(start_ns, end_ns) > 0) & (start_ns < step_end_ns[step])
    return start_ns[idle], end_ns[idle], step[idle]


def _was_queued(
    timeline: Timeline, host: Host, next_work: Indexes, since_ns: Nanoseconds, length_ns: Nanoseconds
) -> Mask:
    """Whether the host had already handed over the work that ended each stretch.

    host    launch A  launch B                launch C
    device       [ A ......... ]gap[ B ] wait    [ C ]
    """
    work = timeline.work
    if timeline.mode == "cpu":
        return np.zeros(len(next_work), bool)
    handed_ns = pick(timeline.events.end_ns[work.launch], next_work, np.iinfo(np.int64).max)
    handed_over = (handed_ns <= since_ns) | is_held_up(handed_ns, since_ns + length_ns, length_ns)
    # A graph's launch, and a blocking copy, return only after their work has begun.
    begun = pick(work.launch_ns, next_work, np.iinfo(np.int64).max) <= since_ns
    return handed_over | (begun & (~pick(host.first_of_launch, next_work, True) | (length_ns <= NORMAL_GAP_NS)))


def _follows_lost_launch(timeline: Timeline, next_work: Indexes) -> Mask:
    """Whether a launch whose kernel is missing came between the work on either side of each stretch."""
    lost_ns = np.sort(timeline.events.start_ns[timeline.lost_launches])
    launch_ns = np.concatenate([[np.iinfo(np.int64).min], timeline.work.launch_ns, [np.iinfo(np.int64).max]])
    following = np.where(next_work >= 0, next_work, len(timeline.work))
    return np.searchsorted(lost_ns, launch_ns[following + 1]) > np.searchsorted(lost_ns, launch_ns[following])


def _latest_sync(blocks: Blocks, since_ns: Nanoseconds) -> Indexes:
    """The last sync to begin before each stretch does. One that begins within it finds the device idle already."""
    syncs = np.flatnonzero(blocks.is_sync)
    return pick(syncs, np.searchsorted(blocks.start_ns[syncs], since_ns, "right") - 1)


def _lead_lacking_ns(syncs: Syncs, after_sync: Indexes, waiting_ns: Nanoseconds) -> Nanoseconds:
    """How far ahead of the device the host would be as each stretch begins, had no sync held it back.

    That much of the stretch would go if the syncs went. Each sync adds the time that it took, and each wait, whatever
    its cause, would have used up as much.

    host    launch A  sync ........ | Python  launch B
    device       [ A ............. ]   wait       [ B ]
    """
    held_so_far_ns = pick(np.cumsum(syncs.held_ns), pick(syncs.of_block, after_sync), 0)
    balance_after_ns = held_so_far_ns - np.cumsum(waiting_ns)
    # A lead cannot fall below nothing: waiting beyond it would have happened anyway, and leaves no debt.
    forgiven_ns = -np.minimum(np.minimum.accumulate(np.append(0, balance_after_ns))[:-1], 0)
    return np.maximum(balance_after_ns + waiting_ns + forgiven_ns, 0)


def split_steps(timeline: Timeline, category: Ints, idle: Idle) -> Ints:
    """Nanoseconds, with a row for each of `PARTS` and a column for each step."""
    work = timeline.work
    claims = [Intervals.union(work.start_ns[category == one], work.end_ns[category == one]) for one in Category]
    waits_ns = np.zeros((len(WAIT_PARTS), timeline.steps), np.int64)
    for row, wait_ns in zip(waits_ns, idle.wait_ns, strict=True):
        np.add.at(row, idle.step, wait_ns)
    return np.vstack([share_out(claims, timeline.step_start_ns, timeline.step_end_ns), waits_ns])
