"""What the host was doing during a stretch of time: the op, call, range or Python function that covers most of it."""

import re

import numpy as np
from msgspec import Struct

from traceattn.quantities import without_folders
from traceattn.timeline.host_names import PROFILER_STEP, SERVING_STEP
from traceattn.timeline.intervals import pick
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.timeline.stacks import Owner, parse_frame, read_frame
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Events, Ints, Kind, Mask, Nanoseconds, Rows
from traceattn.waits.threads import Threads

_BUILT_IN = re.compile(r"<built-in (?:method|function) (?P<function>\w+)")


class Culprits(Struct, frozen=True):
    """One entry for each stretch. Each row is of an event that covers more than half of it, or -1."""

    doing: Rows  # the narrowest of `call`, `op`, `range` and `function`
    call: Rows  # a CUDA call
    op: Rows
    range: Rows  # a `record_function`, other than the step's own
    function: Rows  # the widest Python function that launches nothing, or else `caller`
    caller: Rows  # the innermost function of the user's own
    innermost_frame: Rows  # whoever's it is, such as `time.sleep`
    place: Ints  # the middle of the stretch, on the thread that was at work


def find_culprits(timeline: Timeline, threads: Threads, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Culprits:
    """The times are on the host's clock."""
    events, frames = timeline.events, threads.frames

    def covering(spans: Spans) -> Rows:
        on_each_thread = [_covering(timeline, spans, lane, start_ns, end_ns) for lane in threads.lanes.tolist()]
        return _narrowest(events, np.full(len(start_ns), -1), *on_each_thread)

    call, op = covering(threads.calls), covering(threads.ops)
    in_range = covering(threads.ranges.take(~events.named(threads.ranges.row, f"{PROFILER_STEP}|{SERVING_STEP}")))
    in_range = np.where(_in_closure(timeline, in_range, end_ns), -1, in_range)
    owner = events.map_names(frames.row, lambda name: read_frame(name)[0])
    caller = covering(frames.take(owner == Owner.USER))
    host_only = covering(_launching_nothing(timeline, frames.take(owner >= Owner.LIBRARY)).outermost())
    function = np.where(host_only >= 0, host_only, caller)
    return Culprits(
        doing=_narrowest(events, call, op, in_range, function),
        call=call,
        op=op,
        range=in_range,
        function=function,
        caller=caller,
        innermost_frame=covering(frames),
        place=_place(timeline, threads, _narrowest(events, call, op), (start_ns + end_ns) // 2),
    )


def culprit_name(events: Events, row: int) -> str:
    """As a user would write it: `augment (data.py:53)` for a frame, `Optimizer.step#AdamW.step` for a range."""
    name = events.name_of(row)
    if events.kind[row] != Kind.FRAME:
        return name
    if frame := parse_frame(name):
        return f"{frame.function} ({without_folders(frame.file)}:{frame.line})"
    built_in = _BUILT_IN.match(name)
    return f"{built_in['function']}()" if built_in else without_folders(name)


def _covering(timeline: Timeline, spans: Spans, lane: int, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Rows:
    """The innermost span of one thread that covers more than half of each stretch. It must cover the middle."""
    start, end = timeline.places.on_lane(lane, start_ns), timeline.places.on_lane(lane, end_ns)
    found = spans.innermost((start + end) // 2)
    unsettled = np.flatnonzero(found >= 0)
    while len(unsettled):
        span = found[unsettled]
        covered = np.minimum(spans.end[span], end[unsettled]) - np.maximum(spans.start[span], start[unsettled])
        unsettled = unsettled[2 * covered <= (end - start)[unsettled]]
        found[unsettled] = spans.parent[found[unsettled]]
        unsettled = unsettled[found[unsettled] >= 0]
    return pick(spans.row, found)


def _in_closure(timeline: Timeline, ranges: Rows, end_ns: Nanoseconds) -> Mask:
    """Lightning runs the training step inside `Optimizer.step`, which is not to blame until its backward pass ends."""
    events, found = timeline.events, np.flatnonzero(ranges >= 0)
    found = found[events.named(ranges[found], OPTIMIZER_STEP)]
    backward_end_ns = np.sort(events.end_ns[timeline.autograd.engine.row])
    ended_before, ended_inside = np.searchsorted(backward_end_ns, [end_ns[found], events.end_ns[ranges[found]]])
    in_closure = np.zeros(len(ranges), bool)
    in_closure[found] = ended_inside > ended_before
    return in_closure


def _narrowest(events: Events, *candidates: Rows) -> Rows:
    rows = np.array(candidates)
    length_ns = np.where(rows >= 0, events.end_ns[rows] - events.start_ns[rows], np.iinfo(np.int64).max)
    return rows[length_ns.argmin(axis=0), np.arange(rows.shape[1])]


def _launching_nothing(timeline: Timeline, spans: Spans) -> Spans:
    events, launch_ns = timeline.events, timeline.work.launch_ns
    launched_before = np.searchsorted(launch_ns, events.start_ns[spans.row])
    return spans.take(np.searchsorted(launch_ns, events.end_ns[spans.row]) == launched_before)


def _place(timeline: Timeline, threads: Threads, inside: Rows, middle_ns: Nanoseconds) -> Ints:
    """Between ops, the thread at work is the one that makes the next op or call."""
    rows = np.append(threads.ops.row, threads.calls.row)
    if not len(rows):
        return timeline.places.on_lane(0, middle_ns)
    rows = rows[np.argsort(timeline.events.start_ns[rows], kind="stable")]
    following = rows[np.minimum(np.searchsorted(timeline.events.start_ns[rows], middle_ns), len(rows) - 1)]
    return timeline.places.on_lane_of(np.where(inside >= 0, inside, following), middle_ns)
