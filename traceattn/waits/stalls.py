"""Who is to blame for each idle stretch, and for the long host work that keeps the device waiting most."""

from typing import Literal

import numpy as np
from msgspec import Struct

from traceattn.timeline.grouping import groups_by_total, number_alike
from traceattn.timeline.intervals import Intervals, pick
from traceattn.timeline.modules import Location, Where
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Indexes, Kind, Mask, Nanoseconds, Rows
from traceattn.waits.culprits import Culprits, culprit_name, find_culprits
from traceattn.waits.parts import Wait
from traceattn.waits.threads import STALL_NS
from traceattn.waits.traced_step import TracedStep

NO_ONE_CULPRIT = "Python and small ops"

# Where a stall is spent: in an optimizer that runs on the CPU, a CUDA call, ops that launch nothing, an op that does
# launch, or outside every op. In a trace without ops, that cannot be told. Scattered stalls strike anywhere.
StallKind = Literal["cpu-optimizer", "cuda-call", "cpu-ops", "op", "python", "unseen", "scattered"]

# In five runs on a crowded host, the thread paused in 13 to 25 places, and none had a fifth of the time.
SCATTERED_PLACES = 8
SCATTERED_SHARE = 1 / 3  # of the waiting; a culprit with more is named
PAUSED_LAUNCHES = 2  # stalls within a CUDA call or an op that launches, where none of the user's own work runs


class IdleCulprits(Struct, frozen=True):
    """One entry for each idle stretch."""

    name: Indexes  # into `names`; -1 where the next work was queued already, or the trace does not say
    where: Where  # the host's module and line; where the next work was queued already, that work's
    names: list[str]


class Stall(Struct, frozen=True, kw_only=True):
    """The stalls that have one culprit. A name is None where the trace has none."""

    kind: StallKind
    wait_ms: float  # the device's, per traced step, and only while the culprit ran
    name: str | None = None
    calls: float = 1.0  # of the culprit, per step
    is_function: bool = False  # the name is that of a Python function, with its file and line
    launches_kernels: bool = False  # the culprit also does the GPU's work, so the stall is only a part of it
    caller: str | None = None  # the user's function that led to it, where it is not the user's own
    inner: str | None = None  # what it spends most of its time in
    before: str | None = None  # the op that the device was waiting for
    location: Location = Location()
    has_one_line: bool = True  # or else `location` holds for only most of the time


class _Pieces(Struct, frozen=True):
    """One entry for each piece of a stall that has one culprit, or none."""

    start_ns: Nanoseconds
    end_ns: Nanoseconds
    around: Culprits
    culprit: Rows  # the one of `around` that is named, or -1
    is_cpu_optimizer: Mask
    waited_ns: Nanoseconds  # the device's, while the culprit ran
    located_by: Indexes  # the piece whose line and next op it has, which is nearly always itself


def idle_culprits(step: TracedStep) -> IdleCulprits:
    """What the host was doing during each of `step.idle`'s stretches, and where in the model and the code."""
    timeline, idle = step.timeline, step.idle
    events, skew_ns = timeline.events, timeline.clock_skew_ns
    culprits = find_culprits(timeline, step.host.threads, idle.start_ns + skew_ns, idle.end_ns + skew_ns)
    # Between two queued kernels the host is far ahead, and has no part in the gap.
    was_queued = idle.wait_ns[Wait.GAPS] > 0
    named = np.flatnonzero((culprits.doing >= 0) & ~was_queued)
    _, first, which = np.unique(events.name[culprits.doing[named]], return_index=True, return_inverse=True)
    names = [culprit_name(events, row) for row in culprits.doing[named[first]].tolist()]
    name = np.where(was_queued | (not len(timeline.ops)), -1, len(names))
    name[named] = which
    place = np.where(was_queued, pick(timeline.work.place, idle.next_work), culprits.place)
    return IdleCulprits(name, step.modules.at(place), [*names, NO_ONE_CULPRIT])


def largest_stall(step: TracedStep) -> Stall | None:
    return next(iter(largest_stalls(step, 1)), None)


