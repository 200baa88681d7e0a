"""The tensors that were allocated and freed on one device, and their peak.

A trace has them for each step with `profile_memory=True`, and a recording always has them for one.
"""

from functools import cached_property

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import pick
from traceattn.timeline.launches import lookup
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds

CPU = 0  # torch's number for that type of device
NEVER = np.iinfo(np.int64).max
MOST_BYTES = 1 << 48  # more than any machine has, so the file is damaged
LEAST_PLACED_SHARE = 0.5  # of a recording's allocations; with fewer, the profiled step was another kind of step
_COMPILED_CODE = r"^Compiled|Torch-Compiled"


class Allocations(Struct, frozen=True, dict=True):
    """The memory events of one device, in order of time."""

    time_ns: Nanoseconds
    place: Ints
    size_bytes: Ints  # negative for a free
    total_bytes: Ints  # allocated after the event
    freed_at: Indexes  # the event that frees each allocation, or NEVER
    step: Indexes
    on_cpu: bool  # there torch counts only the tensors that are allocated while the profiler runs

    @cached_property
    def peak(self) -> int:
        """The event at the peak. Of equal peaks the last, as the trace has then seen most of what is alive."""
        return len(self.step) - 1 - int(np.argmax(self._in_steps(self.total_bytes)[::-1]))

    @cached_property
    def alive_at_peak(self) -> Indexes:
        so_far = slice(self.peak + 1)
        return np.flatnonzero((self.size_bytes[so_far] > 0) & (self.freed_at[so_far] > self.peak))

    def held_bytes(self, which: Mask) -> Ints:
        """How much of these allocations is alive after each event."""
        which = which & (self.size_bytes > 0)
        change = np.where(which, self.size_bytes, 0)
        freed = which & (self.freed_at != NEVER)
        change[self.freed_at[freed]] = -self.size_bytes[freed]
        return np.cumsum(change)

    def peak_bytes_without(self, which: Mask) -> int:
        return int(self._in_steps(self.total_bytes - self.held_bytes(which)).max())

    def _in_steps(self, amounts: Ints) -> Ints:
        return np.where(self.step >= 0, amounts, -1)


def read_allocations(timeline: Timeline) -> Allocations | None:
    """Those of the device that held most, or None if the steps have no memory events for where the work ran."""
    events = timeline.events.allocations
    on_cpu = timeline.mode == "cpu"
    events = events[(events["device_type"] == CPU) == on_cpu]
    if not len(events):
        return _from_recording(timeline)
    fullest = events[events["total_bytes"].argmax()]
    events = events[(events["device"] == fullest["device"]) & (events["device_type"] == fullest["device_type"])]
    events = events[np.argsort(events["time_ns"], kind="stable")]
    step = timeline.host_steps.step_of(events["time_ns"])
    if (step < 0).all() or (events["total_bytes"] < 0).any():
        return None
    size_bytes, freed_at = events["size_bytes"], _pair_with_frees(events["address"], events["size_bytes"])
    total_bytes = events["total_bytes"]
    if on_cpu:  # torch's own total still holds what an earlier profile saw allocated but not freed
        total_bytes = _known_total_bytes(size_bytes, freed_at)
    place = _places(timeline, events["lane"], events["time_ns"])
    return Allocations(
        events["time_ns"], _owning_places(timeline, place), size_bytes, total_bytes, freed_at, step, on_cpu
    )


def _from_recording(timeline: Timeline) -> Allocations | None:
    recording, ops, events = timeline.trace.header.recording, timeline.ops, timeline.events
    if recording is None or (stored := recording.allocations) is None or not len(ops):
        return None
    try:
        size_bytes, block, op_id, edges = np.array([stored.sizes, stored.blocks, stored.op_ids, stored.edges], np.int64)
    except (ValueError, OverflowError):  # damaged
        return None
    op = np.where(op_id >= 0, lookup(events.external_id[ops.row], op_id), -1)
    is_placed = op >= 0
    if is_placed.sum() <= LEAST_PLACED_SHARE * len(op) or not 0 <= stored.before_bytes < MOST_BYTES:
        return None
    # An event whose op is unknown goes with the one before it.
    like = np.maximum(np.maximum.accumulate(np.where(is_placed, np.arange(len(op)), -1)), is_placed.argmax())
    op, edges = op[like], edges[like]
    all_edges = np.sort(np.append(ops.start, ops.end))
    edge = np.searchsorted(all_edges, ops.start[op], "right") - 1 + np.clip(edges, 0, len(all_edges))
    place = all_edges[np.minimum(edge, len(all_edges) - 1)]
    row = ops.row[op]
    time_ns = np.maximum.accumulate(np.minimum(events.start_ns[row] + place - ops.start[op], events.end_ns.max()))
    step = np.full(len(op), timeline.host_steps.step_of(events.start_ns[row[[len(row) // 2]]])[0])
    freed_at, on_cpu = _pair_with_frees(block, size_bytes), timeline.mode == "cpu"
    total_bytes = _known_total_bytes(size_bytes, freed_at) if on_cpu else stored.before_bytes + np.cumsum(size_bytes)
    if step[0] < 0 or total_bytes.min() < 0 or np.abs(size_bytes).max() >= MOST_BYTES:
        return None
    return Allocations(time_ns, _owning_places(timeline, place), size_bytes, total_bytes, freed_at, step, on_cpu)


def _known_total_bytes(size_bytes: Ints, freed_at: Indexes) -> Ints:
    """Without the frees of what was allocated before the first event."""
    is_known = size_bytes > 0
    is_known[freed_at[freed_at != NEVER]] = True
    return np.cumsum(np.where(is_known, size_bytes, 0))


def _pair_with_frees(address: Ints, size_bytes: Ints) -> Indexes:
    """An allocation is freed by the next event at its address."""
    order = np.argsort(address, kind="stable")
    this, following = order[:-1], order[1:]
    is_pair = (address[this] == address[following]) & (size_bytes[this] > 0) & (size_bytes[following] < 0)
    freed_at = np.full(len(address), NEVER)
    freed_at[this[is_pair]] = following[is_pair]
    return freed_at


def _places(timeline: Timeline, lane: Ints, time_ns: Nanoseconds) -> Ints:
    """A place is reckoned from any span on the same thread. On a thread that has none, it is -1."""
    row_on_lane = np.full(len(timeline.events.lanes), -1)
    row_on_lane[timeline.events.lane] = np.arange(len(timeline.events))
    return np.where(row_on_lane[lane] >= 0, timeline.places.on_lane_of(row_on_lane[lane], time_ns), -1)


def _owning_places(timeline: Timeline, places: Ints) -> Ints:
    """Compiled code allocates a buffer outside any op, just before the op that fills it."""
    ops = timeline.ops
    around = ops.innermost(places)
    in_compiled_code = pick(timeline.events.named(ops.row, _COMPILED_CODE), around, False)
    next_start = np.append(ops.start, NEVER)[np.searchsorted(ops.start, places, "right")]
    return np.where(in_compiled_code & (next_start < pick(ops.end, around)), next_start, places)
