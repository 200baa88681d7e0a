"""The syncs of a step as a user would count them, each named only from its own call, op and copies."""

import re
from functools import cache
from typing import Literal

import numpy as np
from msgspec import Struct

from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.model import Timeline
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds, Rows
from traceattn.waits.blocks import Blocks
from traceattn.waits.transfers import DOWNLOAD_NAME, UPLOAD_NAME

SCALER_LOOKBACK = 4  # GradScaler reads its flag within this many launches of the kernels that set it

Copy = Literal["download", "upload", "none"]


class SyncKind(Struct, frozen=True):
    key: str
    remedy: str


GRAD_SCALER = SyncKind("grad-scaler", "Fused Adam, or bf16 without a scaler, needs no such check.")
ITEM = SyncKind("item", "Keep values on the GPU, and read them less often.")
DOWNLOAD = SyncKind(
    "download", "Copy less often, or with non_blocking=True, and wait for a CUDA event before reading the copy."
)
UPLOAD = SyncKind(
    "upload", "Create constants on the GPU once, and copy batches from pinned memory with non_blocking=True."
)
EXPLICIT = SyncKind("synchronize", "Remove the call. To time the GPU or to order streams, use CUDA events.")
DATA_DEPENDENT = SyncKind(
    "data-dependent", "Where a result's size depends on a tensor's values, keep the size fixed and use a mask."
)
GROUPED_MATMUL = SyncKind(
    "grouped-matmul", "It loops and syncs where it has no kernel, as in fp32: keep the weights in bf16."
)
FREE = SyncKind("free", "Memory is freed by empty_cache(), or when it runs short.")
OTHER = SyncKind("other", "Replace it with something that leaves its results on the GPU.")
SYNC_KINDS = (GRAD_SCALER, ITEM, DOWNLOAD, UPLOAD, EXPLICIT, DATA_DEPENDENT, GROUPED_MATMUL, FREE, OTHER)
KIND_BY_KEY = {kind.key: kind for kind in SYNC_KINDS}


class Evidence(Struct, frozen=True):
    """What the trace shows of one sync."""

    call: str
    op: str  # empty outside any op
    copy: Copy  # what the sync itself copies. With copies in both directions, it is the download
    follows_unscaling: bool
    trace_has_ops: bool


class Rule(Struct, frozen=True):
    """A rule fits a sync if all of its conditions hold. `op` and `call` are patterns."""

    kind: SyncKind
    name: str  # with the evidence's own for {op} and {call}
    op: str = ""
    call: str = ""
    copy: Copy | None = None
    follows_unscaling: bool = False
    trace_has_ops: bool = False

    def fits(self, seen: Evidence) -> bool:
        return (
            bool(re.search(self.op, seen.op) and re.search(self.call, seen.call))
            and self.copy in (None, seen.copy)
            and (seen.follows_unscaling or not self.follows_unscaling)
            and (seen.trace_has_ops or not self.trace_has_ops)
        )


_FREE_CALL = "Free$"
_ANY_OP = "."
_READS_A_VALUE = r"^aten::(item|_local_scalar_dense)$"
_COPIES_OR_NO_OP = r"^(aten::(to|_to_copy|copy_))?$"
_SIZED_BY_VALUES = (
    r"^aten::(nonzero\w*|argwhere|where|masked_(select|scatter_?)|index|index_put_?|_index_put_impl_|_?unique\w*"
    r"|repeat_interleave|bincount|one_hot)$"
)

# The first rule that fits is taken.
_RULES = (
    Rule(FREE, "{call}", call=_FREE_CALL),  # the allocator may free memory inside any op
    Rule(GRAD_SCALER, "GradScaler's check for infinite gradients", op=_READS_A_VALUE, follows_unscaling=True),
    Rule(ITEM, ".item()", op=_READS_A_VALUE),
    Rule(ITEM, "a tensor used as a condition", op="^aten::is_nonzero$"),
    Rule(DOWNLOAD, ".cpu(), a device-to-host copy", op="^aten::(to|_to_copy)$", copy="download"),
    Rule(DOWNLOAD, "a blocking device-to-host copy", op=_COPIES_OR_NO_OP, copy="download"),
    Rule(UPLOAD, "a blocking host-to-device copy", op=_COPIES_OR_NO_OP, copy="upload"),
    Rule(UPLOAD, "an upload in {op}", copy="upload"),  # as when a list indexes a tensor
    Rule(DATA_DEPENDENT, "{op}", op=_SIZED_BY_VALUES),
    Rule(GROUPED_MATMUL, "{op}", op="^aten::_grouped_mm$"),
    Rule(OTHER, "{op}", op=_ANY_OP),
    Rule(EXPLICIT, "torch.cuda.synchronize()", call="DeviceSync", trace_has_ops=True),
    Rule(EXPLICIT, "{call}", call="Synchronize", trace_has_ops=True),
    Rule(OTHER, "{call}"),  # without ops, any library may have made the call
)


class Syncs(Struct, frozen=True):
    """One entry for each sync, in order. A copy and the wait for it are two blocks but one sync."""

    block: Indexes  # the last of its blocks
    kind: Indexes  # into SYNC_KINDS
    op: Rows  # the top op that made it, or -1
    place: Ints
    last_work: Indexes  # what was launched last before it, which is its own copy if it has one; or -1
    names: list[str]
    is_named_by_op: Mask
    held_ns: Nanoseconds  # the host's time that would go with it
    of_block: Indexes  # for each of the host's blocks, its sync; -1 for a block that is no sync

    def __len__(self) -> int:
        return len(self.block)

    def are(self, kind: SyncKind) -> Mask:
        return self.kind == SYNC_KINDS.index(kind)


