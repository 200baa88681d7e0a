"""Which files and parts of files are the ranks and cycles of one job."""

import re
from collections import defaultdict
from collections.abc import Sequence

from traceattn.errors import TraceError
from traceattn.job.members import Member
from traceattn.trace.locations import file_name, without_compression

_CYCLE_FOLDER = re.compile(r"(?i)(iteration|iter|step|cycle)[-_]?\d+(?=[/\\])")  # torchtitan's is iteration_N

Ranks = dict[int, list[Member]]  # each rank's profiling cycles, both in order


def without_front_ends(members: Sequence[Member]) -> tuple[list[Member], list[Member]]:
    """The members that are ranks, and those that are not: a server's front end records its CPU beside its workers."""
    on_devices = {member.stated_rank for member in members if member.has_device}

    def is_front_end(member: Member) -> bool:
        has_own_rank = member.stated_rank is not None and member.stated_rank not in on_devices
        return bool(on_devices) and not member.has_device and not has_own_rank

    return [one for one in members if not is_front_end(one)], [one for one in members if is_front_end(one)]


def group_by_rank(members: Sequence[Member]) -> Ranks:
    """Files of unrelated runs are refused: their mean would describe nothing."""
    patterns = {re.sub(r"\d+", "", _bare_name(member)): member for member in members}
    stated = all(member.stated_rank is not None for member in members)
    # Hosts differ in TensorBoard's file names, so there the names prove nothing.
    if len(patterns) > 1 and not stated and not all(".pt.trace" in pattern for pattern in patterns):
        raise _unrelated(*list(patterns.values())[:2])
    by_rank: defaultdict[int, list[Member]] = defaultdict(list)
    counted = {worker: number for number, worker in enumerate(dict.fromkeys(map(_worker, members)))}
    for member in members:
        by_rank[member.stated_rank if stated and member.stated_rank is not None else counted[_worker(member)]].append(
            member
        )
    for first, *others in by_rank.values():
        if stranger := next((other for other in others if _worker(other) != _worker(first)), None):
            raise _unrelated(first, stranger)
    return {rank: sorted(by_rank[rank], key=lambda cycle: cycle.began_ns) for rank in sorted(by_rank)}


def _bare_name(member: Member) -> str:
    return without_compression(file_name(member.location))


def _worker(member: Member) -> tuple[str, str, str]:
    """What the cycles of one process share: its id, and its folder and file name but for the cycle's number."""
    name = _bare_name(member)
    folder = _CYCLE_FOLDER.sub("", member.location.removesuffix(file_name(member.location)))
    if member.stated_rank is not None or re.search(r"(?i)\.pt\.trace|step|cycle|iter", name):
        name = re.sub(r"\d+(?=\D*$)", "", name)
    return member.process, folder, name


def _unrelated(first: Member, second: Member) -> TraceError:
    return TraceError(
        f"{first.location} and {second.location} are separate runs, not ranks or cycles of one job. Name one trace, "
        "or use `compare` for two."
    )
