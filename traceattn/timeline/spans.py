"""Nested host spans, and which of them encloses a moment on a thread."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import Intervals, pick
from traceattn.trace.events import Events, Indexes, Ints, Kind, Mask, Nanoseconds, Rows


class Places:
    """Lays the threads end to end, so that one integer, a place, names a thread and a moment on it."""

    def __init__(self, events: Events) -> None:
        known = events.kind != Kind.OTHER
        self._events = events
        self._origin_ns = int(events.start_ns.min(where=known, initial=np.iinfo(np.int64).max))
        self._stride_ns = int(events.end_ns.max(where=known, initial=self._origin_ns)) - self._origin_ns + 2

    def on_lane_of(self, rows: Rows, time_ns: Nanoseconds) -> Ints:
        return self._events.lane[rows].astype(np.int64) * self._stride_ns + (time_ns - self._origin_ns)

    def on_lane(self, lane: int, time_ns: Nanoseconds) -> Ints:
        return lane * self._stride_ns + (time_ns - self._origin_ns)

    def spans(self, rows: Rows) -> "Spans":
        start = self.on_lane_of(rows, self._events.start_ns[rows])
        end = self.on_lane_of(rows, self._events.end_ns[rows])
        # With whole microseconds a parent and its child can tie; the parent has the lower id.
        order = np.argsort(start, kind="stable")
        if (np.diff(start[order]) == 0).any():
            order = np.lexsort((self._events.external_id[rows], -end, start))
        return Spans(self._events, rows[order], start[order], end[order])


class Spans(Struct, frozen=True, dict=True):
    """In order of start on each thread, so that a span's descendants follow it. Indexes are -1 for none."""

    events: Events
    row: Rows
    start: Ints  # places
    end: Ints

    def __len__(self) -> int:
        return len(self.row)

    def take(self, which: Ints | Mask) -> "Spans":
        which = np.flatnonzero(which) if which.dtype == bool else which  # each use of a mask would scan it again
        return Spans(self.events, self.row[which], self.start[which], self.end[which])

    def named(self, pattern: str) -> "Spans":
        return self.take(self.events.has_name(self.row, self.events.matching(self._names, pattern)))

    @cached_property
    def _names(self) -> list[int]:
        return self.events.names_among(self.row)

    def name(self, index: int) -> str:
        return self.events.name_of(self.row[index])

    @cached_property
    def parent(self) -> Indexes:
        # Each span starts from the one before it, and climbs until it reaches one that ends no earlier than itself.
        end = np.append(self.end, np.iinfo(np.int64).max)  # the last entry is that of -1, where all climbing stops
        parent = np.arange(-1, len(self) - 1)
        unsettled = np.flatnonzero(self.end[:-1] < self.end[1:]) + 1
        while len(unsettled):
            parent[unsettled] = above = parent[parent[unsettled]]
            unsettled = unsettled[end[above] < end[unsettled]]
        return parent.astype(np.int32)

    def innermost(self, places: Ints) -> Indexes:
        found = np.searchsorted(self.start, places, "right") - 1
        unsettled = np.flatnonzero(found >= 0)
        while len(unsettled := unsettled[self.end[found[unsettled]] <= places[unsettled]]):
            found[unsettled] = self.parent[found[unsettled]]
            unsettled = unsettled[found[unsettled] >= 0]
        return found

    def around(self, places: Ints) -> "Spans":
        """The spans that are the innermost at any of these places."""
        found = np.unique(self.innermost(places))
        return self.take(found[found >= 0])

    def encloses(self, places: Ints) -> Mask:
        return pick(np.maximum.accumulate(self.end), np.searchsorted(self.start, places, "right") - 1) > places

    def outermost(self) -> "Spans":
        is_root = np.ones(len(self), bool)
        is_root[1:] = self.end[1:] > np.maximum.accumulate(self.end)[:-1]
        return self.take(is_root)

    def row_at(self, places: Ints) -> Rows:
        return pick(self.row, self.innermost(places))

    def intervals(self) -> Intervals:
        """The time during which any of the spans is open, on whatever thread."""
        return Intervals.union(self.events.start_ns[self.row], self.events.end_ns[self.row])
