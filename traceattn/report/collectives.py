"""A step's time in communication, and the table of collectives of one rank or of many."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
from msgspec import Struct

from traceattn.replay.job import Collective, CollectiveLimit, Communication
from traceattn.replay.study import Study
from traceattn.timeline.categories import Category
from traceattn.timeline.collective_names import COPY, POINT_TO_POINT
from traceattn.timeline.collectives import Calls, find_calls
from traceattn.timeline.intervals import Intervals
from traceattn.trace.events import Floats, Ints, Mask, Nanoseconds

# A call costs some 20 µs however small it is, and in that time a link between GPUs moves megabytes.
SMALL_MESSAGE_BYTES = 1 << 20
SLOW_LINK_GB_PER_S = 10  # less than a 100 Gb/s network, or PCIe 3 with 16 lanes, gives large messages
LATE_RANK_SHARE = 0.6  # of a collective's waiting, for one rank to be named
NOTABLE_WAITING_SHARE = 0.1  # of its transfer; less is only jitter
MAX_SIZES = 16  # a collective with more sizes than this varies from call to call, and gets one row


class TimedCalls(Struct, frozen=True):
    """One rank's calls in some steps, with an entry for each."""

    rank: int
    steps: int
    calls: Calls
    transfer_ns: Nanoseconds
    caused_ns: Floats  # the waiting of other ranks for it
    members: Ints  # how many ranks were seen to take part; 0 if it has no match
    has_all_members: Mask


def calls_alone(calls: Calls, steps: int) -> TimedCalls:
    """With no other rank to go by, all of a call's time counts as transfer."""
    is_alone = np.array([message.group_size == 1 for message in calls.messages], bool)[calls.message]
    return TimedCalls(0, steps, calls, calls.duration_ns, np.zeros(len(calls)), np.zeros(len(calls), int), is_alone)


_RowKey = tuple[str, int | None, str | None, int | None]  # name, group size, dtype and bytes
_VARIOUS_SIZES = -1


@dataclass
class _Totals:
    calls: int = 0
    size_bytes: int = 0
    transfer_ns: float = 0
    waiting_ns: float = 0
    is_matched: bool = False
    is_upper_bound: bool = False
    caused_ns: Counter[int] = field(default_factory=Counter)  # by rank


def collective_rows(timed: Sequence[TimedCalls]) -> tuple[Collective, ...]:
    """The longest first."""
    sizes = defaultdict(set)
    for message in {message for one in timed for message in one.calls.messages}:
        sizes[message.name, message.group_size, message.dtype].add(message.size_bytes)
    rows: defaultdict[_RowKey, _Totals] = defaultdict(_Totals)
    for one in timed:
        waiting_ns = one.calls.duration_ns - one.transfer_ns
        for message, index in one.calls.by_message():
            members, is_whole = int(one.members[index].max()), bool(one.has_all_members[index].all())
            group_size = message.group_size or (members if is_whole and members else None)
            varies = len(sizes[message.name, message.group_size, message.dtype]) > MAX_SIZES
            varies &= message.size_bytes is not None
            totals = rows[message.name, group_size, message.dtype, _VARIOUS_SIZES if varies else message.size_bytes]
            totals.calls += len(index)
            if message.size_bytes is not None:
                totals.size_bytes += message.size_bytes * len(index)
            totals.transfer_ns += float(one.transfer_ns[index].sum())
            totals.waiting_ns += float(waiting_ns[index].sum())
            totals.is_matched |= members > 0 or is_whole or message.name == COPY
            totals.is_upper_bound |= not is_whole and message.name != COPY
            totals.caused_ns[one.rank] += int(one.caused_ns[index].sum())
    steps = sum(one.steps for one in timed)
    longest_first = sorted(rows.items(), key=lambda row: (-row[1].transfer_ns - row[1].waiting_ns, str(row[0])))
    return tuple(_row(key, totals, steps) for key, totals in longest_first)


