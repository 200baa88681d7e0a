"""Launches, syncs, and the ops and allocations that kept the device waiting."""

import numpy as np
from msgspec import Struct

from traceattn.quantities import without_folders
from traceattn.timeline.categories import OPTIMIZER, PHASES
from traceattn.timeline.grouping import MAX_ROWS, groups_by_total
from traceattn.timeline.host_names import ALLOCATOR_CALL
from traceattn.timeline.intervals import Intervals, pick, total_by
from traceattn.timeline.modules import Location
from traceattn.trace.events import Indexes, Kind
from traceattn.waits.compiling import CompileKind
from traceattn.waits.parts import Wait
from traceattn.waits.syncs import SYNC_KINDS
from traceattn.waits.traced_step import TracedStep


class Sync(Struct, frozen=True, kw_only=True):
    name: str
    source: str | None  # the Python function that made it, with stacks; or its line, in a recording
    count: float
    blocked_ms: float  # the host waiting for the device
    wait_ms: float  # the device waiting for the host afterwards, in the trace
    kind: str | None = None  # a key of `budget.syncs.SYNC_KINDS`; None in reports that were saved without it
    module: str | None = None
    library_source: str | None = None  # the line inside a library that `source` led to
    after: str | None = None  # the op that launched last before it, which tells syncs apart where no source does
    phase: str | None = None  # of the last kernel before it

    @property
    def whereabouts(self) -> str | None:
        """As in `in mask (train.py:42)`, or else `after aten::all in forward`."""
        lines = ", ".join(filter(None, dict.fromkeys((self.source, self.library_source))))
        if self.module or lines:
            return f"in {self.module} ({lines})" if self.module and lines else f"in {self.module or lines}"
        if self.phase == "optimizer":
            return "after the optimizer's kernels"
        if self.after:
            return f"after {self.after} in {self.phase}"
        return f"in {self.phase}" if self.phase else None


class HostWait(Struct, frozen=True, kw_only=True):
    op: str
    phase: str
    wait_ms: float


class Launches(Struct, frozen=True, kw_only=True):
    count: float
    graph_launches: float
    host_ms: float
    queue_full_ms: float  # part of host_ms, and no overhead
    median_delay_us: float
    median_queue_depth: float
    max_queue_depth: int


NO_OP = "(outside any op)"


def launch_statistics(step: TracedStep) -> Launches | None:
    timeline, host = step.timeline, step.host
    if not timeline.has_launches or not len(timeline.work):
        return None
    first = timeline.work.take(host.first_of_launch)
    depth = host.queue_depth[host.first_of_launch]
    return Launches(
        count=len(first) / timeline.steps,
        graph_launches=int(timeline.events.named(first.launch, "GraphLaunch").sum()) / timeline.steps,
        host_ms=timeline.per_step_ms((timeline.events.end_ns[first.launch] - first.launch_ns).sum()),
        queue_full_ms=timeline.per_step_ms(host.blocks.intervals(host.blocks.is_full_queue).total_ns),
        median_delay_us=float(np.median(host.launch_delay_ns[host.first_of_launch])) / 1e3,
        median_queue_depth=float(np.median(depth)),
        max_queue_depth=int(depth.max()),
    )


def syncs(step: TracedStep) -> tuple[Sync, ...]:
    """Every sync of the steps, those from one place as one row, and the costliest first."""
    timeline, host, idle = step.timeline, step.host, step.idle
    if not timeline.has_launches or not len(host.syncs):
        return ()
    found, blocks, events = host.syncs, host.blocks, timeline.events
    blocked_ns = total_by(
        found.of_block[blocks.is_sync], (blocks.free_ns - blocks.start_ns)[blocks.is_sync], len(found)
    )
    follows = idle.after_sync >= 0
    wait_ns = total_by(found.of_block[idle.after_sync[follows]], idle.wait_ns[Wait.SYNC][follows], len(found))

    frame, where = host.sync_frames(), step.modules.at(found.place)
    earlier = _kernel_before(step, found.last_work)
    # A sync that is named after its own op needs no other op to tell it by.
    earlier_op = np.where(found.is_named_by_op, -1, pick(timeline.work_op, earlier))
    phase = pick(step.work_phase, earlier)
    has_source = (frame >= 0) | (where.source >= 0)
    keys = (
        np.unique(found.names, return_inverse=True)[1],
        pick(events.name, frame),
        where.source,
        where.library_source,
        np.where(has_source | (phase == OPTIMIZER), -1, pick(events.name, earlier_op)),
        np.where(has_source, -1, phase),
    )
    _, first, group = np.unique(np.array(keys), axis=1, return_index=True, return_inverse=True)
    rows = []
    for number, at in enumerate(first.tolist()):
        alike = np.flatnonzero(group == number)
        location = step.modules.locate(where.take(alike), np.ones(len(alike)))
        has_frame = frame[at] >= 0
        rows.append(
            Sync(
                name=found.names[at],
                source=without_folders(events.name_of(frame[at])) if has_frame else location.source,
                count=len(alike) / timeline.steps,
                blocked_ms=timeline.per_step_ms(blocked_ns[alike].sum()),
                wait_ms=timeline.per_step_ms(wait_ns[alike].sum()),
                kind=SYNC_KINDS[found.kind[at]].key,
                module=location.module,
                library_source=None if has_frame else _outside_torch(location.library_source),
                after=timeline.name_of(earlier_op[[at]])[0],
                phase=PHASES[phase[at]] if phase[at] >= 0 else None,
            )
        )
    return tuple(sorted(rows, key=lambda sync: (-sync.wait_ms, -sync.blocked_ms)))


