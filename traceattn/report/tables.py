"""The columns of a report's DataFrames. docs/python.md describes each."""

from typing import Any

import msgspec
import numpy as np

from traceattn.cost.totals import total_up
from traceattn.replay.study import Study
from traceattn.report.attention import CallTimes, summarise_attention
from traceattn.report.memory import BYTES_PER_MB, allocation_phases, attention_allocations, unseen_by_the_profiler_bytes
from traceattn.report.modules import layer_name, own_times_ms, work_layers
from traceattn.report.records import Summary
from traceattn.timeline.categories import PHASES, Category
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.modules import Where
from traceattn.trace.events import Indexes, Nanoseconds, Rows
from traceattn.trace.inputs import parse_inputs
from traceattn.waits.parts import PARTS, WAIT_PARTS
from traceattn.waits.stalls import idle_culprits

Columns = dict[str, Any]


def labels_at(labels: Any, index: Indexes) -> Any:
    """`labels[index]`, None at -1, sharing one string per label."""
    return np.array([*labels, None], object)[index]


def names_of(study: Study, rows: Rows) -> Any:
    return labels_at(study.timeline.events.names, pick(study.timeline.events.name, rows))


def since_start_ms(study: Study, time_ns: Nanoseconds) -> Any:
    return (time_ns - study.timeline.host_steps.start_ns[0]) / 1e6


def struct_table(rows: tuple[Any, ...], kind: type) -> Columns:
    names = [field.name for field in msgspec.structs.fields(kind)]
    return {name: [getattr(row, name) for row in rows] for name in names}


SHAPE_COLUMNS = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "dtype", "causal", "masked")
CALL_COLUMNS = (
    "count", "device_ms", "host_ms", "device_us_per_call", "host_us_per_call", "launch_delay_us", "tflops",
    "tflops_low", "tflops_high", "model_tflops", "share_of_peak", "gb_per_s", "kernel", "evidence",
)  # fmt: skip


def attention_table(summary: Summary) -> Columns:
    calls = summary.attention.calls
    columns: Columns = {name: [getattr(call, name) for call in calls] for name in ("backend", "phase", "recomputed")}
    columns |= {name: [getattr(call.shape, name) for call in calls] for name in SHAPE_COLUMNS}
    return columns | {name: [getattr(call, name) for call in calls] for name in CALL_COLUMNS}


def calls_table(study: Study) -> Columns:
    attention, times = study.attention, CallTimes(study)
    return {
        "call": np.arange(len(attention.call_kind)),
        "step": attention.call_step,
        "backend": labels_at([kind.backend for kind in attention.kinds], attention.call_kind),
        "phase": labels_at([kind.phase for kind in attention.kinds], attention.call_kind),
        "shape": labels_at([kind.shape.describe() for kind in attention.kinds], attention.call_kind),
        "host_us": times.host_ns / 1e3,
        "launch_delay_us": times.launch_delay_ns / 1e3,
        "device_us": times.device_ns / 1e3,
    }


MAX_POINTS = 2000  # more than a plot has pixels
_MEMORY_COLUMNS = (
    "step", "time_ms", "size_mb", "allocated_mb", "attention_mb", "holds_peak_memory", "in_attention", "phase", "op",
    "module", "module_type", "source", "library_source",
)  # fmt: skip


def where_columns(study: Study, where: Where) -> Columns:
    modules = study.modules
    return {
        "module": labels_at(modules.paths, where.module),
        "module_type": labels_at(modules.types, where.type),
        "source": labels_at(modules.sources, where.source),
        "library_source": labels_at(modules.sources, where.library_source),
    }