def _row(key: _RowKey, totals: _Totals, steps: int) -> Collective:
    name, group_size, dtype, size_key = key
    size_bytes = None if size_key is None else round(totals.size_bytes / totals.calls)
    factor = _bus_factor(name, group_size)
    bus_gb_per_s = None
    if totals.size_bytes and factor and totals.transfer_ns:
        bus_gb_per_s = totals.size_bytes * factor / totals.transfer_ns
    ((worst_rank, worst_ns),) = totals.caused_ns.most_common(1)
    has_late_rank = totals.waiting_ns > NOTABLE_WAITING_SHARE * totals.transfer_ns
    has_late_rank &= worst_ns > LATE_RANK_SHARE * totals.caused_ns.total()
    return Collective(
        name=name,
        group_size=group_size,
        dtype=dtype,
        count=totals.calls / steps,
        bytes=size_bytes,
        transfer_ms=totals.transfer_ns / steps / 1e6,
        waiting_ms=totals.waiting_ns / steps / 1e6 if totals.is_matched else None,
        bus_gb_per_s=bus_gb_per_s,
        transfer_is_upper_bound=totals.is_upper_bound,
        late_rank=worst_rank if has_late_rank else None,
        limit=_limit(totals, size_bytes, bus_gb_per_s),
    )


def _bus_factor(name: str, group_size: int | None) -> float | None:
    """How many times its bytes a collective sends over each rank's link, as nccl-tests counts it."""
    if name in (COPY, "broadcast", "reduce", *POINT_TO_POINT):
        return 1.0
    if not group_size:
        return None
    to_others = (group_size - 1) / group_size
    if name == "all_reduce":
        return 2 * to_others
    return to_others if name in ("all_gather", "reduce_scatter", "all_to_all") else None


def _limit(totals: _Totals, size_bytes: int | None, bus_gb_per_s: float | None) -> CollectiveLimit | None:
    if totals.waiting_ns > totals.transfer_ns:
        return "waiting"
    # What seems a slow transfer may be waiting for a rank that is missing.
    if totals.is_upper_bound or size_bytes is None:
        return None
    if size_bytes < SMALL_MESSAGE_BYTES:
        return "small-messages"
    if bus_gb_per_s is None:
        return None
    return "slow-link" if bus_gb_per_s < SLOW_LINK_GB_PER_S else "bandwidth"


def collectives(study: Study) -> tuple[Collective, ...]:
    """The job's, or else those of this rank alone."""
    if study.job and study.job.collectives is not None:
        return study.job.collectives
    return collective_rows([calls_alone(find_calls(study.timeline), study.timeline.steps)])


def communication(study: Study, rows: Sequence[Collective] = ()) -> Communication:
    """Exposed is what the step waits for: collectives with nothing beside them, and the device idle for other ranks."""
    timeline = study.timeline
    kernels = timeline.work.take(study.category == Category.COMMUNICATION)
    active = Intervals.union(kernels.start_ns, kernels.end_ns) | study.host.collectives
    active_ms = timeline.per_step_ms(active.overlap(timeline.step_start_ns, timeline.step_end_ns).sum())
    exposed_ms = study.budget_ms["communication"] + study.budget_ms["wait_communication"]
    return with_split(Communication(exposed_ms=exposed_ms, overlapped_ms=max(active_ms - exposed_ms, 0.0)), rows)


def with_split(times: Communication, rows: Sequence[Collective]) -> Communication:
    """With the transfer and the waiting of these collectives."""
    waiting_ms = [row.waiting_ms for row in rows if row.waiting_ms is not None]
    # A copy waits for nobody, which says nothing of the collectives that could not be matched.
    is_known = any(row.waiting_ms is not None and row.name != COPY for row in rows) or len(waiting_ms) == len(rows)
    return msgspec.structs.replace(
        times,
        transfer_ms=sum(row.transfer_ms for row in rows) if rows else None,
        waiting_ms=sum(waiting_ms) if waiting_ms and is_known else None,
    )
