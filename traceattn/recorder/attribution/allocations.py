"""The allocations of the extra step, tied to the ops of a profiled step.

Recording them in the profiled steps themselves would slow the host there.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch._C._profiler import _EventType
from torch.autograd import DeviceType

from traceattn.recorder.attribution.lines import MARKER
from traceattn.recorder.attribution.ops import OUR_OWN_WORK, Op, is_op, profiled_steps, walk
from traceattn.recorder.attribution.origins import match
from traceattn.trace.formats.recording import StoredAllocations

_OF_THE_PROBE = "aten::_fused_sdp_choice"  # only the extra step asks torch which backend it would pick


class Event(NamedTuple):
    time_ns: int
    thread: int
    size_bytes: int  # negative for a free
    address: int | None
    total_bytes: int | None  # allocated afterwards


class LearnedAllocations:
    """Those of the device that held most. `ops` are the step's called ops."""

    def __init__(self, profile: Any, roots: list[Any], ops: Sequence[Op], *, on_gpu: bool) -> None:
        self._names = [op.name for op in ops]
        events = _memory_events(profile, roots, on_gpu=on_gpu)
        self._sizes = tuple(event.size_bytes for event in events)
        self._blocks = tuple(number_blocks(events))
        self._anchors = list(_anchors(events, roots, ops))
        totals = zip(events, accumulate(self._sizes), strict=True) if on_gpu else ()
        self._before_bytes = next((one.total_bytes - since for one, since in totals if one.total_bytes is not None), 0)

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
            blocks=self._blocks,
            op_ids=tuple(id_of_op.get(op, -1) for op, _ in self._anchors),
            edges=tuple(edges for _, edges in self._anchors),
        )


def _memory_events(profile: Any, roots: list[Any], *, on_gpu: bool) -> list[Event]:
    """In order. torch's tree lacks a GPU's events outside all ops, and its flat list lacks the addresses."""
    in_tree = {
        (event.start_time_ns, event.extra_fields.alloc_size): event.extra_fields
        for event in walk(roots)
        if event.tag == _EventType.Allocation and (event.extra_fields.device.type != "cpu") == on_gpu
    }
    if not in_tree:
        return []
    device = max(in_tree.values(), key=lambda fields: fields.total_allocated).device
    events, own_work = [], []
    for event in profile.profiler.kineto_results.events():
        name = event.name()
        if name == OUR_OWN_WORK:
            own_work.append((event.start_ns(), event.start_ns() + event.duration_ns()))
        elif name == "[memory]" and (event.device_type() != DeviceType.CPU) == on_gpu:
            if on_gpu and event.device_index() != device.index:
                continue
            fields = in_tree.get((event.start_ns(), event.nbytes()))
            known = (fields.ptr, fields.total_allocated) if fields else (None, None)
            events.append(Event(event.start_ns(), event.start_thread_id(), event.nbytes(), *known))
    return sorted(
        (one for one in events if one.address is not None or not any(a <= one.time_ns <= b for a, b in own_work)),
        key=lambda one: one.time_ns,
    )


def number_blocks(events: Sequence[Event]) -> list[int]:
    """Gives an allocation and its free one number.

    Where an address is missing, a free goes with a block of its size that has no other: the one whose address is used
    again soonest, or else the youngest.
    """
    next_at_address: dict[int, int] = {}
    next_use = [math.inf] * len(events)
    block = list(range(len(events)))
    for at in reversed(range(len(events))):
        if (address := events[at].address) is None:
            continue
        if (following := next_at_address.get(address)) is not None and events[at].size_bytes > 0:
            next_use[at] = following
            if events[following].size_bytes == -events[at].size_bytes:
                block[following] = at
        next_at_address[address] = at

    has_free = {number for at, number in enumerate(block) if number != at}
    waiting: defaultdict[int, list[int]] = defaultdict(list)  # by size
    for at, event in enumerate(events):
        if event.size_bytes > 0 and at not in has_free:
            waiting[event.size_bytes].append(at)
        elif event.size_bytes < 0 and block[at] == at:
            alike = waiting[-event.size_bytes]
            if possible := [one for one in alike if event.address is None or events[one].address is None]:
                block[at] = min(possible, key=lambda one: (next_use[one], -one))
                alike.remove(block[at])
    return block


def _anchors(events: Sequence[Event], roots: list[Any], ops: Sequence[Op]) -> Iterator[tuple[int, int]]:
    """For each event, the called op that began last on its thread, and how many ops have begun or ended since."""
    number_of_op = {op.id: number for number, op in enumerate(ops)}
    edges_ns: defaultdict[int, list[int]] = defaultdict(list)  # by thread: each start and each end of an op
    called: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by thread: start and number
    for op in walk(roots):
        if is_op(op) and not op.name.startswith((MARKER, _OF_THE_PROBE)):
            edges_ns[op.start_tid] += (op.start_time_ns, op.end_time_ns)
            if op.correlation_id in number_of_op:
                called[op.start_tid].append((op.start_time_ns, number_of_op[op.correlation_id]))
    for thread in edges_ns:
        edges_ns[thread].sort()
        called[thread].sort()
    for event in events:
        latest = bisect_right(called[event.thread], (event.time_ns, len(ops))) - 1
        start_ns, number = called[event.thread][latest] if latest >= 0 else (event.time_ns, -1)
        on_thread = edges_ns[event.thread]
        yield number, bisect_right(on_thread, event.time_ns) - bisect_right(on_thread, start_ns)
