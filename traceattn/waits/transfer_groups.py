"""The copies between the host and the GPU that no kernel hides, by direction, kind of memory and line."""

from typing import Literal

import numpy as np
from msgspec import Struct

from traceattn.timeline.grouping import groups_by_total
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.modules import Location
from traceattn.trace.events import Events, Indexes, Nanoseconds, Rows
from traceattn.waits.traced_step import TracedStep
from traceattn.waits.transfers import UPLOAD_NAME, is_transfer

HostMemory = Literal["pageable", "pinned"]


class Transfers(Struct, frozen=True):
    """Copies that are alike and come from one line. Figures are per step, and None where the trace does not say."""

    name: str  # as the trace has it
    is_upload: bool
    memory: HostMemory | None
    count: float
    size_bytes: float | None
    gb_per_s: float | None  # while they run
    exposed_ms: float
    location: Location


def grouped_transfers(step: TracedStep) -> list[Transfers]:
    """Those that the GPU waits for longest come first. Copies that are wholly hidden are left out."""
    timeline, events = step.timeline, step.timeline.events
    copies = np.flatnonzero(is_transfer(timeline, step.category))
    exposed_ns = _exposed_ns(step.exposed_transfers, timeline.work.start_ns[copies], timeline.work.end_ns[copies])
    copies, exposed_ns = copies[exposed_ns > 0], exposed_ns[exposed_ns > 0]
    if not len(copies):
        return []
    name, source = events.name[timeline.work.row[copies]], step.modules.work.source[copies]
    return [
        _describe(step, copies[(name == name[at]) & (source == source[at])], total_ns)
        for at, _, total_ns in groups_by_total(exposed_ns, name, source)
    ]


def _exposed_ns(exposed: Intervals, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Nanoseconds:
    """For each copy. Where several run at once, the first to start has the time, so that it counts once."""
    order = np.argsort(start_ns, kind="stable")
    earlier_end_ns = np.empty_like(end_ns)
    earlier_end_ns[order] = np.append(start_ns[order[:1]], np.maximum.accumulate(end_ns[order])[:-1])
    return exposed.overlap(np.clip(earlier_end_ns, start_ns, end_ns), end_ns)


def _describe(step: TracedStep, copies: Indexes, exposed_ns: float) -> Transfers:
    timeline, work = step.timeline, step.timeline.work.take(copies)
    name, size_bytes = timeline.events.name_of(work.row[0]), _total_bytes(timeline.events, work.row)
    return Transfers(
        name=name,
        is_upload=bool(timeline.events.named(work.row[:1], UPLOAD_NAME)[0]),
        memory="pageable" if "Pageable" in name else "pinned" if "Pinned" in name else None,
        count=len(copies) / timeline.steps,
        size_bytes=size_bytes / timeline.steps if size_bytes else None,
        gb_per_s=size_bytes / int(work.duration_ns.sum()) if size_bytes else None,
        exposed_ms=timeline.per_step_ms(exposed_ns),
        location=step.modules.of_work(copies),
    )


def _total_bytes(events: Events, rows: Rows) -> int | None:
    sizes = [events.extras_of(row).get("bytes") for row in rows.tolist()]
    known = [size for size in sizes if type(size) is int and 0 <= size < 2**63]
    return sum(known) if len(known) == len(sizes) else None
