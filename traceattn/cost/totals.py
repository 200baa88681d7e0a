"""The roofline of groups of work, such as the rows of a table."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from traceattn.cost.rating import Roofline
from traceattn.timeline.grouping import label_with_most, number_labels
from traceattn.timeline.intervals import pick, total_by
from traceattn.trace.events import Floats, Indexes, Nanoseconds

# A sum is given if the calls that it leaves out take at most this share of the group's time.
MAX_UNCOUNTED_SHARE = 0.05
MOST = 0.5  # a group is rated if the calls that are rated take this share of its time


class Totals(Struct, frozen=True):
    """An entry for each group. Figures are NaN, and labels None, where they are unknown."""

    time_ns: Floats
    flops: Floats
    bytes: Floats
    share_of_peak: Floats
    headroom_ns: Floats
    dtype: NDArray[Any]
    limit: NDArray[Any]
    caveat: NDArray[Any]


class _Grouped:
    """Pieces of work in groups. A call whose pieces lie in several groups is shared out by their time."""

    def __init__(
        self, roofline: Roofline, work: Indexes, duration_ns: Nanoseconds, group: Indexes, groups: int
    ) -> None:
        self.group, self.groups = group, groups
        self.kind = roofline.work_kind[work]
        self.weight_ns = np.maximum(duration_ns, 1)  # so that a call of no length still counts once
        call = roofline.work_call[work]
        call_weight_ns = total_by(call[call >= 0], self.weight_ns[call >= 0], len(roofline.call_row))
        self.part_of_call = self.weight_ns / pick(call_weight_ns, call, np.inf)
        self.whole_ns = total_by(group, self.weight_ns, groups)

    def total(self, per_call: Iterable[float | None], among: Any = True) -> tuple[Floats, Floats]:
        """The sum of a figure that each kind may have, and the share of each group's time that it covers."""
        values = pick(np.array(list(per_call), float), self.kind, np.nan)
        known = ~np.isnan(values) & among
        covered_ns = total_by(self.group[known], self.weight_ns[known], self.groups)
        totals = total_by(self.group[known], values[known] * self.part_of_call[known], self.groups)
        return totals, covered_ns / np.maximum(self.whole_ns, 1)

    def main_label(self, of_kind: Iterable[str | None]) -> tuple[NDArray[Any], Any]:
        """The label that holds most of each group's time, and whether each piece has its group's."""
        labels, number = number_labels([*of_kind, None])
        of_piece = number[self.kind]
        main = label_with_most(self.group, of_piece, self.weight_ns, self.groups)
        return np.array([*labels, None], object)[main], of_piece == main[self.group]


def total_up(roofline: Roofline, work: Indexes, duration_ns: Nanoseconds, group: Indexes, groups: int) -> Totals:
    """`duration_ns` and `group` have an entry for each of `work`, which indexes the timeline's work."""
    pieces, kinds, ratings = _Grouped(roofline, work, duration_ns, group, groups), roofline.kinds, roofline.ratings
    flops, flops_cover = pieces.total(kind.flops for kind in kinds)
    size_bytes, bytes_cover = pieces.total(kind.bytes for kind in kinds)
    headroom_ns, headroom_cover = pieces.total(rating.headroom_ns for rating in ratings)

    # The share is of the one limit that holds most of the time, over the calls that can be held to it.
    limit, has_main_limit = pieces.main_label(rating.limit for rating in ratings)
    rated = [rating if rating.share_of_peak is not None else None for rating in ratings]
    least_ns, rated_cover = pieces.total((one and one.least_ns for one in rated), has_main_limit)
    alone_ns, _ = pieces.total((one and one.alone_ns for one in rated), has_main_limit)
    share_of_peak = np.divide(least_ns, alone_ns, out=np.full(groups, np.nan), where=rated_cover >= MOST)
    return Totals(
        time_ns=total_by(group, duration_ns, groups),
        flops=np.where(flops_cover >= 1 - MAX_UNCOUNTED_SHARE, flops, np.nan),
        bytes=np.where(bytes_cover >= 1 - MAX_UNCOUNTED_SHARE, size_bytes, np.nan),
        share_of_peak=share_of_peak,
        headroom_ns=np.where(headroom_cover >= MOST, headroom_ns, np.nan),
        dtype=pieces.main_label(kind.dtype for kind in kinds)[0],
        limit=limit,
        caveat=pieces.main_label(rating.caveat for rating in ratings)[0],
    )
