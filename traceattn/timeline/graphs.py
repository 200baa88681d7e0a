"""Gives the kernels of a replayed CUDA graph the ops that the recorder saw at its capture.

The ops become events inside the graph's launch, with one nanosecond between their edges. So all that reads ops finds
them as usual, while they take next to none of the host's time, as is true of a replay.
"""

from dataclasses import replace

import numpy as np
from msgspec import Struct

from traceattn.timeline.launches import lookup
from traceattn.trace.events import (
    ALLOCATION,
    COLUMNS,
    Events,
    Indexes,
    Ints,
    Kind,
    Nanoseconds,
    Rows,
    concatenate,
    numbering,
)
from traceattn.trace.formats.recording import Graph
from traceattn.trace.inputs import SEPARATOR

_INPUT_PARTS = 4  # dims, types, values and strides
_MAX_NUMBER = 1 << 40  # far beyond any sequence number, and far from overflowing when added to
_NONE: Ints = np.zeros(0, np.int64)


class CapturedOps(Struct, frozen=True):
    rows: Rows  # of the added events, which the host never ran
    site: Indexes  # for each, an index into the recording's sites
    work_rows: Rows  # the kernels that have such an op
    work_ns: Nanoseconds  # for each, a time inside that op and no other within it


def add_captured_ops(events: Events, graphs: tuple[Graph, ...]) -> tuple[Events, CapturedOps]:
    """The trace's own events keep their rows."""
    if not graphs:
        return events, CapturedOps(_NONE, _NONE, _NONE, _NONE)
    calls, work = np.flatnonzero(events.kind == Kind.RUNTIME), np.flatnonzero(events.is_device_work)
    work = work[np.lexsort((events.start_ns[work], events.correlation[work]))]
    work_ids = events.correlation[work]
    parts, sites, work_rows, work_ns = [events], [_NONE], [_NONE], [_NONE]
    last_sequence = min(int(events.sequence.max(initial=0)), _MAX_NUMBER)
    done: set[int] = set()
    for graph in filter(_is_sound, graphs):
        ops, site = _as_events(graph)
        length_ns = int(ops.end_ns.max())
        for call in calls[np.isin(events.correlation[calls], graph.launch_ids)].tolist():
            launch_id = int(events.correlation[call])
            pieces = work[np.searchsorted(work_ids, launch_id) : np.searchsorted(work_ids, launch_id, "right")]
            # They go at the call's end, since its middle stands for the launch itself.
            has_room = 2 * length_ns < events.end_ns[call] - events.start_ns[call]
            if len(pieces) != len(graph.work_ops) or not has_room or launch_id in done:
                continue
            done.add(launch_id)
            placed = replace(
                ops,
                start_ns=ops.start_ns + events.end_ns[call] - length_ns - 1,
                end_ns=ops.end_ns + events.end_ns[call] - length_ns - 1,
                sequence=np.where(ops.sequence >= 0, ops.sequence + last_sequence + 1, -1),
                lanes=[events.lanes[events.lane[call]]],
            )
            last_sequence = max(last_sequence, int(placed.sequence.max()))
            parts.append(placed)
            sites.append(site)
            work_rows.append(pieces)
            work_ns.append(placed.start_ns[list(graph.work_ops)])
    merged = concatenate(parts)
    added = np.arange(len(events), len(merged))
    return merged, CapturedOps(added, *map(np.concatenate, (sites, work_rows, work_ns)))


def launch_times_ns(captured: CapturedOps, work: Rows, otherwise_ns: Nanoseconds) -> Nanoseconds:
    if not len(captured.work_rows):
        return otherwise_ns
    found = lookup(captured.work_rows, work)
    return np.where(found >= 0, captured.work_ns[found], otherwise_ns)


def _is_sound(graph: Graph) -> bool:
    numbers = [*graph.launch_ids, *(n for op in graph.ops for n in (op.sequence, op.site, op.forward_thread))]
    return (
        bool(graph.work_ops)
        and all(-1 <= op.parent < index for index, op in enumerate(graph.ops))
        and all(0 <= op < len(graph.ops) for op in graph.work_ops)
        and all(-1 <= number < _MAX_NUMBER for number in numbers)
    )


def _as_events(graph: Graph) -> tuple[Events, Ints]:
    """With times from zero on, and each op's site."""
    ops = graph.ops
    length_ns = np.full(len(ops), 2)
    for index in reversed(range(len(ops))):
        if ops[index].parent >= 0:
            length_ns[ops[index].parent] += length_ns[index]
    start_ns = np.zeros(len(ops), np.int64)
    free_ns = {-1: 0}  # where the next child of each op begins
    for index, op in enumerate(ops):
        start_ns[index] = free_ns[op.parent]
        free_ns[op.parent] += int(length_ns[index])
        free_ns[index] = int(start_ns[index]) + 1

    names, inputs = numbering(), numbering()
    texts = [[*op.inputs, *[""] * _INPUT_PARTS][:_INPUT_PARTS] for op in ops]
    columns = {name: np.zeros(len(ops), dtype) for name, dtype in COLUMNS.items()}
    columns["kind"][:] = [Kind.ANNOTATION if op.is_range else Kind.OP for op in ops]
    columns["name"][:] = [names[op.name] for op in ops]
    columns["inputs"][:] = [inputs[SEPARATOR.join(text.encode(errors="replace") for text in one)] for one in texts]
    columns["start_ns"][:], columns["end_ns"][:] = start_ns, start_ns + length_ns - 1
    columns["sequence"][:] = [op.sequence for op in ops]
    columns["forward_thread"][:] = [op.forward_thread > 0 for op in ops]
    events = Events(
        **columns,
        names=list(names),
        lanes=[],
        input_texts=list(inputs),
        extra_texts=[b""],
        allocations=np.zeros(0, ALLOCATION),
    )
    return events, np.array([op.site for op in ops], np.int64)
