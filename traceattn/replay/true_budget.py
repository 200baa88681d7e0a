"""The budget of a step without the profiler: device work as traced, and the waiting that is left, by cause."""

from traceattn.quantities import share_of
from traceattn.replay.constants import MOST_STRETCHED_WAIT
from traceattn.replay.costs import Pace
from traceattn.replay.edits import UNCHANGED
from traceattn.replay.plan import HostPart
from traceattn.replay.prediction import Predictor
from traceattn.timeline.model import Timeline
from traceattn.waits.idle import Idle
from traceattn.waits.parts import WAIT_PARTS, WORK_PARTS, Budget, Part, Wait

# Each cause's share of the waiting is what the step gains when it goes too, after those before it.
_REMOVALS: tuple[Part, ...] = (
    "wait_data", "wait_communication", "wait_compile", "wait_allocator", "wait_sync", "wait_host",
)  # fmt: skip


def budget_at_pace(predictor: Predictor, pace: Pace, traced_ms: Budget, timeline: Timeline, idle: Idle) -> Budget:
    """It adds up to the step at that pace, or to the device's busy time if that is longer."""
    work_ms = {part: traced_ms[part] for part in WORK_PARTS}
    waits_ms = _replayed_waits_ms(predictor, pace, sum(work_ms.values()))
    _give_back_holdups(waits_ms, timeline, idle)
    return work_ms | {cause: waits_ms[cause] for cause in WAIT_PARTS}


def _replayed_waits_ms(predictor: Predictor, pace: Pace, busy_ms: float) -> Budget:
    """`kernel_gaps` is what remains with no host at all."""
    # Long host work goes first, so that it is not put down to the sync beside it.
    edit = UNCHANGED.without_host(HostPart.STALL)
    before_ms = predictor.replay(edit, pace)
    stalls_ms = max(predictor.unchanged_ms(pace) - before_ms, 0)
    gains_ms: Budget = {}
    for cause in _REMOVALS:
        edit = edit.without_host(HostPart.SYNC).unblocking("sync") if cause == "wait_sync" else edit.without(cause)
        after_ms = predictor.replay(edit, pace)
        gains_ms[cause], before_ms = max(before_ms - after_ms, 0), after_ms
    gains_ms["wait_host"] += stalls_ms
    waiting_ms = max(predictor.step_ms_at(pace) - busy_ms, 0)
    gaps_ms = min(max(before_ms - busy_ms, 0), waiting_ms)
    # A step far longer than the replay has waiting that the trace cannot explain.
    explained_ms = min(waiting_ms - gaps_ms, sum(gains_ms.values()) * MOST_STRETCHED_WAIT)
    scale = share_of(explained_ms, sum(gains_ms.values()))
    waits_ms = {cause: gain_ms * scale for cause, gain_ms in gains_ms.items()}
    waits_ms["kernel_gaps"] = gaps_ms
    waits_ms["unknown"] = max(waiting_ms - gaps_ms - explained_ms, 0)
    return waits_ms


def _give_back_holdups(waits_ms: Budget, timeline: Timeline, idle: Idle) -> None:
    """The replay keeps long holdups of queued work among the gaps, and here they get their causes back."""
    was_queued = idle.wait_ns[Wait.HOST] + idle.wait_ns[Wait.SYNC] == 0

    def held_ms(cause: Part) -> float:
        return timeline.per_step_ms(idle.wait_ns[WAIT_PARTS.index(cause)][was_queued].sum())

    for cause in ("wait_communication", "unknown"):
        moved_ms = min(held_ms(cause), max(waits_ms["kernel_gaps"] - held_ms("kernel_gaps"), 0))
        waits_ms[cause] += moved_ms
        waits_ms["kernel_gaps"] -= moved_ms
