"""The allocations of the extra step, tied to the ops of a profiled step.

Recording them in the profiled steps themselves would slow the host there.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch._C._profiler import _EventType

from traceattn.recorder.attribution.ops import Op, is_op, profiled_steps, walk
from traceattn.recorder.attribution.origins import match
from traceattn.trace.events import numbering
from traceattn.trace.formats.recording import StoredAllocations

_OF_THE_PROBE = "aten::_fused_sdp_choice"  # only the extra step asks torch which backend it would pick


class LearnedAllocations:
    """Those of the device that held most. `ops` are the step's called ops."""

    def __init__(self, roots: list[Any], ops: Sequence[Op], *, on_gpu: bool) -> None:
        self._names = [op.name for op in ops]
        number_of_op = {op.id: number for number, op in enumerate(ops)}
        edges_ns: defaultdict[int, list[int]] = defaultdict(list)  # by thread: each start and each end of an op
        called: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by thread: start and number
        events = []
        for event in walk(roots):
            if is_op(event) and event.name != _OF_THE_PROBE:
                edges_ns[event.start_tid] += (event.start_time_ns, event.end_time_ns)
                if event.correlation_id in number_of_op:
                    called[event.start_tid].append((event.start_time_ns, number_of_op[event.correlation_id]))
            elif event.tag == _EventType.Allocation and (event.extra_fields.device.type != "cpu") == on_gpu:
                events.append((event.start_time_ns, event.start_tid, event.extra_fields))
        for on_thread in (*edges_ns.values(), *called.values()):
            on_thread.sort()
        if events:
            device = max(events, key=lambda event: event[2].total_allocated)[2].device
            events = sorted((event for event in events if event[2].device == device), key=lambda event: event[0])

        self._before_bytes = events[0][2].total_allocated - events[0][2].alloc_size if events and on_gpu else 0
        self._sizes = tuple(fields.alloc_size for _, _, fields in events)
        addresses = numbering()
        self._addresses = tuple(addresses[fields.ptr] for _, _, fields in events)
        self._anchors = [_anchor(time_ns, called[thread], edges_ns[thread]) for time_ns, thread, _ in events]

    def stored(self, profile: Any, step: int) -> StoredAllocations | None:
        """Tied to that one of the profile's steps."""
        steps = profiled_steps(profile, set(self._names))
        if not self._sizes or step >= len(steps):
            return None
        partners = match(self._names, [op.name for op in steps[step]])
        id_of_op = {found[0]: op.id for op, found in zip(steps[step], partners, strict=True) if len(found) == 1}
        return StoredAllocations(
            before_bytes=self._before_bytes,
            sizes=self._sizes,
            addresses=self._addresses,
            op_ids=tuple(id_of_op.get(op, -1) for op, _ in self._anchors),
            edges=tuple(edges for _, edges in self._anchors),
        )


def _anchor(time_ns: int, called: list[tuple[int, int]], edges_ns: list[int]) -> tuple[int, int]:
    """The called op that began last on the thread, and how many ops have begun or ended since."""
    latest = bisect_right(called, time_ns, key=lambda one: one[0]) - 1
    if latest < 0:
        return -1, 0
    start_ns, number = called[latest]
    return number, bisect_right(edges_ns, time_ns) - bisect_right(edges_ns, start_ns)
