"""Arithmetic on sets of time intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from traceattn.trace.events import Floats, Indexes, Ints, Nanoseconds


def pick(values: NDArray[Any], index: Indexes, missing: Any = -1) -> NDArray[Any]:
    """`values[index]`, with `missing` where the index is -1."""
    if not len(values):
        return np.full(len(index), missing, values.dtype)
    return np.where(index >= 0, values[index], missing)


def distinct(values: Ints) -> Ints:
    """As `np.unique`, which hashes and is then many times slower on times that are nearly in order."""
    ordered = np.sort(values, kind="stable")
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


def total_by(group: Ints, amounts: NDArray[Any] | None, groups: int) -> Floats:
    return np.bincount(group, weights=amounts, minlength=groups).astype(float, copy=False)


class Intervals(Struct, frozen=True):
    """Disjoint and in order."""

    start_ns: Nanoseconds
    end_ns: Nanoseconds

    @staticmethod
    def union(start_ns: Nanoseconds, end_ns: Nanoseconds) -> "Intervals":
        order = np.argsort(start_ns, kind="stable")
        order = order[end_ns[order] > start_ns[order]]
        starts, reach = start_ns[order], np.maximum.accumulate(end_ns[order])
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > reach[:-1]
        return Intervals(starts[opens], reach[np.roll(opens, -1)])

    def __len__(self) -> int:
        return len(self.start_ns)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.append(self.start_ns, other.start_ns), np.append(self.end_ns, other.end_ns))

    def __and__(self, other: "Intervals") -> "Intervals":
        if not len(self) or not len(other):
            return NOTHING
        extent_ns = int(self.start_ns[0]), int(self.end_ns[-1])
        return (self.gaps(*extent_ns) | other.gaps(*extent_ns)).gaps(*extent_ns)

    def __sub__(self, other: "Intervals") -> "Intervals":
        if not len(self) or not len(other):
            return self
        return self & other.gaps(int(self.start_ns[0]), int(self.end_ns[-1]))

    @property
    def total_ns(self) -> int:
        return int((self.end_ns - self.start_ns).sum())

    def longer_than(self, length_ns: int) -> "Intervals":
        is_long = self.end_ns - self.start_ns > length_ns
        return Intervals(self.start_ns[is_long], self.end_ns[is_long])

    def covered_until(self, time_ns: Nanoseconds) -> Ints:
        """How much of the set lies before each time."""
        if not len(self):
            return np.zeros(len(time_ns), np.int64)
        begun = np.searchsorted(self.start_ns, time_ns, "right")
        whole_ns = np.append(0, np.cumsum(self.end_ns - self.start_ns))[begun]
        return whole_ns - np.where(begun > 0, np.maximum(self.end_ns[begun - 1] - time_ns, 0), 0)

    def overlap(self, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Ints:
        return self.covered_until(end_ns) - self.covered_until(start_ns)

    def gaps(self, start_ns: int, end_ns: int) -> "Intervals":
        """What the set leaves free between two times."""
        starts = np.clip(np.append(start_ns, self.end_ns), start_ns, end_ns)
        ends = np.clip(np.append(self.start_ns, end_ns), start_ns, end_ns)
        return Intervals(starts[ends > starts], ends[ends > starts])


NOTHING = Intervals(np.zeros(0, np.int64), np.zeros(0, np.int64))


def share_out(claims: Sequence[Intervals], start_ns: Nanoseconds, end_ns: Nanoseconds) -> Ints:
    """How much of each span goes to each claim, one row per claim. Where claims overlap, the earlier one wins."""
    shares = np.zeros((len(claims), len(start_ns)), np.int64)
    claimed, claimed_ns = NOTHING, np.zeros(len(start_ns), np.int64)
    for row, claim in enumerate(claims):
        if len(claim):
            claimed |= claim
            shares[row] = claimed.overlap(start_ns, end_ns) - claimed_ns
            claimed_ns = claimed_ns + shares[row]
    return shares