def find_syncs(timeline: Timeline, blocks: Blocks) -> Syncs:
    block = np.flatnonzero(blocks.is_sync)
    middle_ns = (blocks.start_ns[block] + timeline.events.end_ns[blocks.row[block]]) // 2
    place = timeline.places.on_lane_of(blocks.row[block], middle_ns)
    op = timeline.top_ops.row_at(place)
    maker = _makers(timeline, blocks.row[block], op)
    ends_a_sync = np.append(maker[1:] != maker[:-1], True)[: len(block)]
    of_block = np.full(len(blocks), -1)
    of_block[block] = np.cumsum(ends_a_sync) - ends_a_sync

    block, place, op, maker = (column[ends_a_sync] for column in (block, place, op, maker))
    last_work = np.searchsorted(timeline.work.launch_ns, blocks.start_ns[block], "right") - 1
    evidence = _evidence(timeline, blocks.row[block], op, maker, last_work)
    rules = list(map(cache(_first_fitting_rule), evidence))
    kind = np.array([SYNC_KINDS.index(rule.kind) for rule in rules], np.int64)
    return Syncs(
        block=block,
        kind=kind,
        op=op,
        place=place,
        last_work=last_work,
        names=[rule.name.format(op=seen.op, call=seen.call) for rule, seen in zip(rules, evidence, strict=True)],
        is_named_by_op=np.array(["{op}" in rule.name for rule in rules], bool),
        held_ns=_held_ns(timeline, blocks, of_block, op, kind),
        of_block=of_block,
    )


def _makers(timeline: Timeline, calls: Rows, op: Rows) -> Rows:
    """The event that each blocking call is a part of: its op, the copy that it completes, or else the call itself.

    torch makes a blocking copy from two calls in a row, `cudaMemcpyAsync` and `cudaStreamSynchronize`. Where no op
    holds either of them, that order is all that joins them.
    """
    events, outermost = timeline.events, timeline.calls.outermost()
    position = np.searchsorted(outermost.start, timeline.places.on_lane_of(calls, events.start_ns[calls])) - 1
    previous = pick(outermost.row, position)
    copies_in_no_op = timeline.work.launch[events.named(timeline.work.launch, "Memcpy") & (timeline.work_op < 0)]
    completes_copy = (
        events.named(calls, "StreamSynchronize")
        & np.isin(previous, copies_in_no_op)
        & (events.lane[previous] == events.lane[calls])
    )
    is_part_of_op = (op >= 0) & ~events.named(calls, _FREE_CALL)
    return np.where(is_part_of_op, op, np.where(completes_copy, previous, calls))


def _held_ns(timeline: Timeline, blocks: Blocks, of_block: Indexes, op: Rows, kind: Indexes) -> Nanoseconds:
    """The time in its calls, or in its whole op where that does nothing but fetch a result."""
    events, is_sync = timeline.events, blocks.is_sync
    in_calls_ns = total_by(of_block[is_sync], (events.end_ns[blocks.row] - blocks.start_ns)[is_sync], len(op))
    only_fetches = (op >= 0) & np.isin(kind, [SYNC_KINDS.index(one) for one in (GRAD_SCALER, ITEM, DOWNLOAD)])
    return np.where(only_fetches, events.end_ns[op] - events.start_ns[op], in_calls_ns.astype(np.int64))


def _evidence(timeline: Timeline, calls: Rows, op: Rows, maker: Rows, last_work: Indexes) -> list[Evidence]:
    def names(rows: Rows) -> list[str]:
        return ["" if name is None else name for name in timeline.name_of(rows)]

    def makes(copy_name: str) -> Mask:
        copies = timeline.events.named(timeline.work.row, copy_name)
        return np.isin(maker, np.append(timeline.work_op[copies], timeline.work.launch[copies]))

    copy = np.select([makes(DOWNLOAD_NAME), makes(UPLOAD_NAME)], ["download", "upload"], "none")
    columns = names(calls), names(op), copy.tolist(), _follows_unscaling(timeline, last_work).tolist()
    return [Evidence(*seen, trace_has_ops=bool(len(timeline.ops))) for seen in zip(*columns, strict=True)]


def _follows_unscaling(timeline: Timeline, last_work: Indexes) -> Mask:
    """GradScaler reads its flag before the optimizer runs. A value that is read after that is someone else's."""
    follows, has_stepped = np.zeros((2, len(last_work)), bool)
    for back in range(SCALER_LOOKBACK):
        op = pick(timeline.work_op, np.maximum(last_work - back, -1))
        has_stepped |= (op >= 0) & timeline.events.named(op, "^aten::(_fused_|_foreach_|_amp_update_scale)")
        follows |= (op >= 0) & timeline.events.named(op, "^aten::_amp_foreach") & ~has_stepped
    return follows | _opens_scaled_update(timeline, last_work)


def _opens_scaled_update(timeline: Timeline, last_work: Indexes) -> Mask:
    """Clipping may stand between the unscaling and the check, which is still the last thing before the optimizer."""
    if not len(last_work) or not len(unscaling := timeline.ops.named("^aten::_amp_foreach")):
        return np.zeros(len(last_work), bool)
    place, updates = timeline.work.place, timeline.annotations.named(OPTIMIZER_STEP)
    is_update = updates.encloses(place)

    def latest(which: Mask) -> Indexes:
        return pick(np.maximum.accumulate(np.where(which, np.arange(len(which)), -1)), last_work)

    comes_next = np.append(is_update, False)[last_work + 1]
    return comes_next & (latest(unscaling.encloses(place)) > latest(is_update))


def _first_fitting_rule(seen: Evidence) -> Rule:
    return next(rule for rule in _RULES if rule.fits(seen))