def largest_stalls(step: TracedStep, most: int) -> list[Stall]:
    """The long stretches of host work by culprit, those that the device waits for most first."""
    timeline, stalls = step.timeline, step.host.stalls
    is_felt = _waited_ns(step, stalls.start_ns, stalls.end_ns) > 0
    if not is_felt.any():
        return []
    pieces = _cut_at_culprits(step, Intervals(stalls.start_ns[is_felt], stalls.end_ns[is_felt]))
    keys = _culprit_keys(step, pieces)
    groups = [group for group in groups_by_total(pieces.waited_ns, keys) if group[2] > 0]
    if groups and _are_scattered(step, pieces, places=len(groups), largest_ns=groups[0][2]):
        return [Stall(kind="scattered", wait_ms=timeline.per_step_ms(pieces.waited_ns.sum()))]
    return [_describe(step, pieces, np.flatnonzero(keys == keys[at])) for at, _, _ in groups[:most]]


def _cut_at_culprits(step: TracedStep, stalls: Intervals) -> _Pieces:
    """Stalls that touch form one stretch. What lies outside its culprit is another stall, or else nobody's.

    host    Python ...... | cudaLaunchKernel ............ |
    pieces  [ no culprit ][ cudaLaunchKernel             ]
    """
    events, start_ns, end_ns = step.timeline.events, stalls.start_ns, stalls.end_ns
    while True:
        culprits = find_culprits(step.timeline, step.host.threads, start_ns, end_ns)
        is_cpu_optimizer = _in_cpu_optimizer(step, culprits)
        culprit = np.where(is_cpu_optimizer, culprits.range, culprits.doing)
        own_start_ns = np.where(culprit >= 0, np.maximum(events.start_ns[culprit], start_ns), start_ns)
        own_end_ns = np.where(culprit >= 0, np.minimum(events.end_ns[culprit], end_ns), end_ns)
        cuts_ns = np.append(
            own_start_ns[own_start_ns - start_ns > STALL_NS], own_end_ns[end_ns - own_end_ns > STALL_NS]
        )
        if not len(cuts_ns):
            waited_ns = _waited_ns(step, own_start_ns, own_end_ns)
            located_by = _located_by(step, start_ns, end_ns, culprit)
            return _Pieces(start_ns, end_ns, culprits, culprit, is_cpu_optimizer, waited_ns, located_by)
        start_ns, end_ns = np.sort(np.append(start_ns, cuts_ns)), np.sort(np.append(end_ns, cuts_ns))


def _in_cpu_optimizer(step: TracedStep, culprits: Culprits) -> Mask:
    in_optimizer = (culprits.range >= 0) & step.timeline.events.named(culprits.range, OPTIMIZER_STEP)
    return in_optimizer & (culprits.call < 0) & ~_launch_kernels(step, culprits.range)


def _located_by(step: TracedStep, start_ns: Nanoseconds, end_ns: Nanoseconds, culprit: Rows) -> Indexes:
    """A stall without a culprit is known by the op after it, and none follows at the end of the trace. Steps repeat,
    so such a stall is the same as one that ends the step before."""
    located_by, step_end_ns = np.arange(len(culprit)), step.timeline.host_steps.end_ns[-2:]
    ends_step = [np.flatnonzero((start_ns < one_ns) & (one_ns <= end_ns) & (culprit < 0)) for one_ns in step_end_ns]
    if len(ends_step[0]):
        located_by[ends_step[-1]] = ends_step[0][0]
    return located_by


def _culprit_keys(step: TracedStep, pieces: _Pieces) -> Indexes:
    """Pieces are alike if their culprits have one name; without one, if they have one line; or else one next op."""
    names = step.timeline.events.name
    name = pick(names, pieces.culprit)
    source = np.where(name < 0, step.modules.at(pieces.around.place).source, -1)
    next_op = np.where((name < 0) & (source < 0), pick(names, _next_op(step, pieces.end_ns)), -1)
    return number_alike(name, source, next_op)[1][pieces.located_by]


