"""Gathering batches of decoded events into plain arrays.

This is the inner loop of reading. It needs no numpy, so that a worker can start on it before that is imported.
"""

import re
import struct
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from traceattn.trace import schema
from traceattn.trace.extras import extras_text
from traceattn.trace.inputs import SEPARATOR
from traceattn.trace.limits import MAX_TIME_US

# Each column's type, as `array` spells it. `site`, `inputs`, `extras` and `lane` are indexes into the tables.
SPAN_COLUMNS = {
    **dict.fromkeys(("site", "inputs", "extras"), "i"),
    **dict.fromkeys(("start_us", "duration_us"), "d"),
    **dict.fromkeys(("correlation", "external_id", "sequence", "forward_thread"), "q"),
}
MEMORY_COLUMNS = {"lane": "i", "time_us": "d", **dict.fromkeys(schema.MemoryArgs.__struct_fields__, "q")}

_RANK_LABEL = re.compile(rb"(?i)rank[ _:=-]*(\d{1,6})")
_EXACT_BELOW_US = 2**43  # above this a double no longer resolves a nanosecond
_FRACTIONAL_START = re.compile(rb'"ts"\s*:\s*"?\d{13,}\.\d')
_NO_INPUTS = SEPARATOR * 3


class Batch(NamedTuple):
    block: int  # the part of the file that it came from
    spans: slice  # its rows in the columns
    memory_events: slice


@dataclass
class Gathered:
    """What one process read, in the order of the file."""

    spans: dict[str, array] = field(default_factory=lambda: _empty(SPAN_COLUMNS))
    memory_events: dict[str, array] = field(default_factory=lambda: _empty(MEMORY_COLUMNS))
    tables: dict[str, list[Any]] = field(default_factory=dict)  # by the column that points into them
    batches: list[Batch] = field(default_factory=list)
    exact_starts_ns: dict[int, array] = field(default_factory=dict)  # by first row, where a double is too coarse
    unusable_memory_events: int = 0
    rank_of_process: dict[str, int] = field(default_factory=dict)


def _empty(columns: dict[str, str]) -> dict[str, array]:
    return {name: array(typecode) for name, typecode in columns.items()}


def _extend(column: array, values: list[Any]) -> None:
    try:
        column.frombytes(struct.pack(f"{len(values)}{column.typecode}", *values))  # faster than `fromlist`
    except struct.error:
        column.fromlist([value % (1 << 63) if value >= 0 else max(value, -(1 << 63)) for value in values])


class Gatherer:
    def __init__(self) -> None:
        self.block = 0  # set by whoever reads only some parts of the file
        self._gathered = Gathered()
        self._tables: dict[str, defaultdict[Any, int]] = {
            column: defaultdict(count().__next__) for column in ("site", "inputs", "extras", "lane")
        }

    def add(self, decoded: list[Any], text: bytes) -> None:
        """`text` is the JSON array that the events were decoded from."""
        gathered, span_type = self._gathered, schema.Span
        first_span, first_memory_event = self._rows()
        if spans := [event for event in decoded if type(event) is span_type]:
            self._add_spans(spans, text)
        types = set(map(type, decoded))
        if schema.Instant in types:
            self._add_memory_events([event for event in decoded if type(event) is schema.Instant])
        if schema.Label in types:
            self._note_ranks([event for event in decoded if type(event) is schema.Label])
        spans_end, memory_end = self._rows()
        gathered.batches.append(Batch(self.block, slice(first_span, spans_end), slice(first_memory_event, memory_end)))

    def finish(self) -> Gathered:
        self._gathered.tables = {column: list(table) for column, table in self._tables.items()}
        return self._gathered

    def _rows(self) -> tuple[int, int]:
        return len(self._gathered.spans["site"]), len(self._gathered.memory_events["lane"])

    def _add_spans(self, spans: list[schema.Span], text: bytes) -> None:
        # A comprehension for each column is the fastest form that Python has for this.
        columns, args = self._gathered.spans, [span.args for span in spans]
        sites, inputs, extras = self._tables["site"], self._tables["inputs"], self._tables["extras"]
        absent, join, no_inputs, no_extras = schema.NO_TEXT, SEPARATOR.join, inputs[_NO_INPUTS], extras[b""]
        starts_us = [span.ts for span in spans]
        if _EXACT_BELOW_US <= max(starts_us) < MAX_TIME_US and _FRACTIONAL_START.search(text):
            self._keep_exact_starts(text)
        _extend(columns["start_us"], starts_us)
        _extend(columns["duration_us"], [span.dur for span in spans])
        _extend(columns["site"], [sites[span.cat, span.name, span.pid, span.tid] for span in spans])
        _extend(
            columns["inputs"],
            [
                no_inputs
                if a.dims is a.types is a.values is absent
                else inputs[join((a.dims, a.types, a.values, a.strides))]
                for a in args
            ],
        )
        _extend(
            columns["extras"],
            [no_extras if a.grid is a.size is a.collective is absent else extras[extras_text(a)] for a in args],
        )
        _extend(columns["correlation"], [a.correlation for a in args])
        _extend(columns["external_id"], [a.external_id for a in args])
        _extend(columns["sequence"], [a.sequence for a in args])
        _extend(columns["forward_thread"], [a.forward_thread for a in args])

    def _keep_exact_starts(self, text: bytes) -> None:
        try:
            starts_ns = array("q", [round(event.ts * 1000) for event in schema.decode_digits(text) if event.ph == "X"])
        except (ValueError, ArithmeticError, *schema.UNDECODABLE):
            return  # an event that is no span has an odd time; the doubles are good to a quarter microsecond
        self._gathered.exact_starts_ns[self._rows()[0]] = starts_ns

    def _add_memory_events(self, instants: list[schema.Instant]) -> None:
        events, unusable = schema.memory_events(instants)
        self._gathered.unusable_memory_events += unusable
        columns, lanes = self._gathered.memory_events, self._tables["lane"]
        _extend(columns["time_us"], [event.ts for event in events])
        _extend(columns["lane"], [lanes[event.pid, event.tid] for event in events])
        for name in schema.MemoryArgs.__struct_fields__:
            _extend(columns[name], [getattr(event.args, name) for event in events])

    def _note_ranks(self, labels: list[schema.Label]) -> None:
        for label in labels:
            if label.name in ("process_name", "process_labels") and (rank := _RANK_LABEL.search(bytes(label.args))):
                self._gathered.rank_of_process[str(label.pid)] = int(rank[1])
