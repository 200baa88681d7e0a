"""Who is late in each step, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from traceattn.job.cycles import Cycle, RankCycle
from traceattn.replay.job import Excess, Straggler
from traceattn.replay.joint.no_straggler import median_of_others
from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Floats, Indexes, Mask
from traceattn.waits.parts import PARTS, WORK_PARTS, Part

STRAGGLER_SHARE = 0.05  # of the step: how much longer the other ranks must wait
UNEXPLAINED_SHARE = 0.1  # the same, where nothing in the late rank's own trace bears it out
SAME_RANK_SHARE = 0.75  # of the waiting; if no rank causes this much, the straggler changes from step to step
MAIN_PART_SHARE = 0.6  # of an excess, for one part to be named as its cause
EXPLAINING_SHARE = 0.25  # of the waiting, for an excess to count as its cause

_OWN_WORK: tuple[Part, ...] = tuple(part for part in WORK_PARTS if part != "communication")
_NAMED_WAITS: tuple[Part, ...] = ("wait_data", "wait_compile", "wait_allocator")


@dataclass(frozen=True)
class SharedSteps:
    """A row for each rank, and a column for each step that all of them recorded."""

    ranks: list[int]
    waiting_ms: Floats
    stall_ms: Floats
    budget_ms: dict[Part, Floats]


def shared_steps(cycles: Sequence[Cycle]) -> SharedSteps:
    ranks = list(cycles[0].ranks)
    of_rank = [[cycle.ranks[rank] for cycle in cycles] for rank in ranks]
    budget_ms = np.array([np.hstack([one.member.steps.budget_ms[:, one.steps] for one in own]) for own in of_rank])
    return SharedSteps(
        ranks=ranks,
        waiting_ms=np.array([np.hstack([_waiting_ms(one) for one in own]) for own in of_rank]),
        stall_ms=np.array([np.hstack([one.member.steps.stall_ms[one.steps] for one in own]) for own in of_rank]),
        budget_ms={part: budget_ms[:, row] for row, part in enumerate(PARTS)},
    )


def _waiting_ms(cycle: RankCycle) -> Floats:
    """In each step. Collectives on several streams may wait at once, and that time counts once."""
    calls = cycle.timed.calls
    by_start = np.argsort(calls.start_ns, kind="stable")
    start_ns, until_ns = calls.start_ns[by_start], (calls.end_ns - cycle.timed.transfer_ns)[by_start]
    counted_until_ns = np.append(start_ns[:1], np.maximum.accumulate(until_ns)[:-1])
    waiting_ns = np.maximum(until_ns - np.maximum(start_ns, counted_until_ns), 0)
    return total_by(calls.step[by_start], waiting_ns, len(cycle.member.steps.number))[cycle.steps] / 1e6


def find_straggler(steps: SharedSteps) -> Straggler | None:
    """In each step the late rank is the one that waits least. That also holds where its delay is passed on through
    several groups, and the even stages of a pipeline, which all wait alike, have none."""
    exposed_ms = steps.budget_ms["communication"] + steps.budget_ms["wait_communication"]
    late = (steps.waiting_ms + exposed_ms).argmin(axis=0)
    # Waiting that computation hides costs the others nothing, and a longer transfer is not the late rank's doing.
    lead_ms = np.minimum(-_excess_ms(exposed_ms, late), _of_others_ms(steps.waiting_ms, late))
    step_ms = float(np.median(sum(steps.budget_ms.values()), axis=0).mean())
    is_held_up = lead_ms > STRAGGLER_SHARE * step_ms
    lead_ms = np.where(is_held_up, lead_ms, 0)
    if lead_ms.mean() <= STRAGGLER_SHARE * step_ms:
        return None

    caused_ms = total_by(late, lead_ms, len(steps.ranks))
    worst_first = np.argsort(-caused_ms, kind="stable")[: np.count_nonzero(caused_ms)]
    if caused_ms.max() >= SAME_RANK_SHARE * caused_ms.sum():
        worst_first = worst_first[:1]
        is_held_up &= late == worst_first[0]
    waited_ms = float(lead_ms[is_held_up].sum() / len(late))
    cause, excess_ms = _cause(steps, late, is_held_up)
    if excess_ms < EXPLAINING_SHARE * waited_ms:
        if waited_ms <= UNEXPLAINED_SHARE * step_ms:
            return None
        cause = "unknown"
    return Straggler(
        ranks=tuple(steps.ranks[row] for row in worst_first.tolist()),
        other_ranks=len(steps.ranks) - 1,
        late_steps=int(is_held_up.sum()),
        steps=len(late),
        waited_ms=waited_ms,
        cause=cause,
        excess_ms=excess_ms,
    )


def _of_others_ms(time_ms: Floats, late: Indexes) -> Floats:
    """In each step, the median of the ranks that are not late."""
    return median_of_others(time_ms)[late, np.arange(len(late))]


def _excess_ms(time_ms: Floats, late: Indexes) -> Floats:
    """In each step, the late rank's time less the others'."""
    return time_ms[late, np.arange(len(late))] - _of_others_ms(time_ms, late)


def _cause(steps: SharedSteps, late: Indexes, is_held_up: Mask) -> tuple[Excess, float]:
    """What the late ranks spend most extra time on, and how much that is per step."""

    def excess_ms(*times_ms: Floats) -> float:
        return float(_excess_ms(np.sum(times_ms, axis=0), late)[is_held_up].sum() / len(late))

    def main_part(whole: Excess, whole_ms: float, parts_ms: dict[Excess, float]) -> tuple[Excess, float]:
        part = max(parts_ms, key=parts_ms.__getitem__)
        return (part, parts_ms[part]) if parts_ms[part] > MAIN_PART_SHARE * whole_ms > 0 else (whole, whole_ms)

    budget_ms = steps.budget_ms
    work_ms = excess_ms(*(budget_ms[part] for part in _OWN_WORK))
    # A sync only shows how slow the host is. It does not make one rank slower than another.
    host_ms = excess_ms(budget_ms["wait_host"], budget_ms["wait_sync"])
    candidates = [
        main_part("work", work_ms, {part: excess_ms(budget_ms[part]) for part in _OWN_WORK}),
        main_part("wait_host", host_ms, {"stall": excess_ms(steps.stall_ms)}),
        *((part, excess_ms(budget_ms[part])) for part in _NAMED_WAITS),
    ]
    return max(candidates, key=lambda candidate: candidate[1])
