"""Each piece of device work, tied to the call that launched it and rated against the hardware."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from traceattn.cost.families import PRODUCTS, family_of
from traceattn.cost.fused import blocks_of, elements_per_block
from traceattn.cost.gpus import Peak
from traceattn.cost.kernels import SIZED_BY_GRID, Kernels, Trait, traits_of
from traceattn.cost.kinds import OpKind, describe_call
from traceattn.timeline.categories import Category
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import Intervals, pick, total_by
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Indexes, Ints, Mask, Rows

# A kernel that does next to nothing still takes 1 to 3 µs, so work that needs less cannot be held to a peak.
LATENCY_NS = 3000
# A collective takes cores and bandwidth from a call. It is taken to matter if it covers this share of the call.
CONTENDED_SHARE = 0.1
# Only `aten::convolution` has the same arguments on every backend, so it stands for the ops that it calls.
_CONVOLUTION_BACKEND = r"^aten::(_convolution$|(cudnn|miopen|mkldnn|_?slow|thnn)_\w*conv|_?conv_depthwise)"
_CONVOLUTION_OP = r"^aten::\w*conv(olution|_depthwise|\dd_forward|_dilated|_transpose\dd_)|^aten::(_?slow|thnn)_conv"

Limit = Literal["compute", "memory", "latency"]
Caveat = Literal["cached", "beside-collective", "above-peak", "estimate"]


class Rating(NamedTuple):
    """How the calls of one kind stand against the hardware. Times are for one call."""

    least_ns: float | None = None
    limit: Limit | None = None
    alone_ns: float | None = None  # the mean of the calls that no collective ran beside
    caveat: Caveat | None = None

    @property
    def share_of_peak(self) -> float | None:
        if self.limit == "latency" or self.caveat == "cached" or self.least_ns is None or not self.alone_ns:
            return None
        return self.least_ns / self.alone_ns

    @property
    def headroom_ns(self) -> float | None:
        """For cached data it is a lower bound, since the cache is faster than memory."""
        if self.limit == "latency" or self.least_ns is None or self.alone_ns is None or self.alone_ns < self.least_ns:
            return None
        return self.alone_ns - self.least_ns


class Roofline(Struct, frozen=True):
    """A call is an op that launched work itself, and not through another op."""

    kinds: list[OpKind]
    ratings: list[Rating]  # for each kind
    call_kind: Indexes
    call_row: Rows
    call_ns: Floats  # the device time of each call
    work_call: Indexes  # -1 for communication, and for work that no op launched

    @property
    def work_kind(self) -> Indexes:
        return pick(self.call_kind, self.work_call)

    @property
    def work_is_modelled(self) -> Mask:
        """Whether each piece of work belongs to a call that has a least time."""
        return pick(np.array([rating.least_ns is not None for rating in self.ratings], bool), self.work_kind, False)


def rate_work(timeline: Timeline, category: Ints, peak: Peak | None) -> Roofline:
    """Covers the work inside attention calls too. `category` only tells which work is communication."""
    work = timeline.work
    is_communication = category == Category.COMMUNICATION
    # On a CPU every op has time of its own, so the bytes of an op and of those that it calls would count twice.
    op = _enclosing_products(timeline) if timeline.mode == "cpu" else _launching_ops(timeline)
    op[is_communication] = -1
    owned = np.flatnonzero(op >= 0)
    call_op, owner = np.unique(op[owned], return_inverse=True)
    call_row = timeline.ops.row[call_op]
    work_call = np.full(len(work), -1)
    work_call[owned] = owner
    call_ns = total_by(owner, work.duration_ns[owned], len(call_row))

    kinds, call_kind = _kinds_of_calls(timeline, call_row, work.row[owned], owner)
    collectives = Intervals.union(work.start_ns[is_communication], work.end_ns[is_communication])
    contended_ns = total_by(owner, collectives.overlap(work.start_ns[owned], work.end_ns[owned]), len(call_row))
    is_whole = ~np.isin(call_op, timeline.ops.innermost(timeline.lost_places))  # or else it would seem too fast
    alone = is_whole & (contended_ns <= CONTENDED_SHARE * call_ns)
    alone_ns = _mean_by(call_kind[alone], call_ns[alone], len(kinds))
    mean_ns = _mean_by(call_kind[is_whole], call_ns[is_whole], len(kinds))
    if peak is None or timeline.mode != "device":
        return Roofline(kinds, [Rating()] * len(kinds), call_kind, call_row, call_ns, work_call)
    kinds = [_with_tf32_settled(kind, time_ns, peak) for kind, time_ns in zip(kinds, mean_ns, strict=True)]
    ratings = [
        Rating() if whole_ns is None else _rate(kind, time_ns, peak)
        for kind, time_ns, whole_ns in zip(kinds, alone_ns, mean_ns, strict=True)
    ]
    kinds = [_without_refuted_sizes(kind, rating) for kind, rating in zip(kinds, ratings, strict=True)]
    return Roofline(kinds, ratings, call_kind, call_row, call_ns, work_call)


def _launching_ops(timeline: Timeline) -> Indexes:
    """For each piece of work, its innermost op among `timeline.ops`."""
    events, ops = timeline.events, timeline.ops
    op = ops.innermost(timeline.work.place)
    climbing = np.flatnonzero(op >= 0)
    while len(climbing := climbing[events.named(ops.row[op[climbing]], _CONVOLUTION_BACKEND)]):
        climbing = climbing[ops.parent[op[climbing]] >= 0]
        climbing = climbing[events.named(ops.row[ops.parent[op[climbing]]], _CONVOLUTION_OP)]
        op[climbing] = ops.parent[op[climbing]]
    return op


def _enclosing_products(timeline: Timeline) -> Indexes:
    """For each piece of work, the matmul or convolution among `timeline.ops` that it is a part of."""
    ops = timeline.ops
    products = np.flatnonzero(timeline.events.map_names(ops.row, lambda name: family_of(name) in PRODUCTS, bool))
    products = products[~timeline.events.named(ops.row[products], _CONVOLUTION_BACKEND)]
    # The innermost, because autocast enters an op again with the dtype that runs.
    leaves = products[~np.isin(np.arange(len(products)), ops.take(products).parent)]
    return pick(leaves, ops.take(leaves).innermost(timeline.work.place))


def _kinds_of_calls(timeline: Timeline, call_row: Rows, work_row: Rows, owner: Indexes) -> tuple[list[OpKind], Indexes]:
    """`owner` is the call of each piece of work in `work_row`."""
    events = timeline.events
    work_traits = events.map_names(work_row, traits_of)
    telling = np.flatnonzero(work_traits)
    traits = np.zeros(len(call_row), np.int32)
    np.bitwise_or.at(traits, owner[telling], work_traits[telling])

    sized = np.flatnonzero(work_traits & SIZED_BY_GRID)
    known_blocks = total_by(owner[sized], blocks_of(events, work_row[sized]), len(call_row))
    blocks = np.nan_to_num(known_blocks).astype(np.int64)
    over_lists = (traits & Trait.OVER_LISTS) > 0
    per_block = elements_per_block(timeline, call_row[over_lists], blocks[over_lists]) if over_lists.any() else None

    first, call_kind = number_alike(events.name[call_row], events.inputs[call_row], traits, blocks)
    examples = zip(call_row[first].tolist(), traits[first].tolist(), blocks[first].tolist(), strict=True)
    kinds = [
        describe_call(events.name_of(row), events.inputs_of(row), Kernels(Trait(trait), count, per_block))
        for row, trait, count in examples
    ]
    return kinds, call_kind


def _mean_by(group: Indexes, values: Floats, groups: int) -> list[float | None]:
    totals, counts = total_by(group, values, groups).tolist(), total_by(group, None, groups).tolist()
    return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def _with_tf32_settled(kind: OpKind, mean_ns: float | None, peak: Peak) -> OpKind:
    """Where the kernels' names do not say, an fp32 product that beats the fp32 peak must have run on TF32."""
    if kind.tf32 is not None or kind.dtype != "fp32" or kind.family not in PRODUCTS or not peak.tf32_tflops:
        return kind
    compute_ns = kind.compute_ns(peak)
    return replace(kind, tf32=True) if compute_ns and mean_ns and mean_ns < compute_ns else kind


