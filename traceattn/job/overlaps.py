"""Pairing sends with receives where one kernel holds several messages, as in 1F1B and interleaved pipelines.

Such a kernel ends with its last message, so it need not end with any one partner:

    stage 0   [ send ]                          The kernel of stage 1 holds a receive and a send. It meets both
    stage 1   [ ..................... ]         neighbours, and ends a transfer after stage 2 has arrived.
    stage 2                    [ recv ]

On a common clock, a call's partner is the neighbour's call that ends with it, or else one that is still running then.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from traceattn.job.clocks import ODD_SHARE, Times, nearest
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds

# Chosen, not measured.
TOGETHER_NS = 20_000  # the two ends of a message finish this close: a few times the latency between two GPUs
LEAST_TOGETHER_SHARE = 0.25  # of the calls; with fewer, their overlapping may be chance
MAX_OFFSETS_TRIED = 64  # a stage's first message to the next is among that stage's first few calls


class Overlaps(NamedTuple):
    pairs: Indexes  # a column for each two calls that wait for one another
    calls: Indexes  # those that are in a pair
    last_to_arrive: Indexes  # for each of them: itself or one of its partners
    transfer_ns: Nanoseconds  # from that arrival to its end

    def unexplained_ns(self, times: Times, every_call: Indexes) -> int:
        """The time in calls that is not waiting for a partner."""
        return int(times.duration_ns(every_call).sum() - (times.duration_ns(self.calls) - self.transfer_ns).sum())


class _Candidates(NamedTuple):
    """Calls, each with a neighbour's call that was running when it ended."""

    call: Indexes
    partner: Indexes
    ends_together: Mask


