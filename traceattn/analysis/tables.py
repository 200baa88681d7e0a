"""The columns of a report's DataFrames, down to single kernels and ops. docs/python.md describes each."""

from typing import Any

import msgspec
import numpy as np

from traceattn.analysis.breakdown import layer_name, work_layers
from traceattn.analysis.budget import PARTS
from traceattn.analysis.calls import CallTimes
from traceattn.analysis.idle import CAUSES
from traceattn.analysis.results import Summary
from traceattn.analysis.study import PHASES, Study
from traceattn.kineto.events import Ints
from traceattn.kineto.inputs import parse_inputs
from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import pick, total_by

Columns = dict[str, Any]

SHAPE_COLUMNS = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "dtype", "causal", "masked")
CALL_COLUMNS = (
    "count", "device_ms", "host_ms", "device_us_per_call", "host_us_per_call", "launch_delay_us", "tflops",
    "tflops_low", "tflops_high", "model_tflops", "share_of_peak", "gb_per_s", "kernel", "evidence",
)  # fmt: skip


def _labels(labels: Any, index: Ints) -> Any:
    """`labels[index]`, None at -1, sharing one string per label."""
    return np.array([*labels, None], object)[index]


def _names(study: Study, rows: Ints) -> Any:
    return _labels(study.timeline.events.names, pick(study.timeline.events.name, rows))


def _since_start_ms(study: Study, time_ns: Ints) -> Any:
    return (time_ns - study.timeline.host_steps.start_ns[0]) / 1e6


def attention_table(summary: Summary) -> Columns:
    calls = summary.attention.calls
    columns: Columns = {name: [getattr(call, name) for call in calls] for name in ("backend", "phase", "recomputed")}
    columns |= {name: [getattr(call.shape, name) for call in calls] for name in SHAPE_COLUMNS}
    return columns | {name: [getattr(call, name) for call in calls] for name in CALL_COLUMNS}


def struct_table(rows: tuple[Any, ...], kind: type) -> Columns:
    names = [field.name for field in msgspec.structs.fields(kind)]
    return {name: [getattr(row, name) for row in rows] for name in names}


def steps_table(study: Study) -> Columns:
    timeline = study.timeline
    columns = {
        "step": np.arange(timeline.steps),
        "start_ms": _since_start_ms(study, timeline.step_start_ns),
        "traced_ms": (timeline.step_end_ns - timeline.step_start_ns) / 1e6,
        "device_busy_ms": timeline.busy.overlap(timeline.step_start_ns, timeline.step_end_ns) / 1e6,
        "launches": total_by(timeline.step, study.host.first_of_launch, timeline.steps).astype(int),
    }
    if timeline.mode != "device":
        columns["device_busy_ms"] = np.full(timeline.steps, np.nan)
        columns["launches"] = np.bincount(
            timeline.host_steps.step_of(timeline.events.start_ns[timeline.lost_launches]), minlength=timeline.steps
        )
    return columns | {f"{part}_ms": row / 1e6 for part, row in zip(PARTS, study.budget_ns, strict=True)}


def kernels_table(study: Study) -> Columns:
    timeline, attention, work = study.timeline, study.attention, study.timeline.work
    layer = pick(timeline.events.name, work_layers(study))
    launched = np.full(len(work), 1.0 if timeline.has_launches else np.nan)
    return {
        "step": timeline.step,
        "kernel": _names(study, work.row),
        "category": _labels([category.label for category in Category], study.category),
        "phase": _labels(PHASES, study.work_phase),
        "op": _names(study, timeline.work_op),
        "layer": _labels(map(layer_name, timeline.events.names), layer),
        "backend": _labels([kind.backend for kind in attention.kinds], attention.work_kind),
        "call": attention.work_call,
        "stream": _labels([stream for _, stream in timeline.events.lanes], timeline.events.lane[work.row]),
        "start_ms": _since_start_ms(study, work.start_ns),
        "duration_us": work.duration_ns / 1e3,
        "launch_ms": _since_start_ms(study, work.launch_ns) * launched,
        "launch_delay_us": study.host.launch_delay_ns / 1e3 * launched,
        "queue_depth": study.host.queue_depth * launched,
    }


def calls_table(study: Study) -> Columns:
    attention, times = study.attention, CallTimes(study)
    return {
        "call": np.arange(len(attention.call_kind)),
        "step": attention.call_step,
        "backend": _labels([kind.backend for kind in attention.kinds], attention.call_kind),
        "phase": _labels([kind.phase for kind in attention.kinds], attention.call_kind),
        "shape": _labels([kind.shape.describe() for kind in attention.kinds], attention.call_kind),
        "host_us": times.host_ns / 1e3,
        "launch_delay_us": times.launch_delay_ns / 1e3,
        "device_us": times.device_ns / 1e3,
    }


def ops_table(study: Study) -> Columns:
    timeline, events = study.timeline, study.timeline.events
    ops = timeline.top_ops
    step = timeline.host_steps.step_of(events.start_ns[ops.row])
    ops, step = ops.take(step >= 0), step[step >= 0]
    op = ops.innermost(timeline.work.place)
    is_attention = np.zeros(len(ops), bool)
    is_attention[op[(op >= 0) & (study.attention.work_call >= 0)]] = True
    return {
        "step": step,
        "op": _names(study, ops.row),
        "shape": _labels([parse_inputs(text).describe() for text in events.input_texts], events.inputs[ops.row]),
        "thread": _labels([thread for _, thread in events.lanes], events.lane[ops.row]),
        "backward": timeline.autograd.is_backward(ops.start),
        "attention": is_attention,
        "start_ms": _since_start_ms(study, events.start_ns[ops.row]),
        "host_us": (ops.end - ops.start) / 1e3,
        "device_us": total_by(op[op >= 0], timeline.work.duration_ns[op >= 0], len(ops)) / 1e3,
    }


def waits_table(study: Study) -> Columns:
    """A stretch with several causes has a row for each, laid end to end."""
    idle = study.idle
    stretch, cause = np.nonzero(idle.cause_ns.T)
    before_ns = (np.cumsum(idle.cause_ns, axis=0) - idle.cause_ns)[cause, stretch]
    return {
        "step": idle.step[stretch],
        "cause": _labels(CAUSES, cause),
        "start_ms": _since_start_ms(study, idle.start_ns[stretch] + before_ns),
        "duration_us": idle.cause_ns[cause, stretch] / 1e3,
        "next_op": _names(study, pick(study.timeline.work_op, idle.next_work[stretch])),
    }


def ranks_table(summary: Summary) -> Columns:
    ranks = summary.ranks
    columns: Columns = {
        name: [getattr(rank, name) for rank in ranks]
        for name in ("rank", "steps", "step_ms", "true_step_ms", "device_busy_ms", "bound")
    }
    columns["exposed_communication_ms"] = [rank.communication.exposed_ms for rank in ranks]
    columns["overlapped_communication_ms"] = [rank.communication.overlapped_ms for rank in ranks]
    return columns | {f"{part}_ms": [rank.budget_ms.get(part) for rank in ranks] for part in PARTS}