def _without_refuted_sizes(kind: OpKind, rating: Rating) -> OpKind:
    """A list that went faster than its estimated size allows held something else, such as step counters."""
    if rating.caveat == "above-peak" and kind.is_estimate and kind.family not in PRODUCTS:
        return replace(kind, flops=None, read_bytes=None, written_bytes=None)
    return kind


def _rate(kind: OpKind, alone_ns: float | None, peak: Peak) -> Rating:
    least_ns = kind.least_ns(peak)
    if least_ns is None or kind.bytes is None:
        return Rating()
    if least_ns < LATENCY_NS:
        return Rating(least_ns, "latency", alone_ns)
    limit: Limit = "compute" if least_ns == kind.compute_ns(peak) else "memory"
    if alone_ns is None:
        return Rating(least_ns, limit, None, "beside-collective")
    if limit == "memory" and peak.cache_bytes is not None:
        # The op before may have left a cache's worth of the inputs there, and as much of the outputs may stay there.
        uncached_ns = least_ns * (1 - 2 * peak.cache_bytes / kind.bytes)
        if kind.bytes <= peak.cache_bytes or uncached_ns <= alone_ns < least_ns:
            return Rating(least_ns, limit, alone_ns, "cached")
    if alone_ns < least_ns:  # so it did less than its arguments suggest
        return Rating(caveat="above-peak")
    return Rating(least_ns, limit, alone_ns, "estimate" if kind.is_estimate and limit == "memory" else None)
