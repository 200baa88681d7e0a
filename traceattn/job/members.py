"""All that a worker sends back of one rank in one file: figures and a plan of the step, never the events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from traceattn.replay.job import Communication, Rank
from traceattn.replay.joint.rank_steps import RankPlan, plan_rank
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.report.collectives import communication
from traceattn.timeline.collectives import Calls, find_calls, step_numbers
from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Floats, Ints, Kind
from traceattn.trace.locations import file_name
from traceattn.trace.reader import Trace
from traceattn.waits.parts import PARTS


def summarise_rank(study: Study) -> Rank:
    """Its number is given later, when all the files have been seen."""
    timeline = study.timeline
    unknown = not len(timeline.work) or (not study.attention.kinds and study.unresolved.any())
    return Rank(
        rank=0,
        steps=timeline.steps,
        step_ms=study.traced.ms,
        true_step_ms=study.step.ms if study.step.is_true else None,
        device_busy_ms=study.busy_ms if timeline.mode == "device" else None,
        attention_ms=None
        if unknown
        else timeline.per_step_ms(timeline.work.duration_ns[study.attention.work_call >= 0].sum()),
        communication=communication(study),
        budget_ms=study.budget_ms,
        bound=study.bound,
        backends=tuple(sorted({kind.backend for kind in study.attention.kinds})),
        complete=not study.is_incomplete,
    )


def merge_cycles(cycles: Sequence[Rank]) -> Rank:
    """One rank's profiling cycles, weighted by their steps."""
    weights = [cycle.steps for cycle in cycles]

    def mean(values: list[float]) -> float:
        return float(np.average(values, weights=weights))

    def mean_if_known(name: str) -> float | None:
        values = [getattr(cycle, name) for cycle in cycles]
        return None if None in values else mean(values)

    return msgspec.structs.replace(
        cycles[0],
        steps=sum(weights),
        **{name: mean_if_known(name) for name in ("step_ms", "true_step_ms", "device_busy_ms", "attention_ms")},
        communication=Communication(
            exposed_ms=mean([cycle.communication.exposed_ms for cycle in cycles]),
            overlapped_ms=mean([cycle.communication.overlapped_ms for cycle in cycles]),
        ),
        budget_ms={part: mean([cycle.budget_ms[part] for cycle in cycles]) for part in PARTS},
        bound=cycles[0].bound if len({cycle.bound for cycle in cycles}) == 1 else "unknown",
        backends=tuple(sorted({name for cycle in cycles for name in cycle.backends})),
        complete=all(cycle.complete for cycle in cycles),
    )


_RANK_IN_NAME = re.compile(r"(?i)rank[-_ ]?(\d{1,6})")


@dataclass(frozen=True)
class Steps:
    """One entry, or column, for each traced step."""

    number: Ints  # the profiler's, or else counted from the start of the recording
    budget_ms: Floats  # a row for each of PARTS
    stall_ms: Floats  # of the waiting for the host, that for long stretches of its work


@dataclass(frozen=True)
class Member:
    """One profiling cycle of one rank."""

    location: str
    part: int  # of those that the file splits into
    stated_rank: int | None
    world_size: int | None
    process: str
    has_device: bool
    events: int
    began_ns: int  # on its own host's clock
    summary: Rank
    steps: Steps
    calls: Calls
    plan: RankPlan | None


def members_of(location: str, parts: Sequence[Trace], settings: Settings) -> list[Member]:
    members = [_member(location, number, Study(part, settings)) for number, part in enumerate(parts)]
    if len(parts) > 1 and parts[0].header.is_nsight:
        # An export holds the processes of one machine and not their ranks, so those are counted across the files.
        return [replace(member, stated_rank=None) for member in members]
    return members


def _member(location: str, part: int, study: Study) -> Member:
    timeline, events, header = study.timeline, study.timeline.events, study.timeline.trace.header
    named = _RANK_IN_NAME.search(file_name(location))
    host_rows = np.flatnonzero((events.kind == Kind.OP) | (events.kind == Kind.RUNTIME))[:1]
    calls = find_calls(timeline)
    plan = None
    if len(calls) and not study.is_incomplete:
        plan = plan_rank(timeline, study.host, study.category, study.attention, calls, study.plan)
    return Member(
        location=location,
        part=part,
        stated_rank=header.rank if header.rank is not None else int(named[1]) if named else None,
        world_size=header.world_size,
        process="".join(events.lanes[lane][0] for lane in events.lane[host_rows]) + f"/{part}",
        has_device=timeline.mode != "cpu",
        events=len(events),
        began_ns=header.base_time_ns + int(timeline.step_start_ns[0]),
        summary=summarise_rank(study),
        steps=_steps(study),
        calls=calls,
        plan=plan,
    )


def _steps(study: Study) -> Steps:
    timeline, idle = study.timeline, study.idle
    numbers = step_numbers(timeline)
    return Steps(
        number=timeline.recorded_step if numbers is None else numbers,
        budget_ms=study.budget_ns / 1e6,
        stall_ms=total_by(idle.step, idle.stalled_ns, timeline.steps) / 1e6,
    )


def renumbered(member: Member, shift: int) -> Member:
    return replace(member, steps=replace(member.steps, number=member.steps.number + shift))
