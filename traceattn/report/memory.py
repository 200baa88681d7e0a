"""The peak of memory, and what holds it."""

import numpy as np

from traceattn.replay.lifetimes import recorded_peak_bytes
from traceattn.replay.study import Study
from traceattn.report.records import Memory, MemoryHolder
from traceattn.timeline.categories import BACKWARD, FORWARD, OPTIMIZER, PHASES
from traceattn.timeline.grouping import MAX_ROWS, groups_by_total
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Indexes, Ints, Mask
from traceattn.waits.memory import Allocations

BYTES_PER_MB = 1e6
EARLIER = "earlier"  # the phase of what was allocated before the trace: weights, optimizer state and the like


def memory(study: Study) -> Memory:
    allocations, capacity_bytes = study.allocations, study.timeline.device.memory_bytes
    capacity_mb = capacity_bytes / BYTES_PER_MB if capacity_bytes else None
    if allocations is None:
        recorded_bytes = recorded_peak_bytes(study)
        return Memory(
            peak_mb=None if recorded_bytes is None else recorded_bytes / BYTES_PER_MB, capacity_mb=capacity_mb
        )

    timeline, peak, alive = study.timeline, allocations.peak, allocations.alive_at_peak
    unseen_bytes = unseen_by_the_profiler_bytes(study, allocations)
    peak_mb = (int(allocations.total_bytes[peak]) + unseen_bytes) / BYTES_PER_MB
    size_mb = allocations.size_bytes[alive] / BYTES_PER_MB
    phase, in_attention = allocation_phases(study, allocations), attention_allocations(study, allocations)
    by_phase_mb = dict(zip(PHASES, total_by(phase[alive], size_mb, len(PHASES)).tolist(), strict=True))
    is_partial = allocations.on_cpu and recorded_peak_bytes(study) is None
    if not is_partial:
        by_phase_mb[EARLIER] = max(peak_mb - float(size_mb.sum()), 0.0)

    attention_is_known = _attention_is_known(study)
    without_attention_mb = (allocations.peak_bytes_without(in_attention) + unseen_bytes) / BYTES_PER_MB
    peak_place = allocations.place[[peak]]
    location = study.modules.of_places(peak_place)
    return Memory(
        peak_mb=peak_mb,
        attention_mb=float(size_mb[in_attention[alive]].sum()) if attention_is_known else None,
        peak_without_attention_mb=without_attention_mb if attention_is_known else None,
        peak_is_partial=is_partial,
        peak_at_ms=float(allocations.time_ns[peak] - timeline.host_steps.start_ns[allocations.step[peak]]) / 1e6,
        peak_phase=PHASES[phase[peak]],
        peak_op=timeline.name_of(timeline.top_ops.row_at(peak_place))[0],
        peak_module=location.module,
        peak_source=location.source,
        by_phase_mb=by_phase_mb,
        holders=_holders(study, allocations, phase, in_attention if attention_is_known else None),
        capacity_mb=capacity_mb,
    )


def unseen_by_the_profiler_bytes(study: Study, allocations: Allocations) -> int:
    """On the CPU the profiler leaves out older tensors, which the recorder's own peak includes."""
    recorded_bytes = recorded_peak_bytes(study)
    if not allocations.on_cpu or recorded_bytes is None:
        return 0
    return max(recorded_bytes - int(allocations.total_bytes[allocations.peak]), 0)


def _attention_is_known(study: Study) -> bool:
    """Its allocations are found by its ops, so it must have some wherever it ran."""
    attention = study.attention
    has_ops = np.isin(np.arange(len(attention.call_kind)), attention.host_call)
    return bool(has_ops.all()) and not study.unresolved.any()


def attention_allocations(study: Study, allocations: Allocations) -> Mask:
    return study.timeline.places.spans(study.attention.host_rows).encloses(allocations.place)


def allocation_phases(study: Study, allocations: Allocations) -> Indexes:
    """For each memory event, an index into PHASES."""
    timeline = study.timeline
    # Lightning runs the whole step inside `Optimizer.step`, so the work that follows must be the optimizer's too.
    following = np.minimum(np.searchsorted(timeline.work.launch_ns, allocations.time_ns), len(timeline.work) - 1)
    in_optimizer = timeline.annotations.named(OPTIMIZER_STEP).encloses(allocations.place)
    in_optimizer &= pick(study.work_phase, following) == OPTIMIZER
    in_backward = timeline.autograd.is_backward(allocations.place)
    return np.select([in_backward, in_optimizer], [BACKWARD, OPTIMIZER], FORWARD)


def _holders(
    study: Study, allocations: Allocations, phase: Indexes, in_attention: Mask | None
) -> tuple[MemoryHolder, ...]:
    timeline, modules, alive = study.timeline, study.modules, allocations.alive_at_peak
    size_bytes, phase, places = allocations.size_bytes[alive], phase[alive], allocations.place[alive]
    where = modules.at(places)
    folded, entry_of_module = modules.tree.folded
    entry = pick(entry_of_module, where.module)
    op = pick(timeline.events.name, timeline.top_ops.row_at(places))
    # Without a module, the op is the best name for a holder.
    op_key = np.where(entry >= 0, -1, op)

    def holder(at: int, total_bytes: float) -> MemoryHolder:
        members = (entry == entry[at]) & (phase == phase[at]) & (op_key == op_key[at])
        attention_bytes = None if in_attention is None else int(size_bytes[members & in_attention[alive]].sum())
        return MemoryHolder(
            module=folded.paths[entry[at]] if entry[at] >= 0 else None,
            phase=PHASES[phase[at]],
            size_mb=total_bytes / BYTES_PER_MB,
            attention_mb=None if attention_bytes is None else attention_bytes / BYTES_PER_MB,
            op=_largest(timeline.events.names, op[members], size_bytes[members]),
            source=_largest(modules.sources, where.source[members], size_bytes[members]),
        )

    groups = list(groups_by_total(size_bytes, entry, phase, op_key))[:MAX_ROWS]
    return tuple(holder(at, total_bytes) for at, _, total_bytes in groups)


def _largest(names: list[str], index: Indexes, size_bytes: Ints) -> str | None:
    largest = int(np.bincount(index + 1, size_bytes).argmax()) - 1
    return names[largest] if largest >= 0 else None
