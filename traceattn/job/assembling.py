"""From the members of a job to the study of one rank that knows of all the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from traceattn.job.cycles import Cycle, match_cycles
from traceattn.job.joining import Joined, focused_predictor, join_ranks
from traceattn.job.matching import MismatchError
from traceattn.job.members import Member, merge_cycles
from traceattn.job.ranks import Ranks, group_by_rank, without_front_ends
from traceattn.job.stragglers import find_straggler, shared_steps
from traceattn.replay.job import Job, Rank
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.report.collectives import collective_rows, with_split
from traceattn.trace.locations import file_name
from traceattn.trace.reader import Trace, join_cycles


@dataclass(frozen=True)
class StudiedJob:
    study: Study  # of the straggler, or else of the first complete rank
    files: list[tuple[int, str]]  # each rank with the location of each of its cycles


def study_job(
    members: Sequence[Member], unreadable: Sequence[str], read: Callable[[Member], Trace], settings: Settings
) -> StudiedJob:
    """Only the rank in focus is `read` again and kept whole."""
    members, front_ends = without_front_ends(members)
    by_rank = group_by_rank(members)
    ranks = [
        msgspec.structs.replace(merge_cycles([cycle.summary for cycle in cycles]), rank=rank)
        for rank, cycles in by_rank.items()
    ]
    job = Job(tuple(ranks), tuple(unreadable), tuple(file_name(member.location) for member in front_ends))
    job, joined = _match(job, by_rank)
    focus = job.straggler.ranks[0] if job.straggler else max(ranks, key=lambda rank: rank.complete).rank

    study = Study(_joined([read(member) for member in by_rank[focus]], focus), settings)
    if joined and study.timeline.mode == "cpu":
        job = replace(job, is_replayed=True, replay_on_cpu=joined.replay.as_traced_ms)
    elif joined and (predictor := focused_predictor(joined, study, has_all_ranks=job.has_all_ranks)):
        job, study.predictor = replace(job, is_replayed=True), predictor
    study.job = job if len(ranks) > 1 or unreadable else replace(job, ranks=())
    return StudiedJob(study, [(rank, member.location) for rank, cycles in by_rank.items() for member in cycles])


def _match(job: Job, by_rank: Ranks) -> tuple[Job, Joined | None]:
    """The job with all that its collectives show. If they do not match, it only learns why."""
    complete = {rank.rank: by_rank[rank.rank] for rank in job.ranks if rank.complete}
    members = [member for cycles in by_rank.values() for member in cycles]
    if len(complete) < 2 or not any(len(member.calls) for member in members):
        return job, None
    world_size = max([len(by_rank) + len(job.unreadable), *(one.world_size for one in members if one.world_size)])
    try:
        cycles = match_cycles(complete, world_size)
        joined = join_ranks(cycles)
    except MismatchError as error:
        return replace(job, mismatch=str(error)), None
    steps = shared_steps(cycles)
    waiting_ms = dict(zip(steps.ranks, steps.waiting_ms.tolist(), strict=True))
    collectives = collective_rows([rank.timed for cycle in cycles for rank in cycle.ranks.values()])
    matched = replace(
        job,
        ranks=tuple(_with_waiting(one, cycles, waiting_ms[one.rank]) if one.complete else one for one in job.ranks),
        collectives=collectives,
        straggler=find_straggler(steps),
        unmatched=tuple(dict.fromkeys(why for cycle in cycles for why in cycle.unmatched)),
        has_all_ranks=not any(row.transfer_is_upper_bound for row in collectives),
    )
    return replace(matched, replay_misfit=joined.misfit if joined else None), joined


def _with_waiting(rank: Rank, cycles: Sequence[Cycle], waiting_ms: list[float]) -> Rank:
    communication = with_split(rank.communication, collective_rows([cycle.ranks[rank.rank].timed for cycle in cycles]))
    by_step_ms = () if communication.waiting_ms is None else tuple(waiting_ms)
    return msgspec.structs.replace(rank, communication=communication, waiting_by_step_ms=by_step_ms)


def _joined(cycles: Sequence[Trace], rank: int) -> Trace:
    """One rank's cycles as one trace. The lengths of packed sequences, and block masks, differ between cycles."""
    trace = join_cycles(list(cycles)) if len(cycles) > 1 else cycles[0]
    recording, recordings = trace.header.recording, [cycle.header.recording for cycle in cycles]
    if recording:
        known = [one for one in recordings if one] if all(recordings) else []
        recording = msgspec.structs.replace(
            recording,
            varlen=tuple(dict.fromkeys(call for one in known for call in one.varlen)),
            flex=tuple(dict.fromkeys(call for one in known for call in one.flex)),
        )
    return replace(trace, header=replace(trace.header, rank=rank, recording=recording))
