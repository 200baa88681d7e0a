"""Turning what was gathered from a file into the columns of `Events`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from traceattn.trace.events import ALLOCATION, COLUMNS, Events, Floats, Indexes, Kind, Nanoseconds, numbering, renumber
from traceattn.trace.gathering import Gathered
from traceattn.trace.limits import MAX_TIME_US

# Lower-cased, so that the spellings of 2021 (Operator, Runtime, Kernel, Memcpy) match too.
_KINDS = {
    "cpu_op": Kind.OP,
    "operator": Kind.OP,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.FRAME,
    "runtime": Kind.RUNTIME,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "xpu_runtime": Kind.RUNTIME,
    "xpu_driver": Kind.RUNTIME,
    "privateuse1_runtime": Kind.RUNTIME,
    "privateuse1_driver": Kind.RUNTIME,
    "overhead": Kind.OVERHEAD,
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.MEMCPY,
    "memcpy": Kind.MEMCPY,
    "gpu_memset": Kind.MEMSET,
    "memset": Kind.MEMSET,
}
# Early versions filed record_function ranges as ops.
_ANNOTATION_NAME = re.compile(r"ProfilerStep#|Optimizer\.\w+#|enumerate\(DataLoader\)|nccl:[^:]|gloo:|Distributed\w+\.")


def _kind(category: str, name: str) -> Kind:
    kind = _KINDS.get(category.lower(), Kind.OTHER)
    return Kind.ANNOTATION if kind == Kind.OP and _ANNOTATION_NAME.match(name) else kind


def _nanoseconds(microseconds: Floats) -> Nanoseconds:
    # Multiplying first would round: the whole part alone is exact.
    bounded = np.clip(np.where(np.isnan(microseconds), -1, microseconds), -MAX_TIME_US, MAX_TIME_US)
    whole = np.floor(bounded)
    return whole.astype(np.int64) * 1000 + np.rint((bounded - whole) * 1000).astype(np.int64)


def _starts_ns(gathered: Gathered) -> Nanoseconds:
    start_ns = _nanoseconds(np.asarray(gathered.spans.pop("start_us")))
    for first_row, exact_ns in gathered.exact_starts_ns.items():
        start_ns[first_row : first_row + len(exact_ns)] = exact_ns
    return start_ns


class _Interleaver:
    """Puts the rows that several processes read back into the order of the file."""

    def __init__(self, shares: Sequence[Gathered], group: str) -> None:
        """`group` is `spans` or `memory_events`."""
        self._shares, self._group = shares, group
        runs = [
            (one.block, number, getattr(one, group)) for number, share in enumerate(shares) for one in share.batches
        ]
        self._runs = [(number, rows) for _, number, rows in sorted(runs, key=lambda run: run[0])]

    def join(self, columns: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if len(columns) == 1 or not self._runs:
            return columns[0]
        return np.concatenate([columns[number][rows] for number, rows in self._runs])

    def take(self, name: str) -> NDArray[Any]:
        """The shares give the column up, so that no more than one is ever held twice."""
        return self.join(self._given_up(name))

    def take_with_table(self, name: str) -> tuple[Indexes, list[Any]]:
        """The table is in order of first use, so that the result does not depend on who read which block."""
        table, new_indexes = renumber([share.tables[name] for share in self._shares])
        column = self.join([new[old] for new, old in zip(new_indexes, self._given_up(name), strict=True)])
        first_use = np.full(len(table), len(column))
        np.minimum.at(first_use, column, np.arange(len(column)))
        order = np.argsort(first_use, kind="stable")
        return np.argsort(order).astype(np.int32)[column], [table[entry] for entry in order.tolist()]

    def _given_up(self, name: str) -> list[NDArray[Any]]:
        return [np.asarray(getattr(share, self._group).pop(name)) for share in self._shares]


def to_events(shares: Sequence[Gathered]) -> tuple[Events, set[str]]:
    """The events, and the categories among them that are not known. The shares are used up."""
    spans = _Interleaver(shares, "spans")
    site, sites = spans.take_with_table("site")
    names, lanes = numbering(), numbering()
    per_site: dict[str, list[int]] = {
        "kind": [_kind(category, name) for category, name, _, _ in sites],
        "name": [names[name] for _, name, _, _ in sites],
        "lane": [lanes[str(pid), str(tid)] for _, _, pid, tid in sites],
    }
    columns: dict[str, Any] = {name: np.array(values, COLUMNS[name])[site] for name, values in per_site.items()}
    columns["start_ns"] = spans.join([_starts_ns(share) for share in shares])
    columns["end_ns"] = columns["start_ns"] + _nanoseconds(spans.take("duration_us"))
    for name in ("correlation", "external_id", "sequence", "forward_thread"):
        columns[name] = spans.take(name).astype(COLUMNS[name], copy=False)
    columns["inputs"], columns["input_texts"] = spans.take_with_table("inputs")
    columns["extras"], columns["extra_texts"] = spans.take_with_table("extras")
    allocations = _allocations(shares, lanes)
    unknown = {category for (category, *_), kind in zip(sites, per_site["kind"], strict=True) if kind == Kind.OTHER}
    return Events(**columns, names=list(names), lanes=list(lanes), allocations=allocations), unknown


def _allocations(shares: Sequence[Gathered], lanes: dict[tuple[str, str], int]) -> NDArray[np.void]:
    """Threads that only allocate are added to `lanes`."""
    memory_events = _Interleaver(shares, "memory_events")
    thread, threads = memory_events.take_with_table("lane")
    allocations = np.zeros(len(thread), ALLOCATION)
    allocations["lane"] = np.array([lanes[str(pid), str(tid)] for pid, tid in threads], np.int64)[thread]
    allocations["time_ns"] = _nanoseconds(memory_events.take("time_us"))
    for name in list(shares[0].memory_events):
        allocations[name] = memory_events.take(name)
    return allocations
