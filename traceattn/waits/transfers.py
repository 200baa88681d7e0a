"""Copies between the host and the GPU. The GPU is busy during one, but it computes nothing unless a kernel runs too."""

from traceattn.timeline.categories import Category
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Ints, Mask

# As in `Memcpy HtoD (Pageable -> Device)`. XPU writes `M2D` for the host's plain memory, and `H2D` for pinned.
UPLOAD_NAME = r"^Memcpy (HtoD|[HM]2D)"
DOWNLOAD_NAME = r"^Memcpy (DtoH|D2[HM])"


def is_transfer(timeline: Timeline, category: Ints) -> Mask:
    """For each piece of work. A copy that a collective makes is communication."""
    return timeline.events.named(timeline.work.row, f"{UPLOAD_NAME}|{DOWNLOAD_NAME}") & (
        category != Category.COMMUNICATION
    )


def exposed_transfers(timeline: Timeline, category: Ints) -> Intervals:
    """When a transfer runs and no computation hides it. Like the budget, this gives an overlap to the copy and not
    to a collective, so that the two never count the same time."""
    work, transfers = timeline.work, is_transfer(timeline, category)
    computes = ~transfers & (category != Category.COMMUNICATION)
    copying = Intervals.union(work.start_ns[transfers], work.end_ns[transfers])
    return copying - Intervals.union(work.start_ns[computes], work.end_ns[computes])