def pair_by_overlap(
    times: Times, members: Sequence[Indexes], stride: int, shared: Indexes | None, *, wraps: bool
) -> Overlaps | None:
    """Each rank's neighbours are `stride` ranks away, and if it `wraps` the last stage is a neighbour of the first.

    `shared` has a row for each rank, with its calls of the collectives that all of them end together.
    """
    members = [own[np.argsort(times.end_ns[own], kind="stable")] for own in members]
    least_transfer_ns = int(np.quantile(times.duration_ns(np.concatenate(members)), ODD_SHARE))
    tolerance_ns = TOGETHER_NS
    if shared is None:
        offsets_ns = _chained_offsets_ns(times, members, stride, least_transfer_ns)
    else:
        apart_ns = times.end_ns[shared[0]] - times.end_ns[shared]
        offsets_ns = np.sort(apart_ns, axis=1)[:, shared.shape[1] // 2]
        tolerance_ns += int(np.median(np.abs(apart_ns - offsets_ns[:, None]), axis=1).max())
    aligned = times.shifted(members, offsets_ns)
    neighbours = [(members[rank - stride], members[rank]) for rank in range(0 if wraps else stride, len(members))]
    candidates = _candidates(aligned, neighbours, tolerance_ns, least_transfer_ns)
    found, every_call = _choose(aligned, candidates), np.concatenate(members)
    # A buffered message needs no partner to be there, but then neither of its ends waits.
    bare_ns = least_transfer_ns * len(every_call)
    waiting_ns = times.duration_ns(every_call).sum() - bare_ns
    is_explained = found.unexplained_ns(times, every_call) - bare_ns <= ODD_SHARE * waiting_ns
    together = np.unique(candidates.call[candidates.ends_together])
    return found if is_explained and len(together) >= LEAST_TOGETHER_SHARE * len(every_call) else None


def _candidates(
    times: Times, neighbours: Sequence[tuple[Indexes, Indexes]], tolerance_ns: int, least_transfer_ns: int
) -> _Candidates:
    found = []
    for own, others in (ends for pair in neighbours for ends in (pair, pair[::-1])):
        end_ns, other_end_ns = times.end_ns[own], times.end_ns[others]
        closest = nearest(other_end_ns, end_ns)
        ends_together = np.abs(other_end_ns[closest] - end_ns) <= tolerance_ns
        next_to_end = np.minimum(np.searchsorted(other_end_ns, end_ns), len(others) - 1)
        partner = others[np.where(ends_together, closest, next_to_end)]
        overlap_ns = np.minimum(end_ns, times.end_ns[partner]) - np.maximum(
            times.start_ns[own], times.start_ns[partner]
        )
        was_running = ends_together | (times.end_ns[partner] > end_ns)
        kept = was_running & (2 * overlap_ns > least_transfer_ns) & (times.step[own] == times.step[partner])
        found.append((own[kept], partner[kept], ends_together[kept]))
    return _Candidates(*map(np.concatenate, zip(*found, strict=True)))


def _choose(times: Times, candidates: _Candidates) -> Overlaps:
    """A call that ends with a partner is explained by it. Any other waited for the neighbour that came last, or, if it
    came last itself, may have met either."""
    call, partner, ends_together = candidates
    start_ns = times.start_ns
    last_arrival_ns = start_ns.copy()
    np.maximum.at(last_arrival_ns, call, start_ns[partner])
    may_be_awaited = (start_ns[partner] == last_arrival_ns[call]) | (start_ns[call] == last_arrival_ns[call])
    kept = ends_together | (may_be_awaited & ~np.isin(call, call[ends_together]))
    pairs = np.unique(np.sort([call[kept], partner[kept]], axis=0), axis=1)

    # Each call with itself and with each of its partners, the latest arrival first.
    call, arriving = np.hstack([pairs, pairs[::-1], [pairs.ravel()] * 2])
    latest_first = np.lexsort((-start_ns[arriving], call))
    calls, first = np.unique(call[latest_first], return_index=True)
    last_to_arrive = arriving[latest_first[first]]
    return Overlaps(pairs, calls, last_to_arrive, times.end_ns[calls] - start_ns[last_to_arrive])


def _chained_offsets_ns(times: Times, members: Sequence[Indexes], stride: int, least_transfer_ns: int) -> Ints:
    """What to add to each rank's clock, found from one stage to the next.

    A stage's first call receives from the stage before. It ends with one of that stage's calls, or a transfer after one
    has started. The offset that explains the most calls is taken, as a schedule repeats and a wrong one fits some.
    """
    offsets_ns = np.zeros(len(members), np.int64)
    for rank in range(stride, len(members)):
        before, own = members[rank - stride], members[rank]
        senders = before[times.step[before] == times.step[own[0]]][:MAX_OFFSETS_TRIED]
        moments_ns = np.append(times.end_ns[senders], times.start_ns[senders] + least_transfer_ns)
        both = times.take(np.append(before, own))
        neighbours = np.arange(len(before)), len(before) + np.arange(len(own))
        fits = {
            offset_ns: _explained(both.shifted(neighbours[1:], np.array([offset_ns])), neighbours, least_transfer_ns)
            for offset_ns in (moments_ns - times.end_ns[own[0]]).tolist()
        }
        offsets_ns[rank] = offsets_ns[rank - stride] + max(fits, key=fits.__getitem__, default=0)
    return offsets_ns


def _explained(times: Times, neighbours: tuple[Indexes, Indexes], least_transfer_ns: int) -> tuple[int, int]:
    """How many calls end a transfer after the neighbour's arrival or together with its call, and their time."""
    call, partner, ends_together = _candidates(times, [neighbours], TOGETHER_NS, least_transfer_ns)
    transfer_ns = times.end_ns[call] - np.maximum(times.start_ns[call], times.start_ns[partner])
    is_one_transfer = transfer_ns <= least_transfer_ns + TOGETHER_NS
    is_evidence = ends_together | (times.start_ns[partner] > times.start_ns[call])
    explained = call[is_one_transfer & is_evidence]
    return len(explained), int(times.duration_ns(explained).sum())
