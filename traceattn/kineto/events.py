"""A trace's spans as numpy columns, with times in integer nanoseconds."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from traceattn.kineto.inputs import Inputs, parse_inputs

Ints = NDArray[np.integer[Any]]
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
}


@dataclass(frozen=True)
class Events:
    kind: Ints
    name: Ints  # index into `names`
    lane: Ints  # index into `lanes`
    start_ns: Ints
    end_ns: Ints
    correlation: Ints  # joins device work to its launch; 0 for none
    external_id: Ints
    sequence: Ints  # joins an autograd node to its forward op; -1 for none
    forward_thread: Ints  # positive on autograd nodes
    inputs: Ints  # index into `input_texts`
    names: list[str]
    lanes: list[tuple[str, str]]  # process and thread on the host; device and stream on a GPU
    input_texts: list[bytes]

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def is_device_work(self) -> Mask:
        return self.kind >= Kind.KERNEL

    def take(self, rows: Ints | Mask) -> "Events":
        return replace(self, **{column: getattr(self, column)[rows] for column in COLUMNS})

    def name_of(self, row: int) -> str:
        return self.names[self.name[row]]

    def inputs_of(self, row: int) -> Inputs:
        return parse_inputs(self.input_texts[self.inputs[row]])

    def map_names(self, rows: Ints, function: Callable[[str], Any], dtype: type = np.int32) -> NDArray[Any]:
        """`function` of each row's name, called once per distinct name."""
        names = self.name[rows]
        table: NDArray[Any] = np.zeros(len(self.names), dtype)
        used = np.flatnonzero(np.bincount(names, minlength=len(self.names)))
        table[used] = [function(self.names[name]) for name in used.tolist()]
        return table[names]

    def named(self, rows: Ints, pattern: str) -> Mask:
        search = re.compile(pattern).search
        return self.map_names(rows, lambda name: search(name) is not None, bool)


def numbering() -> defaultdict[Any, int]:
    """A dict that gives each new key the next number."""
    return defaultdict(count().__next__)


def _renumber(tables: Sequence[list[Key]], columns: Sequence[Ints]) -> tuple[list[Key], Ints]:
    number = numbering()
    mapped = [np.array([number[key] for key in t], np.int32)[c] for t, c in zip(tables, columns, strict=True)]
    return list(number), np.concatenate(mapped)


def concatenate(parts: Sequence[Events]) -> Events:
    if len(parts) == 1:
        return parts[0]
    merged: dict[str, Any] = {}
    for table, column in (("names", "name"), ("lanes", "lane"), ("input_texts", "inputs")):
        merged[table], merged[column] = _renumber(
            [getattr(part, table) for part in parts], [getattr(part, column) for part in parts]
        )
    for column in COLUMNS.keys() - merged.keys():
        merged[column] = np.concatenate([getattr(part, column) for part in parts])
    return Events(**merged)
