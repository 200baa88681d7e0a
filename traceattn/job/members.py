"""All that a worker sends back of one rank in one file: figures and a plan of the step, never the events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traceattn.explain.settings import Settings
from traceattn.explain.study import Study
from traceattn.job.rank_summary import summarise_rank
from traceattn.kineto.events import Floats, Ints, Kind
from traceattn.kineto.locations import file_name
from traceattn.kineto.reader import Trace
from traceattn.replay.joint.rank_plan import RankPlan, plan_rank
from traceattn.results.job import Rank
from traceattn.timeline.collectives import Calls, find_calls, step_numbers
from traceattn.timeline.intervals import total_by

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
    began_ns: int  # on its own host's clock
    summary: Rank
    steps: Steps
    calls: Calls
    plan: RankPlan | None


def members_of(location: str, parts: Sequence[Trace], settings: Settings) -> list[Member]:
    return [_member(location, number, Study(part, settings)) for number, part in enumerate(parts)]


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
