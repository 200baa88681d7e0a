"""Copies between the host and the GPU that no kernel hides."""

import math
from dataclasses import dataclass

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.pricing.transfers import awaited_downloads, computing_ms, exposed_ms, pageable_uploads
from traceattn.quantities import counted, figure, ms, size
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.wait_sizes import MAX_LISTED, NEARLY_ALL, wait_sizes
from traceattn.waits.parts import Wait
from traceattn.waits.transfer_groups import Transfers, grouped_transfers

SCALAR_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Copying(Match):
    groups: list[Transfers]  # the largest first


class ExposedTransfer(Cause[Copying]):
    """The GPU is busy with uploads or downloads, and computes nothing meanwhile. The finding gives the bytes, the
    rate, whether the memory is pinned, and the line."""

    name = code = "exposed-transfer"
    is_fix, speedups, removes_waiting = False, {"transfer": math.inf}, True

    def detect(self, step: EditableStep) -> list[Copying] | Absent:
        study = step.study
        sizes = wait_sizes(study)
        # A lost kernel may have hidden the copies.
        if study.is_incomplete or not sizes.exceeds(Wait.TRANSFER):
            return Absent("the GPU hardly waits for copies")
        groups = grouped_transfers(study)
        if groups[0].size_bytes and groups[0].size_bytes <= SCALAR_BYTES * groups[0].count:
            return Absent("what single values cost is their sync")
        pageable_ms = exposed_ms(study, pageable_uploads(study))
        # Uploads that outlast all computation are more than batches, and pinning them is not the best advice.
        pinned_ms = pageable_ms if pageable_ms <= computing_ms(study) else 0
        if pinned_ms + exposed_ms(study, awaited_downloads(study)) >= NEARLY_ALL * study.exposed_transfer_ms:
            return Absent("pin-memory or no-download removes nearly all of the waiting")
        return [Copying(groups=groups, is_largest_wait=sizes.must_be_advised(Wait.TRANSFER))]

    def describe(self, match: Copying, study: Study) -> Words:
        groups, largest, waiting_ms = match.groups, match.groups[0], study.exposed_transfer_ms
        stands_for_all = largest.exposed_ms >= NEARLY_ALL * waiting_ms
        listed = groups[: 1 if stands_for_all else MAX_LISTED]
        if stands_for_all:
            evidence = _described(largest)
        else:
            evidence = "; ".join(f"{ms(one.exposed_ms)} for {_described(one)}" for one in listed)
        are_all_listed = stands_for_all or len(listed) == len(groups)
        hidable_ms = computing_ms(study)
        remedies = " ".join(dict.fromkeys(_remedy(one, hidable_ms) for one in listed))
        if not study.modules.are_known:
            remedies += " Record with stacks to see the line."
        return Words(
            title=_title(largest, hidable_ms) if stands_for_all else "Copy less between the CPU and the GPU",
            evidence=f"The GPU waits {ms(waiting_ms)} per step for copies that no kernel hides"
            f"{':' if are_all_listed else ', above all'} {evidence}. {remedies}",
            where={"kernel": tuple(dict.fromkeys(one.name for one in groups))},
        )


def _described(copies: Transfers) -> str:
    """As in "134 MB in 2 downloads to pageable memory, at 1.42 GB/s, in train.py:42"."""
    noun, preposition = ("upload", "from") if copies.is_upload else ("download", "to")
    what = f"{counted(copies.count, noun)} {preposition} {copies.memory or 'host'} memory"
    if copies.size_bytes and copies.gb_per_s:
        what = f"{size(copies.size_bytes)} in {what}, at {figure(copies.gb_per_s)} GB/s"
    return f"{what}, in {copies.location.text}" if copies.location.text else what


def _remedy(copies: Transfers, hidable_ms: float) -> str:
    if not copies.is_upload:
        remedy = "Reduce the tensors on the GPU first, or download them less often."
        return remedy + (" What must be copied is faster into pinned memory." if copies.memory == "pageable" else "")
    if copies.exposed_ms > hidable_ms:
        remedy = (
            "Keep those tensors on the GPU, upload them in a smaller dtype, or use each upload for a larger batch: "
            f"prefetching could hide only {ms(hidable_ms)}."
        )
        return remedy + (" What must be copied is faster from pinned memory." if copies.memory == "pageable" else "")
    prefetch = "upload them ahead of time, with non_blocking=True on a second stream that the step waits for."
    if copies.memory == "pinned":
        return f"Keep those tensors on the GPU, or {prefetch}"
    return f"Have the tensors pinned (pin_memory=True), and {prefetch}"


def _title(copies: Transfers, hidable_ms: float) -> str:
    amount = size(copies.size_bytes) if copies.size_bytes else "tensors"
    where = f", at {copies.location.source}" if copies.location.source else ""
    if not copies.is_upload:
        return f"Stop copying {amount} to the CPU in each step{where}"
    if copies.exposed_ms > hidable_ms:
        return f"Stop copying {amount} to the GPU in each step{where}"
    action = "Pin and prefetch" if copies.memory == "pageable" else "Prefetch"
    return f"{action} the {amount} that each step uploads{where}"
