"""The copies between the host and the GPU that one change would cure."""

import numpy as np

from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import OPTIMIZER, Category
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Floats, Kind, Mask
from traceattn.waits.transfers import DOWNLOAD_NAME, UPLOAD_NAME, is_transfer

# Chosen: a smaller copy takes some tens of microseconds, and what it costs is its sync.
LARGE_COPY_BYTES = 500_000
LARGE_COPY_NS = 100_000  # the same, where the trace has no sizes


def copied_bytes(study: Study, name: str) -> Floats:
    """For each piece of `timeline.work`: 0 unless it is a copy of such a name, and NaN if its size is unknown."""
    events, work = study.timeline.events, study.timeline.work
    copies = np.flatnonzero(is_transfer(study.timeline, study.category) & events.named(work.row, name))
    sizes = (events.extras_of(row).get("bytes") for row in work.row[copies].tolist())
    size_bytes = np.zeros(len(work))
    size_bytes[copies] = [size if type(size) is int and 0 <= size < 2**63 else np.nan for size in sizes]
    return size_bytes


def _are_large(study: Study, size_bytes: Floats) -> Mask:
    return (size_bytes >= LARGE_COPY_BYTES) | (np.isnan(size_bytes) & (study.timeline.work.duration_ns > LARGE_COPY_NS))


def _come_back(study: Study, size_bytes: Floats, other_way: str) -> Mask:
    """A tensor that goes both ways is being offloaded, or worked on by the CPU."""
    return np.isin(size_bytes, copied_bytes(study, other_way))


def pageable_uploads(study: Study) -> Mask:
    """Large ones, for each piece of `timeline.work`. Those of a background thread hold up nothing."""
    size_bytes = copied_bytes(study, UPLOAD_NAME)
    holds_host = study.host.is_upload & study.host.threads.drive(study.timeline.work.launch)
    return holds_host & _are_large(study, size_bytes) & ~_come_back(study, size_bytes, DOWNLOAD_NAME)


def awaited_downloads(study: Study) -> Mask:
    """Large ones that the host waits for and never sends back, for each piece of `timeline.work`."""
    timeline, blocks = study.timeline, study.host.blocks
    is_kernel = timeline.events.kind[timeline.work.row] == Kind.KERNEL
    if len(timeline.annotations.named(OPTIMIZER_STEP)) and not (is_kernel & (study.work_phase == OPTIMIZER)).any():
        return np.zeros(len(timeline.work), bool)  # an optimizer on the CPU needs the gradients whole
    size_bytes = copied_bytes(study, DOWNLOAD_NAME)
    is_awaited = np.isin(np.arange(len(timeline.work)), blocks.target[blocks.is_sync])
    return is_awaited & _are_large(study, size_bytes) & ~_come_back(study, size_bytes, UPLOAD_NAME)


def exposed_ms(study: Study, which: Mask) -> float:
    """Per step, of these pieces of `timeline.work`."""
    work = study.timeline.work
    return study.timeline.per_step_ms(study.exposed_transfers.overlap(work.start_ns[which], work.end_ns[which]).sum())


def computing_ms(study: Study) -> float:
    """A copy can hide only behind as much computation as the step has."""
    return study.busy_ms - study.budget_ms["communication"] - study.exposed_transfer_ms


def may_be_of_the_start(work: StepWork) -> Mask:
    """In a cold trace, collectives wait for other cold ranks, and a transfer may be that of the weights."""
    return (work.category == Category.COMMUNICATION) | is_transfer(work.timeline, work.study.category)[work.window]
