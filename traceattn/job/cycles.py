"""One profiling cycle of the whole job: the steps that all ranks recorded, with each call split into its parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from traceattn.job.matching import Meetings, MismatchError, match_calls
from traceattn.job.members import Member, renumbered
from traceattn.job.ranks import Ranks
from traceattn.replay.joint.rank_steps import MatchedCalls
from traceattn.report.collectives import TimedCalls
from traceattn.timeline.collective_names import ALL_WAIT, POINT_TO_POINT, RECEIVE, SEND_RECEIVE, UNNAMED
from traceattn.timeline.collectives import NO_ID, Calls, Message
from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Floats, Indexes, Ints, Mask, Nanoseconds

# NCCL's default buffer for each peer (NCCL_BUFFSIZE). What fits can be sent before its receiver is there.
BUFFERED_BYTES = 4 << 20
VISIBLE_WAIT_NS = 50_000  # several times the latency of a small message between GPUs


@dataclass(frozen=True)
class RankCycle:
    member: Member
    steps: Indexes  # which of the member's steps all ranks recorded
    timed: TimedCalls  # the calls of those steps
    matched: MatchedCalls  # all of the member's calls


@dataclass(frozen=True)
class Cycle:
    ranks: dict[int, RankCycle]
    unmatched: tuple[str, ...]


def match_cycles(ranks: Ranks, world_size: int | None) -> list[Cycle]:
    """Raises `MismatchError` if the ranks' collectives contradict one another."""
    if len({len(cycles) for cycles in ranks.values()}) == 1:
        together = [dict(zip(ranks, members, strict=True)) for members in zip(*ranks.values(), strict=True)]
    else:
        by_start = {rank: {int(one.steps.number[0]): one for one in cycles} for rank, cycles in ranks.items()}
        shared = set.intersection(*map(set, by_start.values()))
        together = [{rank: by_start[rank][start] for rank in ranks} for start in sorted(shared)]
    if not together:
        raise MismatchError("they recorded different steps")
    return [_match_cycle(_numbered_alike(members), world_size) for members in together]


def _numbered_alike(members: Mapping[int, Member]) -> dict[int, Member]:
    """Where collectives have ids, those say which steps are the same, however each rank counted them."""
    step_of_id: dict[tuple[str | None, int], int] = {}
    alike = {}
    for rank, member in members.items():
        calls = member.calls
        own = {
            (message.group, shared_id): step
            for message, index in calls.by_message()
            if message.name not in POINT_TO_POINT
            for shared_id, step in zip(
                calls.shared_id[index].tolist(), member.steps.number[calls.step[index]].tolist(), strict=True
            )
            if shared_id != NO_ID
        }
        shift = next((step_of_id[key] - step for key, step in own.items() if key in step_of_id), 0)
        step_of_id.update((key, step + shift) for key, step in own.items())
        alike[rank] = renumbered(member, shift)
    return alike


def _match_cycle(members: Mapping[int, Member], world_size: int | None) -> Cycle:
    shared = reduce(np.intersect1d, (member.steps.number for member in members.values()))
    if not len(shared):
        raise MismatchError("they recorded different steps")
    steps = {rank: np.flatnonzero(np.isin(member.steps.number, shared)) for rank, member in members.items()}
    if len(set(map(len, steps.values()))) > 1:
        raise MismatchError("they recorded different steps")
    used = {rank: np.flatnonzero(np.isin(member.calls.step, steps[rank])) for rank, member in members.items()}
    calls = {rank: member.calls.take(used[rank]) for rank, member in members.items()}
    _require_calls_on_all(calls)
    step = np.concatenate([members[rank].steps.number[own.step] for rank, own in calls.items()])
    meetings = match_calls(calls, step, world_size)
    transfer_ns, caused_ns = _split(np.concatenate([own.duration_ns for own in calls.values()]), meetings)

    by_call = np.argsort(meetings.attending_call, kind="stable")
    attending_call, attended_meeting = meetings.attending_call[by_call], meetings.attended_meeting[by_call]
    ranks, first = {}, 0
    for rank, member in members.items():
        own = slice(first, first + len(calls[rank]))
        timed = TimedCalls(
            rank=rank,
            steps=len(steps[rank]),
            calls=calls[rank],
            transfer_ns=transfer_ns[own],
            caused_ns=caused_ns[own],
            members=meetings.members[own],
            has_all_members=meetings.has_all_members[own],
        )
        attendance = slice(*np.searchsorted(attending_call, [own.start, own.stop]))
        attending = used[rank][attending_call[attendance] - first]
        matched = _for_replay(member.calls, used[rank], timed.transfer_ns, attending, attended_meeting[attendance])
        ranks[rank], first = RankCycle(member, steps[rank], timed, matched), own.stop
    return Cycle(ranks, meetings.unmatched)


def _require_calls_on_all(calls: Mapping[int, Calls]) -> None:
    without = [rank for rank, own in calls.items() if not len(own)]
    if 0 < len(without) < len(calls):
        raise MismatchError(f"rank {without[0]} has none")


def _split(duration_ns: Nanoseconds, meetings: Meetings) -> tuple[Nanoseconds, Floats]:
    """Each call's transfer, and the waiting of others that it caused.

    A collective ends on all members at once, so the one that arrives last spends the least time in it, and that time
    is the transfer. This needs no common clock.
    """
    call = np.flatnonzero(meetings.collective >= 0)
    collective = meetings.collective[call]
    shortest_first = np.lexsort((duration_ns[call], collective))
    last_to_arrive = np.arange(len(duration_ns))
    last_to_arrive[call] = call[shortest_first[np.diff(collective[shortest_first], prepend=-1) != 0]][collective]
    transfer_ns = duration_ns[last_to_arrive]
    for overlaps in meetings.overlaps:
        last_to_arrive[overlaps.calls], transfer_ns[overlaps.calls] = overlaps.last_to_arrive, overlaps.transfer_ns
    return transfer_ns, total_by(last_to_arrive, duration_ns - transfer_ns, len(duration_ns))


def _for_replay(calls: Calls, used: Indexes, transfer_ns: Nanoseconds, attending: Indexes, met: Ints) -> MatchedCalls:
    all_transfer_ns = calls.duration_ns
    all_transfer_ns[used] = transfer_ns
    may_leave_early: Mask = np.array(list(map(_may_leave_early, calls.messages)), bool)[calls.message]
    was_seen_to_wait = calls.duration_ns - all_transfer_ns > np.maximum(all_transfer_ns, VISIBLE_WAIT_NS)
    return MatchedCalls(calls, all_transfer_ns, ~may_leave_early | was_seen_to_wait, attending, met)


def _may_leave_early(message: Message) -> bool:
    """A small send, or one end of a small broadcast or reduce."""
    is_small = message.size_bytes is not None and message.size_bytes <= BUFFERED_BYTES
    return is_small and message.name not in (*ALL_WAIT, RECEIVE, SEND_RECEIVE, UNNAMED)
