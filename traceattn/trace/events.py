"""A trace's spans as numpy columns, with times in integer nanoseconds."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from traceattn.trace.extras import parse_extras
from traceattn.trace.inputs import Inputs, parse_inputs

ENGINE_PREFIX = "autograd::engine::evaluate_function: "  # of the op around each backward node, before the node's name

Ints = NDArray[np.integer[Any]]
# What an array of integers holds. mypy cannot tell these apart, but a reader can.
Rows = Ints  # positions in the event columns; -1 for none
Indexes = Ints  # positions in some other array, which a comment or the name says; -1 for none
Nanoseconds = Ints
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]
Key = TypeVar("Key", bound=Hashable)


class Kind(IntEnum):
    OTHER = 0
    OP = 1
    ANNOTATION = 2
    FRAME = 3
    RUNTIME = 4  # runtime and driver calls
    OVERHEAD = 5
    KERNEL = 6
    MEMCPY = 7
    MEMSET = 8


COLUMNS = {
    "kind": np.int8,
    "name": np.int32,
    "lane": np.int32,
    "start_ns": np.int64,
    "end_ns": np.int64,
    "correlation": np.int64,
    "external_id": np.int64,
    "sequence": np.int64,
    "forward_thread": np.int32,
    "inputs": np.int32,
    "extras": np.int32,
}

# The columns of `Events.allocations`, with a row for each `[memory]` event, in the order of the file.
ALLOCATION = np.dtype(
    [
        ("time_ns", np.int64),
        ("lane", np.int64),
        ("size_bytes", np.int64),  # negative for a free
        ("address", np.int64),
        ("total_bytes", np.int64),  # allocated on its device afterwards; -1 where the trace does not say
        ("device_type", np.int64),  # 0 is the CPU
        ("device", np.int64),
    ]
)


@dataclass(frozen=True)
class Events:
    kind: Ints
    name: Ints  # index into `names`
    lane: Ints  # index into `lanes`
    start_ns: Nanoseconds
    end_ns: Nanoseconds
    correlation: Ints  # joins device work to its launch; 0 for none
    external_id: Ints
    sequence: Ints  # joins an autograd node to its forward op; -1 for none
    forward_thread: Ints  # positive on autograd nodes
    inputs: Ints  # index into `input_texts`
    extras: Indexes  # into `extra_texts`
    names: list[str]
    lanes: list[tuple[str, str]]  # process and thread on the host; device and stream on a GPU
    input_texts: list[bytes]
    extra_texts: list[bytes]
    allocations: NDArray[np.void]  # of ALLOCATION. They are no spans, so `take` keeps them all

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def is_device_work(self) -> Mask:
        return self.kind >= Kind.KERNEL

    def take(self, rows: Rows | Mask) -> "Events":
        return replace(self, **{column: getattr(self, column)[rows] for column in COLUMNS})

    def name_of(self, row: int) -> str:
        return self.names[self.name[row]]

    def inputs_of(self, row: int) -> Inputs:
        return parse_inputs(self.input_texts[self.inputs[row]])

    def extras_of(self, row: int) -> dict[str, Any]:
        """A kernel's launch geometry, a copy's bytes or a collective's fields: see `schema.Args`."""
        return parse_extras(self.extra_texts[self.extras[row]])

    def names_among(self, rows: Rows) -> list[int]:
        """The distinct names of these rows, as indexes into `names`."""
        is_used = np.zeros(len(self.names), bool)
        is_used[self.name[rows].astype(np.intp)] = True
        return np.flatnonzero(is_used).tolist()

    def map_names(self, rows: Rows, function: Callable[[str], Any], dtype: type = np.int32) -> NDArray[Any]:
        """`function` of each row's name, called once per distinct name."""
        table: NDArray[Any] = np.zeros(len(self.names), dtype)
        used = self.names_among(rows)
        table[used] = [function(self.names[name]) for name in used]
        return table.take(self.name[rows])

    def named(self, rows: Rows, pattern: str) -> Mask:
        return self.has_name(rows, self.matching(self.names_among(rows), pattern))

    def matching(self, names: list[int], pattern: str) -> list[int]:
        """Those of the `names`, as indexes, in which the pattern occurs."""
        known = self._matches[pattern]
        if new := [name for name in names if name not in known]:
            search = re.compile(pattern).search
            known |= {name: search(self.names[name]) is not None for name in new}
        return [name for name in names if known[name]]

    def has_name(self, rows: Rows, names: list[int]) -> Mask:
        if not names:
            return np.zeros(len(rows), bool)
        is_wanted = np.zeros(len(self.names), bool)
        is_wanted[names] = True
        return is_wanted.take(self.name[rows])

    @cached_property
    def _matches(self) -> defaultdict[str, dict[int, bool]]:
        """By pattern and name. Many analyses ask the same of the same kernels, whose names run to kilobytes."""
        return defaultdict(dict)


def numbering() -> defaultdict[Any, int]:
    """A dict that gives each new key the next number."""
    return defaultdict(count().__next__)


def renumber(tables: Sequence[list[Key]]) -> tuple[list[Key], list[Indexes]]:
    """One table for all, and where each table's entries stand in it."""
    number = numbering()
    new_indexes: list[Indexes] = [np.array([number[key] for key in table], np.int32) for table in tables]
    return list(number), new_indexes


def concatenate(parts: Sequence[Events]) -> Events:
    if len(parts) == 1:
        return parts[0]
    merged: dict[str, Any] = {}
    new_indexes = {}
    for table, column in (("names", "name"), ("lanes", "lane"), ("input_texts", "inputs"), ("extra_texts", "extras")):
        merged[table], new_indexes[column] = renumber([getattr(part, table) for part in parts])
        merged[column] = np.concatenate(
            [new[getattr(part, column)] for part, new in zip(parts, new_indexes[column], strict=True)]
        )
    for column in COLUMNS.keys() - merged.keys():
        merged[column] = np.concatenate([getattr(part, column) for part in parts])
    allocations = np.concatenate([part.allocations for part in parts])
    allocations["lane"] = np.concatenate(
        [new[part.allocations["lane"]] for part, new in zip(parts, new_indexes["lane"], strict=True)]
    )
    return Events(**merged, allocations=allocations)
