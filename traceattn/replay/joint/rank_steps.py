"""One rank's part in a joint replay: its plan, cut to the steps that all ranks share, with its collectives."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from traceattn.attention.finder import Attention
from traceattn.replay.costs import Pace
from traceattn.replay.joint.cpu_plan import make_cpu_plan
from traceattn.replay.joint.edits import Signatures, sign_work
from traceattn.replay.pacing import Prior, prior_pace
from traceattn.replay.plan import NO_MARKS, Moments, Plan, PlannedBlocks, make_plan
from traceattn.replay.turns import order_turns
from traceattn.timeline.collectives import Calls
from traceattn.timeline.intervals import Intervals, pick
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Floats, Indexes, Ints, Mask, Nanoseconds
from traceattn.waits.host import Host


@dataclass(frozen=True)
class RankPlan:
    plan: Plan  # its marks are the start of each of `host_calls`, and then where the host waits for each
    prior: Prior
    signatures: Signatures | None  # None without a device
    host_calls: Indexes  # the rank's calls that run on the host


def plan_rank(
    timeline: Timeline, host: Host, category: Ints, attention: Attention, calls: Calls, alone: Plan | None
) -> RankPlan | None:
    """`alone` is the rank's plan for a replay by itself. None if the trace cannot be replayed."""
    host_calls = np.flatnonzero(calls.work < 0)
    waits, waits_from_ns = _host_waits(timeline, host, calls.take(host_calls))
    marks_ns = np.append(calls.start_ns[host_calls], waits_from_ns)
    if timeline.mode == "cpu":
        plan = make_cpu_plan(timeline, host, category, attention, waits, marks_ns)
        return RankPlan(plan, Prior(Pace()), None, host_calls)
    if alone is None:
        return None
    plan = alone
    if len(host_calls):
        plan = make_plan(timeline, host, category, attention, also_blocked=waits, marks_ns=marks_ns)
    return RankPlan(plan, prior_pace(timeline, alone), sign_work(timeline, plan), host_calls)


def _host_waits(timeline: Timeline, host: Host, calls: Calls) -> tuple[Intervals, Nanoseconds]:
    """When the host waited for its own collectives, and from when for each.

    It waited for a collective if it was doing nothing else as that ended. One that ended unnoticed is still needed by
    the end of its step.
    """
    idle = host.communicating
    stretch = np.searchsorted(idle.start_ns, calls.end_ns) - 1
    was_awaited = pick(idle.end_ns, stretch, np.iinfo(np.int64).min) >= calls.end_ns
    waits = Intervals.union(idle.start_ns[stretch[was_awaited]], calls.end_ns[was_awaited])
    from_ns = np.where(was_awaited, pick(idle.start_ns, stretch), timeline.host_steps.end_ns[calls.step])
    return waits, np.maximum(from_ns, calls.start_ns)


Record = TypeVar("Record")


class Stop(IntEnum):
    """What the host does at one of a plan's blocks."""

    WAITS_FOR_DEVICE = 0
    STARTS_CALL = 1
    WAITS_FOR_CALL = 2


@dataclass(frozen=True)
class MatchedCalls:
    """A rank's calls, and what matching them with the other ranks' has shown."""

    calls: Calls
    transfer_ns: Nanoseconds  # all of the call, where it has no match
    waits_for_others: Mask  # a small message is sent without waiting for its receiver
    # A pair for each meeting that a call takes part in. Meetings are numbered across the job.
    attending_call: Indexes
    attended_meeting: Ints


@dataclass(frozen=True)
class RankSteps:
    plan: Plan  # its collectives take their transfer only, and its blocks include the stops for those on the host
    window: slice  # of the rank plan's work
    matched: MatchedCalls
    call_of_work: dict[int, int]  # for the work that meets other ranks
    stop: Ints  # for each block
    call_of_block: Indexes


