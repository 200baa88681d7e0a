"""Device time by op and kernel, and how the ops stand against the hardware."""

import math
import re
from typing import NamedTuple

import numpy as np

from traceattn.attention.flops import count_flops
from traceattn.attention.kernel_names import short_name
from traceattn.cost.kinds import first_dtype
from traceattn.cost.totals import total_up
from traceattn.replay.study import Study
from traceattn.report.records import OTHER_SHAPES, KernelTime, OpTime
from traceattn.timeline.categories import Category
from traceattn.timeline.grouping import MAX_ROWS, groups_by_total, label_with_most, number_alike, number_labels
from traceattn.timeline.intervals import pick, total_by
from traceattn.trace.events import Indexes, Mask, Rows

MAX_OPS = 400  # enough for `compare` to pair nearly all of the time

_TRITON_NUMBER = re.compile(r"^(triton_.*)_\d+$")  # Inductor numbers its kernels afresh in every compilation


class _RowKey(NamedTuple):
    op: str
    shape: str
    category: str
    dtype: str | None


def top_ops(study: Study) -> tuple[OpTime, ...]:
    """Outside attention, longest first. The rows hold all of that time."""
    timeline = study.timeline
    work = np.flatnonzero(study.category != Category.ATTENTION)
    duration_ns = timeline.work.duration_ns[work]
    caller = np.where(timeline.work_op[work] >= 0, timeline.work_op[work], timeline.work.row[work])
    keys, row = _rows_of_work(study, work, caller)
    keys, merged = _with_small_rows_merged(keys, np.argsort(-total_by(row, duration_ns, len(keys)), kind="stable"))
    row = merged[row]

    totals = total_up(study.roofline, work, duration_ns, row, len(keys))
    calls = total_by(row[number_alike(row, caller)[0]], None, len(keys))
    sources = _main_sources(study, work, row, len(keys))
    return tuple(
        OpTime(
            **keys[at]._asdict(),
            count=float(calls[at]) / timeline.steps,
            device_ms=timeline.per_step_ms(totals.time_ns[at]),
            flops=_known(totals.flops[at] / timeline.steps),
            bytes=_known(totals.bytes[at] / timeline.steps),
            limit=totals.limit[at],
            share_of_peak=_known(totals.share_of_peak[at]),
            headroom_ms=_known(timeline.per_step_ms(totals.headroom_ns[at])),
            caveat=totals.caveat[at],
            source=sources[at],
        )
        for at in np.argsort(-totals.time_ns, kind="stable").tolist()
    )


def _rows_of_work(study: Study, work: Indexes, caller: Rows) -> tuple[list[_RowKey], Indexes]:
    """`caller` is the op that the model called. Work that no op launched goes by its kernel's short name."""
    events, roofline = study.timeline.events, study.roofline
    dtypes, dtype_of_kind = number_labels([*(kind.dtype for kind in roofline.kinds), None])
    dtype, category = dtype_of_kind[roofline.work_kind[work]], study.category[work]
    first, alike = number_alike(events.name[caller], events.inputs[caller], category, dtype)

    def key_at(at: int) -> _RowKey:
        name = events.name_of(caller[at])
        name = _TRITON_NUMBER.sub(r"\1", name if study.timeline.work_op[work[at]] >= 0 else short_name(name))
        inputs = events.inputs_of(caller[at])
        return _RowKey(name, inputs.describe(), Category(category[at]).label, dtypes[dtype[at]] or first_dtype(inputs))

    keys, key_number = number_labels(map(key_at, first.tolist()))
    return keys, key_number[alike]


def _with_small_rows_merged(keys: list[_RowKey], longest_first: Indexes) -> tuple[list[_RowKey], Indexes]:
    """Dynamic shapes make thousands of rows. Beyond the longest, one row for each op and category holds the rest."""
    merged = list(keys)
    for at in longest_first[MAX_OPS:].tolist():
        merged[at] = keys[at]._replace(shape=OTHER_SHAPES if keys[at].shape else "", dtype=None)
    return number_labels(merged)


def _main_sources(study: Study, work: Indexes, row: Indexes, rows: int) -> list[str | None]:
    """For each row, the line that holds the largest part of its time."""
    source = study.modules.work.source[work] if study.modules.are_known else np.full(len(work), -1)
    known = source >= 0
    main = label_with_most(row[known], source[known], study.timeline.work.duration_ns[work[known]], rows)
    return [study.modules.sources[at] if at >= 0 else None for at in main.tolist()]


def _known(figure: float) -> float | None:
    return None if math.isnan(figure) else float(figure)


def roofline_coverage(study: Study) -> float | None:
    """The share of device time, outside the optimizer and communication, whose op has a least time."""
    timeline, attention, peak = study.timeline, study.attention, study.peak
    counted_ns = np.where(
        np.isin(study.category, [Category.OPTIMIZER, Category.COMMUNICATION]), 0, timeline.work.duration_ns
    )
    if timeline.mode != "device" or peak is None or not counted_ns.any():
        return None
    # A fused attention call has the least time of its FLOPs. An unfused one is rated op by op.
    has_flops = [
        kind.fused
        and peak.tflops(kind.shape.dtype) is not None
        and count_flops(kind.shape, kind.phase, recording=timeline.trace.header.recording) is not None
        for kind in attention.kinds
    ]
    covered = study.roofline.work_is_modelled | pick(np.array(has_flops, bool), attention.work_kind, False)
    return float(counted_ns[covered].sum() / counted_ns.sum())


def top_kernels(study: Study, which: Mask) -> tuple[KernelTime, ...]:
    timeline = study.timeline
    if timeline.mode != "device":
        return ()
    rows, category = timeline.work.row[which], study.category[which]
    groups = list(groups_by_total(timeline.work.duration_ns[which], timeline.events.name[rows], category))[:MAX_ROWS]
    return tuple(
        KernelTime(
            kernel=timeline.events.name_of(rows[at]),
            category=Category(category[at]).label,
            count=count / timeline.steps,
            device_ms=timeline.per_step_ms(total_ns),
        )
        for at, count, total_ns in groups
    )
