"""How much a trace has lost, weighed by time, and whether that is too much for a verdict."""

import numpy as np
from msgspec import Struct

from traceattn.quantities import share_of
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Indexes, Mask, Rows
from traceattn.waits.idle import Idle
from traceattn.waits.parts import Wait

TOLERATED_LOSS = 0.01  # of the GPU's time, or of the file's bytes; above it there is no verdict


class Loss(Struct, frozen=True):
    """Times are estimates, over all steps."""

    launch_ns: Floats  # for each of the timeline's lost launches, the time of its kernel
    kernels_share: float  # their sum, as a share of what the GPU's time would be with them
    unreadable_ns: float  # idle time in which unreadable kernels may have run
    is_too_large: bool  # it could explain any verdict


def weigh_loss(timeline: Timeline, idle: Idle) -> Loss:
    trace, kept_ns = timeline.trace, float(timeline.work.duration_ns.sum())
    launch_ns = _lost_kernels_ns(timeline)
    lost_ns = float(launch_ns.sum())
    # Damage often takes a kernel along with its launch. Only the hole in the GPU's timeline is left then.
    unreadable_ns = float(idle.wait_ns[Wait.UNKNOWN].sum()) if trace.unreadable_events else 0.0
    missing_ns = max(lost_ns, unreadable_ns)
    lost_share = max(share_of(missing_ns, kept_ns + missing_ns), trace.unreadable_share)
    return Loss(
        launch_ns=launch_ns,
        kernels_share=share_of(lost_ns, kept_ns + lost_ns),
        unreadable_ns=unreadable_ns,
        is_too_large=trace.truncated or not len(timeline.work) or lost_share > TOLERATED_LOSS,
    )


def _lost_kernels_ns(timeline: Timeline) -> Floats:
    """A lost kernel is taken to fill the hole that it left, within the times that like kernels took elsewhere.

    host    launch A  launch B (lost)  launch C
    device       [ A ]<----- hole ----->[ C ]
    """
    work, lost = timeline.work, timeline.lost_launches
    if not len(lost) or not len(work):
        return np.zeros(len(lost))
    shortest_ns, usual_ns, longest_ns = _like_kernels_ns(timeline)
    launched_ns = timeline.events.start_ns[lost]
    following, hole_of = np.unique(np.searchsorted(work.launch_ns, launched_ns, "right"), return_inverse=True)
    first_launched_ns = np.full(len(following), launched_ns.max())
    np.minimum.at(first_launched_ns, hole_of, launched_ns)
    begins_ns = np.maximum(first_launched_ns, pick(work.end_ns, following - 1))
    ends_ns = np.maximum(work.start_ns[np.minimum(following, len(work) - 1)], begins_ns)
    hole_ns = ends_ns - begins_ns - timeline.busy.overlap(begins_ns, ends_ns)

    def in_each_hole(times_ns: Floats) -> Floats:
        return total_by(hole_of, times_ns, len(following))

    filled_ns = np.clip(hole_ns, in_each_hole(shortest_ns), in_each_hole(longest_ns))
    # Kernels that were still queued when the profiler stopped leave no hole.
    filled_ns = np.where(following < len(work), filled_ns, in_each_hole(usual_ns))
    weight = np.maximum(usual_ns, 1)
    return filled_ns[hole_of] * weight / in_each_hole(weight)[hole_of]


def _like_kernels_ns(timeline: Timeline) -> tuple[Floats, Floats, Floats]:
    """For each lost launch, the shortest, mean and longest time of the like launches whose kernels were kept."""
    kept, launch_of_work = np.unique(timeline.work.launch, return_inverse=True)
    kept_ns = total_by(launch_of_work, timeline.work.duration_ns, len(kept))
    group, is_in_op = _like_launches(timeline, np.append(kept, timeline.lost_launches))
    kept_group, lost_group, groups = group[: len(kept)], group[len(kept) :], int(group.max()) + 1

    count = total_by(kept_group, None, groups)
    mean_ns = np.divide(
        total_by(kept_group, kept_ns, groups), count, out=np.full(groups, kept_ns.mean()), where=count > 0
    )
    shortest_ns, longest_ns = np.full(groups, np.inf), np.zeros(groups)
    np.minimum.at(shortest_ns, kept_group, kept_ns)
    np.maximum.at(longest_ns, kept_group, kept_ns)
    # Outside an op, launches have only their call's name in common, which sets no limit.
    has_limits = (count[lost_group] > 0) & is_in_op[len(kept) :]
    return (
        np.where(has_limits, shortest_ns[lost_group], 0),
        mean_ns[lost_group],
        np.where(has_limits, longest_ns[lost_group], np.inf),
    )


def _like_launches(timeline: Timeline, launches: Rows) -> tuple[Indexes, Mask]:
    """Numbers the launches that come at the same position in ops of one name and shape, and says which are in an op."""
    events = timeline.events
    start_ns = events.start_ns[launches]
    middle_ns = start_ns + (events.end_ns[launches] - start_ns) // 2
    op = timeline.ops.row_at(timeline.places.on_lane_of(launches, middle_ns))
    order = np.lexsort((start_ns, op))
    position = np.empty(len(launches), np.int64)
    position[order] = np.arange(len(launches)) - np.searchsorted(op[order], op[order])
    keys = events.name[launches], pick(events.name, op), pick(events.inputs, op), np.where(op >= 0, position, -1)
    return number_alike(*keys)[1], op >= 0