def modules_table(study: Study) -> Columns:
    """A row for each module, with no layers folded."""
    tree, own = study.modules.tree, own_times_ms(study)
    folded, entry = tree.folded
    columns = {
        "module": labels_at(tree.paths, np.arange(len(tree))),
        "type": labels_at(tree.types, tree.type),
        "group": labels_at(folded.paths, entry),
        "parent": labels_at(tree.paths, tree.parent),
        "depth": tree.depth,
        "device_ms": tree.with_children(own.device),
        "own_ms": own.device,
        "forward_ms": tree.with_children(own.forward),
        "backward_ms": tree.with_children(own.backward),
        "attention_ms": tree.with_children(own.attention),
    }
    return {name: column[tree.reading_order] for name, column in columns.items()}


def memory_table(study: Study) -> Columns:
    """A row for each allocation and each free."""
    allocations, timeline = study.allocations, study.timeline
    if allocations is None:
        return {name: [] for name in _MEMORY_COLUMNS}
    in_attention = attention_allocations(study, allocations)
    alive_at_peak = np.zeros(len(in_attention), bool)
    alive_at_peak[allocations.alive_at_peak] = True
    return {
        "step": allocations.step,
        "time_ms": since_start_ms(study, allocations.time_ns),
        "size_mb": allocations.size_bytes / BYTES_PER_MB,
        "allocated_mb": (allocations.total_bytes + unseen_by_the_profiler_bytes(study, allocations)) / BYTES_PER_MB,
        "attention_mb": allocations.held_bytes(in_attention) / BYTES_PER_MB,
        "holds_peak_memory": alive_at_peak,
        "in_attention": in_attention,
        "phase": labels_at(PHASES, allocation_phases(study, allocations)),
        "op": names_of(study, timeline.top_ops.row_at(allocations.place)),
        **where_columns(study, study.modules.at(allocations.place)),
    }


def memory_curve(study: Study, step: int) -> Columns:
    """The rows of one step that a plot needs: of many, the highest of each few, so that no peak is lost.

    Their times count from the start of that step. A recording has one step's by default, which stands for any.
    """
    table = {name: np.asarray(column) for name, column in memory_table(study).items()}
    if len(table["step"]) and not len(study.timeline.events.allocations):
        step = int(table["step"][0])
    rows = np.flatnonzero(table["step"] == step)
    if len(rows):
        table["time_ms"] = table["time_ms"] - since_start_ms(study, study.timeline.host_steps.start_ns[[step]])
    if len(rows) > MAX_POINTS:
        rows = np.array([few[table["allocated_mb"][few].argmax()] for few in np.array_split(rows, MAX_POINTS)])
    return {name: column[rows] for name, column in table.items()}


def kernels_table(study: Study) -> Columns:
    timeline, attention, work = study.timeline, study.attention, study.timeline.work
    layer = pick(timeline.events.name, work_layers(study))
    launched = np.full(len(work), 1.0 if timeline.has_launches else np.nan)
    return {
        "step": timeline.step,
        "kernel": names_of(study, work.row),
        "category": labels_at([category.label for category in Category], study.category),
        "phase": labels_at(PHASES, study.work_phase),
        "op": names_of(study, timeline.work_op),
        "layer": labels_at(map(layer_name, timeline.events.names), layer),
        "backend": labels_at([kind.backend for kind in attention.kinds], attention.work_kind),
        "call": attention.work_call,
        "stream": labels_at([stream for _, stream in timeline.events.lanes], timeline.events.lane[work.row]),
        "start_ms": since_start_ms(study, work.start_ns),
        "duration_us": work.duration_ns / 1e3,
        "launch_ms": since_start_ms(study, work.launch_ns) * launched,
        "launch_delay_us": study.host.launch_delay_ns / 1e3 * launched,
        "queue_depth": study.host.queue_depth * launched,
        **where_columns(study, study.modules.work),
    }


