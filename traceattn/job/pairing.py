"""Pairing sends with receives where the trace does not name the peer, as with `batch_isend_irecv`.

Two layouts are tried: a ring, in which each call meets both neighbours' calls, and a chain of pipeline stages. The
two ends of a message finish together, which tells the calls for one neighbouring stage from those for the other.
Where neither layout explains the waiting, `overlaps` pairs the calls one by one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from traceattn.job.clocks import ODD_SHARE, Times, can_overlap, nearest, tolerance_ns
from traceattn.job.overlaps import MAX_OFFSETS_TRIED, Overlaps, pair_by_overlap
from traceattn.trace.events import Indexes, Nanoseconds

# A layout that allows more pairs always explains a little more, so it must cut what is unexplained to this share.
BETTER_LAYOUT_SHARE = 0.8


class Layout(NamedTuple):
    """Both have a column for each set of calls."""

    collectives: Indexes  # the calls that make the same transfer: two, or in a ring one of each rank
    pairs: Indexes  # the calls that wait for one another


def pair_by_time(times: Times, members: Sequence[Indexes], shared: Indexes | None) -> Layout | Overlaps | None:
    """`members` has the calls of each rank of a group, in order of rank. None if no layout fits.

    `shared` has a row for each of those ranks, with its calls of the collectives that all of them end together.
    """
    if len(members) < 2:
        return None
    every_call = np.concatenate(members)

    def unexplained_ns(layout: Layout | Overlaps | None) -> float:
        if isinstance(layout, Overlaps):
            return layout.unexplained_ns(times, every_call)
        return math.inf if layout is None else _transfer_ns(times, layout.pairs)

    strides = [stride for stride in range(1, len(members) // 2 + 1) if len(members) % stride == 0]
    layouts: list[Layout | Overlaps | None] = [_ring(times, members)]
    layouts += [_chain(times, members, stride) for stride in strides]
    # Copies of one stage also finish together, but both wait: only its true partner explains a call's length.
    best = min(layouts, key=unexplained_ns)
    if shared is None and best is not None and best is layouts[0]:
        return best  # the clocks would have to be found as those of a pipeline, which a ring is not
    least_possible_ns = times.duration_ns(every_call).min() * len(every_call)
    for wraps in (False, True):
        if BETTER_LAYOUT_SHARE * unexplained_ns(best) <= least_possible_ns:
            break
        found = [pair_by_overlap(times, members, stride, shared, wraps=wraps) for stride in strides]
        if unexplained_ns(rival := min(found, key=unexplained_ns)) < BETTER_LAYOUT_SHARE * unexplained_ns(best):
            best = rival
    return best


def _transfer_ns(times: Times, pairs: Indexes) -> int:
    calls, position = np.unique(pairs.ravel(), return_inverse=True)
    transfer_ns = times.duration_ns(calls)
    np.minimum.at(transfer_ns, position, np.tile(times.duration_ns(pairs).min(axis=0), 2))
    return int(transfer_ns.sum())


def _ring(times: Times, members: Sequence[Indexes]) -> Layout | None:
    following = [*members[1:], members[0]] if len(members) > 2 else members[1:]
    neighbours = list(zip(members, following, strict=False))
    for own, other in neighbours:
        if not np.array_equal(times.step[own], times.step[other]):
            return None
        if not can_overlap(times.spans(own), times.spans(other)):
            return None
    return Layout(np.array(members), np.hstack([np.array(pair) for pair in neighbours]))


def _chain(times: Times, members: Sequence[Indexes], stride: int) -> Layout | None:
    """Each rank's calls that are not for the stage before it must be for the next, which is `stride` ranks on."""
    unpaired, pairs = list(members), []
    for rank in range(len(members)):
        own = unpaired[rank]
        if not len(own):
            continue
        if rank + stride >= len(members) or (partners := _partners(times, own, unpaired[rank + stride])) is None:
            return None
        pairs.append(np.array([own, partners]))
        unpaired[rank + stride] = np.setdiff1d(unpaired[rank + stride], partners)
    return Layout(np.hstack(pairs), np.hstack(pairs))


def _partners(times: Times, own: Indexes, others: Indexes) -> Indexes | None:
    """For each own call, the one among `others` that ends with it, under the clock offset that fits best."""
    if len(others) < len(own):
        return None
    others = others[np.argsort(times.end_ns[others], kind="stable")]
    own_end_ns, other_end_ns = times.end_ns[own], times.end_ns[others]
    first = own[own_end_ns.argmin()]
    first_partners = others[times.step[others] == times.step[first]][:MAX_OFFSETS_TRIED]
    best, least_misfit_ns = None, np.inf
    for offset_ns in (times.end_ns[first_partners] - times.end_ns[first]).tolist():
        apart_ns = other_end_ns[nearest(other_end_ns, own_end_ns + offset_ns)] - own_end_ns
        expected_ns = own_end_ns + np.sort(apart_ns)[len(own) // 2]
        partners = others[nearest(other_end_ns, expected_ns)]
        error_ns = np.abs(times.end_ns[partners] - expected_ns)
        misfit_ns = error_ns.sum() + np.minimum(times.duration_ns(own), times.duration_ns(partners)).sum()
        if misfit_ns < least_misfit_ns and _is_plausible(times, own, partners, error_ns):
            best, least_misfit_ns = partners, misfit_ns
    return best


def _is_plausible(times: Times, own: Indexes, partners: Indexes, error_ns: Nanoseconds) -> bool:
    return (
        np.array_equal(times.step[own], times.step[partners])
        and len(np.unique(partners)) == len(own)
        and float(np.mean(error_ns > tolerance_ns(times.end_ns[own]))) <= ODD_SHARE
    )
