"""Joining device work to the host call that launched it."""

import numpy as np

from traceattn.timeline.collective_names import COLLECTIVE_KERNEL, DEVICE_ANNOTATION
from traceattn.timeline.intervals import pick
from traceattn.trace.events import Events, Indexes, Ints, Kind, Mask, Rows

KERNEL_LAUNCH = r"^(cu|cuda|hip)\w*(Launch\w*Kernel|GraphLaunch)|^ur\w*KernelLaunch|^ze\w*LaunchKernel"


def lookup(keys: Ints, wanted: Ints) -> Indexes:
    """For each wanted key, the first position in `keys` that holds it, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    position = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[position] == wanted, position, -1)


def find_launches(events: Events, work: Ints) -> Rows:
    """The row of each piece of work's launch, or -1. `External id` changed its meaning twice, so it comes second."""
    calls = np.flatnonzero(events.kind == Kind.RUNTIME)
    numbered = calls[events.correlation[calls] != 0]
    launch = pick(numbered, lookup(events.correlation[numbered], events.correlation[work]))
    orphans = np.flatnonzero((events.correlation[work] == 0) & (events.external_id[work] != 0))
    if len(orphans):
        spare = calls[~np.isin(calls, launch) & events.named(calls, KERNEL_LAUNCH + "|Mem(cpy|set)")]
        launch[orphans] = pick(spare, lookup(_nth_of_op(events, spare), _nth_of_op(events, work[orphans])))
    unnumbered = np.flatnonzero((launch < 0) & (events.correlation[work] == 0))
    collectives = unnumbered[events.named(work[unnumbered], COLLECTIVE_KERNEL)]
    if len(collectives):
        collectives = collectives[np.argsort(events.start_ns[work[collectives]], kind="stable")]
        launch[collectives] = _launches_of_collectives(events, work, launch, work[collectives])
    return launch


def _launches_of_collectives(events: Events, work: Rows, launch: Rows, collectives: Rows) -> Rows:
    """ROCm can leave a collective's kernel with no ids at all. `collectives` are those, in order of start.

    They pair up with the host's events for collectives if there are just as many of those. Otherwise each is taken
    to be launched along with the work that ended last before it, which made its input.
    """
    calls = np.flatnonzero(events.kind == Kind.RUNTIME)
    annotations = np.flatnonzero(events.kind == Kind.ANNOTATION)
    for candidates in (
        calls[events.named(calls, KERNEL_LAUNCH) & ~np.isin(calls, launch)],
        annotations[events.named(annotations, DEVICE_ANNOTATION)],
    ):
        if len(candidates) == len(collectives):
            return candidates[np.argsort(events.start_ns[candidates], kind="stable")]
    by_end = np.flatnonzero(launch >= 0)
    by_end = by_end[np.argsort(events.end_ns[work[by_end]], kind="stable")]
    before = np.searchsorted(events.end_ns[work[by_end]], events.start_ns[collectives], "right") - 1
    return pick(launch[by_end], before)


def has_borrowed_launch(events: Events, work: Rows, launch: Rows) -> Mask:
    """Collectives that share another kernel's launch. The ops around that launch are not theirs."""
    is_collective = (events.correlation[work] == 0) & events.named(work, COLLECTIVE_KERNEL)
    if not is_collective.any():
        return is_collective
    return is_collective & np.isin(launch, launch[~is_collective]) & ~events.named(launch, "GraphLaunch")


def _nth_of_op(events: Events, rows: Rows) -> Ints:
    """A key for being the nth of `rows` under one op."""
    order = np.lexsort((events.start_ns[rows], events.external_id[rows]))
    ids = events.external_id[rows][order]
    key = np.empty(len(rows), np.int64)
    key[order] = (ids << 16) + np.arange(len(rows)) - np.searchsorted(ids, ids)
    return key


def launches_without_work(events: Events, answered: Rows) -> Rows:
    """Kernel launches whose kernel is not in the trace."""
    calls = np.flatnonzero(events.kind == Kind.RUNTIME)
    launches = calls[events.named(calls, KERNEL_LAUNCH)]
    correlation = events.correlation[launches]
    lost = launches[(lookup(events.correlation[answered], correlation) < 0) | (correlation == 0)]
    lost = lost[lookup(answered, lost) < 0]
    return (
        lost[~_while_capturing(events, calls, lost) & ~_wraps_a_launch(events, lost, answered)] if len(lost) else lost
    )


def _while_capturing(events: Events, calls: Ints, launches: Rows) -> Mask:
    """A launch into a graph that is being captured runs nothing."""
    begun, ended = (
        np.searchsorted(np.sort(events.start_ns[calls[events.named(calls, name)]]), events.start_ns[launches])
        for name in ("StreamBeginCapture", "StreamEndCapture")
    )
    return begun > ended


def _wraps_a_launch(events: Events, launches: Rows, answered: Rows) -> Mask:
    """A runtime call can be recorded along with the driver call inside it, which then owns the kernel."""
    inner = answered[np.argsort(events.start_ns[answered])]
    following = np.searchsorted(events.start_ns[inner], events.start_ns[launches])
    candidate = pick(inner, np.where(following < len(inner), following, -1))
    same_thread = (candidate >= 0) & (events.lane[candidate] == events.lane[launches])
    return same_thread & (events.end_ns[candidate] <= events.end_ns[launches])