def ops_table(study: Study) -> Columns:
    timeline, events = study.timeline, study.timeline.events
    ops = timeline.top_ops
    step = timeline.host_steps.step_of(events.start_ns[ops.row])
    ops, step = ops.take(step >= 0), step[step >= 0]
    op = ops.innermost(timeline.work.place)
    is_attention = np.zeros(len(ops), bool)
    is_attention[op[(op >= 0) & (study.attention.work_call >= 0)]] = True
    work = np.flatnonzero(op >= 0)
    totals = total_up(study.roofline, work, timeline.work.duration_ns[work], op[work], len(ops))
    return {
        "step": step,
        "op": names_of(study, ops.row),
        "shape": labels_at([parse_inputs(text).describe() for text in events.input_texts], events.inputs[ops.row]),
        "thread": labels_at([thread for _, thread in events.lanes], events.lane[ops.row]),
        "backward": timeline.autograd.is_backward(ops.start),
        "attention": is_attention,
        "start_ms": since_start_ms(study, events.start_ns[ops.row]),
        "host_us": (ops.end - ops.start) / 1e3,
        "device_us": totals.time_ns / 1e3,
        "dtype": totals.dtype,
        "flops": totals.flops,
        "bytes": totals.bytes,
        "limit": totals.limit,
        "share_of_peak": totals.share_of_peak,
        "headroom_us": totals.headroom_ns / 1e3,
        "caveat": totals.caveat,
        **where_columns(study, study.modules.at(ops.start)),
    }


def steps_table(study: Study) -> Columns:
    timeline = study.timeline
    columns: Columns = {
        "step": np.arange(timeline.steps),
        "start_ms": since_start_ms(study, timeline.step_start_ns),
        "traced_ms": (timeline.step_end_ns - timeline.step_start_ns) / 1e6,
        "device_busy_ms": timeline.busy.overlap(timeline.step_start_ns, timeline.step_end_ns) / 1e6,
        "launches": total_by(timeline.step, study.host.first_of_launch, timeline.steps).astype(int),
    }
    if timeline.mode != "device":
        columns["device_busy_ms"] = np.full(timeline.steps, np.nan)
        columns["launches"] = np.bincount(
            timeline.host_steps.step_of(timeline.events.start_ns[timeline.lost_launches]), minlength=timeline.steps
        )
    columns |= {f"{part}_ms": row / 1e6 for part, row in zip(PARTS, study.budget_ns, strict=True)}
    if summarise_attention(study).forward_ms is None:
        columns["attention_ms"] = np.full(timeline.steps, np.nan)
    phases = timeline.host_steps.phases
    return columns | {"serving_phase": list(phases) if phases else [None] * timeline.steps}


def waits_table(study: Study) -> Columns:
    """A stretch with several causes has a row for each, laid end to end. They share its culprit."""
    idle = study.idle
    stretch, cause = np.nonzero(idle.wait_ns.T)
    before_ns = (np.cumsum(idle.wait_ns, axis=0) - idle.wait_ns)[cause, stretch]
    culprits = idle_culprits(study)
    return {
        "step": idle.step[stretch],
        "cause": labels_at(WAIT_PARTS, cause),
        "start_ms": since_start_ms(study, idle.start_ns[stretch] + before_ns),
        "duration_us": idle.wait_ns[cause, stretch] / 1e3,
        "next_op": names_of(study, pick(study.timeline.work_op, idle.next_work[stretch])),
        "host_activity": labels_at(culprits.names, culprits.name[stretch]),
        **where_columns(study, culprits.where.take(stretch)),
    }


def ranks_table(summary: Summary) -> Columns:
    ranks = summary.ranks
    columns: Columns = {
        name: [getattr(rank, name) for rank in ranks]
        for name in ("rank", "steps", "step_ms", "true_step_ms", "device_busy_ms", "bound")
    }
    columns["exposed_communication_ms"] = [rank.communication.exposed_ms for rank in ranks]
    columns["overlapped_communication_ms"] = [rank.communication.overlapped_ms for rank in ranks]
    columns["transfer_ms"] = [rank.communication.transfer_ms for rank in ranks]
    columns["waiting_ms"] = [rank.communication.waiting_ms for rank in ranks]
    return columns | {f"{part}_ms": [rank.budget_ms.get(part) for rank in ranks] for part in PARTS}