def _describe(step: TracedStep, pieces: _Pieces, alike: Indexes) -> Stall:
    timeline, events, around = step.timeline, step.timeline.events, pieces.around
    alike = alike[pieces.waited_ns[alike] > 0]
    longest = int(alike[pieces.waited_ns[alike].argmax()])
    kind, culprit = _kind(step, pieces, longest), int(pieces.culprit[longest])

    def name_unless_culprit(rows: Rows) -> str | None:
        return None if rows[longest] in (-1, culprit) else culprit_name(events, int(rows[longest]))

    where = step.modules.at(around.place[pieces.located_by[alike]])
    return Stall(
        kind=kind,
        wait_ms=timeline.per_step_ms(pieces.waited_ns[alike].sum()),
        name=culprit_name(events, culprit) if culprit >= 0 else None,
        calls=len(np.unique(pieces.culprit[alike])) / timeline.steps,
        is_function=bool(culprit >= 0 and events.kind[culprit] == Kind.FRAME),
        launches_kernels=bool(_launch_kernels(step, pieces.culprit[[longest]])[0]),
        caller=name_unless_culprit(around.caller),
        inner=name_unless_culprit(around.innermost_frame) if kind == "python" else None,
        before=timeline.name_of(_next_op(step, pieces.end_ns[pieces.located_by[[longest]]]))[0],
        location=step.modules.locate(where, pieces.waited_ns[alike]),
        has_one_line=len(np.unique(where.source)) == 1,
    )


def _are_scattered(step: TracedStep, pieces: _Pieces, places: int, largest_ns: float) -> bool:
    """Whether the thread pauses wherever it happens to be, so that no one place is to blame."""
    if places < SCATTERED_PLACES or largest_ns > SCATTERED_SHARE * pieces.waited_ns.sum():
        return False
    around, is_felt = pieces.around, pieces.waited_ns > 0
    timeline, ops = step.timeline, around.op[is_felt & (around.op >= 0) & (around.call < 0)]
    first, stop = np.searchsorted(timeline.work.launch_ns, [timeline.events.start_ns[ops], timeline.events.end_ns[ops]])
    in_launching_op = (stop > first) & timeline.events.named(ops, "^aten::")
    return bool(in_launching_op.sum() + (is_felt & (around.call >= 0)).sum() >= PAUSED_LAUNCHES)


def _waited_ns(step: TracedStep, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Nanoseconds:
    """How long the device waited during each of these stretches of long host work."""
    idle, skew_ns = step.idle, step.timeline.clock_skew_ns
    is_stalled = idle.stalled_ns > 0
    waiting = Intervals(idle.start_ns[is_stalled] + skew_ns, idle.end_ns[is_stalled] + skew_ns)
    return waiting.overlap(start_ns, end_ns)


def _next_op(step: TracedStep, time_ns: Nanoseconds) -> Rows:
    timeline = step.timeline
    return np.append(timeline.work_op, -1)[np.searchsorted(timeline.work.launch_ns, time_ns)]


def _kind(step: TracedStep, pieces: _Pieces, piece: int) -> StallKind:
    timeline, op = step.timeline, pieces.around.op[[piece]]
    if pieces.around.call[piece] >= 0:
        return "cuda-call"
    if pieces.is_cpu_optimizer[piece]:
        return "cpu-optimizer"
    if op[0] >= 0:
        return "cpu-ops" if (timeline.events.named(op, "^aten::") & ~_launch_kernels(step, op))[0] else "op"
    if not len(timeline.ops):
        return "unseen"
    start_ns, end_ns = pieces.start_ns[[piece]], pieces.end_ns[[piece]]
    in_ops_ns = step.host.threads.ops.intervals().overlap(start_ns, end_ns)
    return "cpu-ops" if (2 * in_ops_ns > end_ns - start_ns).all() else "python"


def _launch_kernels(step: TracedStep, rows: Rows) -> Mask:
    """Whether a kernel is launched during each of these events; False for -1."""
    events, work = step.timeline.events, step.timeline.work
    launch_ns = work.launch_ns[events.kind[work.row] == Kind.KERNEL]
    first, stop = np.searchsorted(launch_ns, [events.start_ns[rows], events.end_ns[rows]])
    return (rows >= 0) & (stop > first)
