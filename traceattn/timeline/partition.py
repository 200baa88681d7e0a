"""Splitting a trace of several processes into one trace for each."""

import re
from dataclasses import replace

import numpy as np

from traceattn.errors import TraceError
from traceattn.timeline.launches import lookup
from traceattn.trace.events import Events, Ints, Kind, numbering
from traceattn.trace.reader import Trace

MINOR_DEVICE_SHARE = 0.01  # a device that only sees a stray copy is no member of the job
REPEATED_ID_SHARE = 0.5  # of the work on a device; within one process, only a graph or a copy spans two GPUs


def split_trace(trace: Trace) -> list[Trace]:
    """One trace per process, with all the GPUs that it drives, and a rank of its own if there are several."""
    events = trace.events
    number = numbering()
    process_of_lane = np.array([number[pid] for pid, _ in events.lanes], np.int32)
    pids, process = list(number), process_of_lane[events.lane]
    on_device = events.is_device_work
    on_host = ~on_device & (events.kind != Kind.OTHER)
    work_per_device = np.bincount(process[on_device], minlength=len(pids))
    devices = np.flatnonzero(work_per_device > MINOR_DEVICE_SHARE * work_per_device.max())
    hosts = np.flatnonzero(np.bincount(process[events.kind == (Kind.RUNTIME if len(devices) else Kind.OP)]))
    if len(hosts) <= 1 and len(devices) <= 1:
        return [trace]

    members: list[tuple[int, Ints]] = []  # the process that names it, and its rows
    host_rows: dict[int, Ints] = {host: np.flatnonzero(on_host & (process == host)) for host in hosts.tolist()}
    work_of_device = {device: np.flatnonzero(on_device & (process == device)) for device in devices.tolist()}
    if not host_rows:
        members = list(work_of_device.items())
    elif not len(devices):
        members = list(host_rows.items())
    else:
        for host, work in _work_by_process(events, list(work_of_device.values()), host_rows):
            members.append((host, np.append(_without_other_launches(events, host_rows[host], work), work)))
    if len(members) == 1:
        return [replace(trace, events=events.take(members[0][1]))]
    ranks = [_rank(trace, pids[host]) for host, _ in members]
    if None in ranks or len(set(ranks)) < len(ranks):
        ranks = list(range(len(members)))
    return [
        replace(trace, events=events.take(rows), header=replace(trace.header, rank=rank))
        for rank, (_, rows) in zip(ranks, members, strict=True)
    ]


def _rank(trace: Trace, pid: str) -> int | None:
    named = re.search(r"(?i)rank\D?(\d{1,6})", pid)
    return int(named[1]) if named else trace.rank_of_process.get(pid)


def _work_by_process(events: Events, work_by_device: list[Ints], host_rows: dict[int, Ints]) -> list[tuple[int, Ints]]:
    """Ranks in containers can have the same process id. Unlike one process's GPUs, they repeat correlation ids."""
    found: list[tuple[int, Ints]] = []
    for on_device in work_by_device:
        for host, work in _hosts_of(events, on_device, host_rows).items():
            for index, (other_host, other_work) in enumerate(found):
                repeated_share = np.isin(events.correlation[work], events.correlation[other_work]).mean()
                if other_host == host and repeated_share < REPEATED_ID_SHARE:
                    found[index] = (host, np.sort(np.append(other_work, work)))
                    break
            else:
                found.append((host, work))
    return found


def _without_other_launches(events: Events, host: Ints, own: Ints) -> Ints:
    """A process's events, less its launches of work that is not kept with it, which would count as lost."""
    elsewhere = np.setdiff1d(events.correlation[events.is_device_work], events.correlation[own])
    return host[(events.kind[host] != Kind.RUNTIME) | ~np.isin(events.correlation[host], elsewhere)]


def _hosts_of(events: Events, work: Ints, host_rows: dict[int, Ints]) -> dict[int, Ints]:
    """Which process launched which of one device's work. Merged ranks may reuse each other's correlation ids."""
    found, fit = {}, {}
    for host, rows in host_rows.items():
        calls = rows[events.kind[rows] == Kind.RUNTIME]
        launch = lookup(events.correlation[calls], events.correlation[work])
        found[host] = launch >= 0
        if found[host].any():
            delay_ns = events.start_ns[work[found[host]]] - events.start_ns[calls[launch[found[host]]]]
            # The true launcher never comes after its kernel, and at times only just before it.
            fit[host] = (round(np.count_nonzero(delay_ns > -200_000) / len(work), 2), -abs(np.percentile(delay_ns, 1)))
    if not fit:
        return {next(iter(host_rows)): work}
    if np.sum(list(found.values()), axis=0).max() == 1:
        return {host: work[found[host]] for host in fit}
    stream_and_launch = events.correlation[work] * len(events.lanes) + events.lane[work]
    if (
        len(np.unique(stream_and_launch)) < 0.75 * len(work)
        and not events.named(np.concatenate(list(host_rows.values())), "GraphLaunch").any()
    ):
        raise TraceError(
            "it merges several ranks that share one device row and the same correlation ids, so their kernels "
            "cannot be told apart. Give the folder of per-rank traces instead."
        )
    return {max(fit, key=fit.__getitem__): work}