def _kernel_before(step: TracedStep, work: Indexes) -> Indexes:
    """The last kernel launched up to each piece of work, or -1. Steps repeat, so before the first comes the last."""
    timeline = step.timeline
    kernels = np.flatnonzero(timeline.events.kind[timeline.work.row] == Kind.KERNEL)
    if not len(kernels):
        return np.full(len(work), -1)
    before = np.searchsorted(kernels, work, "right") - 1
    return kernels[before] if timeline.steps > 1 else pick(kernels, before)


def _outside_torch(source: str | None) -> str | None:
    return None if source is None or source.startswith("torch/") else source


def host_waits(step: TracedStep) -> tuple[tuple[HostWait, ...], dict[str, float]]:
    """The waiting for the host, by the op and phase of the work that was being prepared, and by phase alone."""
    timeline, idle = step.timeline, step.idle
    waited = (idle.wait_ns[Wait.HOST] > 0) & (idle.next_work >= 0)
    next_work, wait_ns = idle.next_work[waited], idle.wait_ns[Wait.HOST][waited]
    op, phase = timeline.work_op[next_work], step.work_phase[next_work]
    names = pick(timeline.events.name, op)
    by_op = tuple(
        HostWait(
            op=timeline.events.names[names[at]] if names[at] >= 0 else NO_OP,
            phase=PHASES[phase[at]],
            wait_ms=timeline.per_step_ms(total_ns),
        )
        for at, _, total_ns in list(groups_by_total(wait_ns, names, phase))[:MAX_ROWS]
    )
    return by_op, dict(zip(PHASES, map(timeline.per_step_ms, total_by(phase, wait_ns, len(PHASES))), strict=True))


def allocator_calls(step: TracedStep) -> tuple[dict[str, float], Location]:
    """The allocator's calls that the device waited for: how many a step has of each, the costliest first, and where."""
    timeline, idle, events = step.timeline, step.idle, step.timeline.events
    calls, skew_ns = step.host.calls.named(ALLOCATOR_CALL).outermost(), timeline.clock_skew_ns
    is_waiting = idle.wait_ns[Wait.ALLOCATOR] > 0
    waiting = Intervals(idle.start_ns[is_waiting] + skew_ns, idle.end_ns[is_waiting] + skew_ns)
    waited_ns = waiting.overlap(events.start_ns[calls.row], events.end_ns[calls.row])
    calls, waited_ns = calls.take(waited_ns > 0), waited_ns[waited_ns > 0]
    counts = {
        calls.name(at): count / timeline.steps for at, count, _ in groups_by_total(waited_ns, events.name[calls.row])
    }
    return counts, step.modules.of_places((calls.start + calls.end) // 2, waited_ns)


def idle_during_ns(step: TracedStep, wait: Wait, intervals: Intervals) -> int:
    """How much of the waiting of one kind falls within these times of the host."""
    idle, skew_ns = step.idle, step.timeline.clock_skew_ns
    overlap_ns = intervals.overlap(idle.start_ns + skew_ns, idle.end_ns + skew_ns)
    return int(np.minimum(overlap_ns, idle.wait_ns[wait]).sum())


def largest_compile_kind(step: TracedStep) -> CompileKind:
    by_kind = step.host.compiling_by_kind
    return max(by_kind, key=lambda kind: idle_during_ns(step, Wait.COMPILE, by_kind[kind]) if len(by_kind[kind]) else 0)