def plan_rank_steps(rank: RankPlan, matched: MatchedCalls, steps: range) -> RankSteps:
    """`steps` are among those of the rank's plan."""
    calls = matched.calls
    plan, window = _cut(rank.plan, steps)
    in_steps = (calls.step >= steps.start) & (calls.step < steps.stop)

    attending = np.unique(matched.attending_call)
    on_device = attending[in_steps[attending] & (calls.work[attending] >= 0)]
    pieces = calls.work[on_device] - plan.first_work
    duration_ns = plan.work.duration_ns.copy()
    duration_ns[pieces] = np.minimum(duration_ns[pieces], matched.transfer_ns[on_device])

    kept = np.tile(in_steps[rank.host_calls], 2)
    own_blocks = len(plan.blocks.target)
    stop = np.repeat(list(Stop), [own_blocks, kept.sum() // 2, kept.sum() // 2])
    call_of_block = np.append(np.full(own_blocks, -1), np.tile(rank.host_calls, 2)[kept])
    blocks = _with_marks(plan.blocks, _take(plan.marks, kept))
    in_time = np.argsort(_wall_ns(blocks.host_elapsed_ns), kind="stable")
    blocks = _take(blocks, in_time)

    work = replace(plan.work, duration_ns=duration_ns)
    order = order_turns(work.stream, work.dependency, blocks.target, blocks.launched_before, alone=pieces)
    return RankSteps(
        plan=replace(plan, work=work, blocks=blocks, order=order, marks=_take(plan.marks, NO_MARKS)),
        window=window,
        matched=matched,
        call_of_work=dict(zip(pieces.tolist(), on_device.tolist(), strict=True)),
        stop=stop[in_time],
        call_of_block=call_of_block[in_time],
    )


def _take(record: Record, which: Any) -> Record:
    """Some entries of a record of columns."""
    columns = fields(record)  # type: ignore[arg-type]
    return type(record)(*(getattr(record, column.name)[..., which] for column in columns))


def _wall_ns(host_elapsed_ns: Floats) -> Floats:
    return host_elapsed_ns.sum(axis=0)


def _with_marks(blocks: PlannedBlocks, marks: Moments) -> PlannedBlocks:
    """The marks become blocks that no scenario removes, so that pricing the plan tells when the host gets there."""
    count = len(marks.launched_before)
    added = {column.name: np.zeros(count, getattr(blocks, column.name).dtype) for column in fields(blocks)}
    added |= {"launched_before": marks.launched_before, "host_elapsed_ns": marks.host_elapsed_ns}
    return PlannedBlocks(**{name: np.append(getattr(blocks, name), more, axis=-1) for name, more in added.items()})


def _cut(plan: Plan, steps: range) -> tuple[Plan, slice]:
    """The plan of fewer steps, whose order is still to be made anew, and where its work was."""
    if len(steps) == plan.steps:
        return plan, slice(None)
    edges = _take(plan.step_edges, slice(steps.start - plan.first_step, steps.stop - plan.first_step + 1))
    first, stop = int(edges.launched_before[0]), int(edges.launched_before[-1])
    begin_ns, finish_ns = edges.host_elapsed_ns[:, :1], edges.host_elapsed_ns[:, -1:]

    def rebased(record: Any) -> Any:
        return replace(
            record,
            launched_before=np.clip(record.launched_before, first, stop) - first,
            host_elapsed_ns=np.clip(record.host_elapsed_ns, begin_ns, finish_ns) - begin_ns,
        )

    work = _take(plan.work, slice(first, stop))
    work = replace(
        work, dependency=np.maximum(work.dependency - first, -1), host_elapsed_ns=work.host_elapsed_ns - begin_ns
    )
    in_steps = _wall_ns(plan.blocks.host_elapsed_ns) <= _wall_ns(finish_ns)
    blocks = rebased(_take(plan.blocks, in_steps & (plan.blocks.target >= first) & (plan.blocks.target < stop)))
    cut = replace(
        plan,
        steps=len(steps),
        first_step=steps.start,
        first_work=plan.first_work + first,
        work=work,
        blocks=replace(blocks, target=blocks.target - first),
        host_total_ns=(finish_ns - begin_ns)[:, 0],
        step_edges=rebased(edges),
        marks=rebased(plan.marks),
    )
    return cut, slice(first, stop)
