"""Reading one trace file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from traceattn.errors import TraceError
from traceattn.trace import limits
from traceattn.trace.columns import to_events
from traceattn.trace.events import Events, Kind, concatenate
from traceattn.trace.formats.recording import KEY
from traceattn.trace.gathering import Gatherer
from traceattn.trace.header import OVERWRITTEN, Header, parse_header
from traceattn.trace.inflating import Damage
from traceattn.trace.opening import (
    EXPORT_ADVICE,
    LEGACY_FORMAT,
    LEGACY_PROCESS,
    NoEventsError,
    how_to_export,
    is_nsight_report,
    split_head,
)
from traceattn.trace.parallel import Share, read_in_parallel
from traceattn.trace.scanner import Scanner
from traceattn.trace.source import Progress, Source

__all__ = ["NoEventsError", "Trace", "join_cycles", "read_trace"]

CYCLE_ID_BITS = 36
LEAST_OPS_OF_A_PROCESS = 10
FIRST_MOVED_NS = 10**9  # where a moved trace begins: clear of zero, which marks a record that was never completed

_GARBLED = (
    "its compressed data is garbled. Either several traces were written over one another, as when all ranks export "
    "to one path, or it was damaged in copying. Give each rank a file of its own, or copy it again."
)
_NOT_WORK = {"trace", "gpu_user_annotation", "user", "cuda_sync", "cuda_event", "xpu_sync", "traceattn", ""}


@dataclass(frozen=True)
class Trace:
    events: Events
    header: Header = field(default_factory=Header)
    truncated: bool = False
    repairs: tuple[str, ...] = ()  # what was mended without loss
    unreadable_events: int = 0  # a damaged stretch counts as one, however long it is
    unreadable_share: float = 0.0  # of the events' bytes
    unknown_categories: tuple[str, ...] = ()
    rank_of_process: dict[str, int] = field(default_factory=dict)  # from the labels of a merged file


def read_trace(location: str, *, progress: Progress | None = None, workers: int = 1) -> Trace:
    try:
        if in_parallel := read_in_parallel(location, workers, progress):
            return _assemble(*in_parallel, stream_broke=False)
        with Source(location, progress) as source:
            if is_nsight_report(source):
                raise TraceError(how_to_export(source))
            return _read_database(source) if source.is_database else _read_alone(source)
    except TraceError as error:
        error.args = (f"{location}: {error}",)
        raise


def _read_database(source: Source) -> Trace:
    from traceattn.trace.nsight.reader import read_export

    events, header = read_export(source)
    events, repairs = _checked(events)
    if not np.isin(events.kind, (Kind.OP, Kind.RUNTIME, Kind.KERNEL)).any():
        raise TraceError(
            "this export of Nsight Systems holds no kernels, CUDA calls or ops, so there is nothing to analyse. Record "
            "with `nsys profile --trace=cuda,nvtx --pytorch=autograd-shapes-nvtx`."
        )
    return _without_negative_times(Trace(events, header, repairs=repairs))


def _read_alone(source: Source) -> Trace:
    chunks, gatherer = source.chunks(), Gatherer()
    try:
        head, rest = split_head(chunks)
        scan = Scanner(gatherer.add).scan(rest)
    except TraceError:
        _refuse_garbled(source, chunks, has_unreadable_events=False)  # that would be the real cause
        raise
    _refuse_garbled(source, chunks, has_unreadable_events=scan.unreadable > 0)
    return _assemble(head, [Share(gatherer.finish(), {0: scan})], stream_broke=source.damage is not None)


def _refuse_garbled(source: Source, chunks: Iterator[bytes], *, has_unreadable_events: bool) -> None:
    """Garbled text still holds pieces that read as events, with wrong times and processes that never existed."""
    with suppress(TraceError):
        while source.is_compressed and source.stored_bytes and next(chunks, None) is not None:
            pass  # the checksum comes last
    if source.damage == Damage.WRITTEN_OVER:
        raise TraceError(OVERWRITTEN) from None
    if source.damage == Damage.GARBLED or (source.damage == Damage.CUT_OFF_OR_GARBLED and has_unreadable_events):
        raise TraceError(_GARBLED) from None


def _assemble(head: bytes, shares: list[Share], *, stream_broke: bool) -> Trace:
    by_block = {block: scan for share in shares for block, scan in share.scans.items()}
    scans, tail = by_block.values(), by_block[max(by_block)].tail
    header = parse_header(head, tail or b"")
    gathered = [share.gathered for share in shares]
    events, unknown = to_events(gathered)
    events, set_aside = _checked(events)
    unreadable = sum(scan.unreadable for scan in scans)
    if not events.kind.any():
        if any(process == LEGACY_PROCESS for process, _ in events.lanes):
            raise TraceError(LEGACY_FORMAT)
        cause = "it was cut off before its first event" if tail is None else "its traceEvents hold no ops or kernels"
        raise TraceError(f"{cause}, so there is nothing to analyse. {EXPORT_ADVICE}")
    if unreadable and _processes_with_ops(events) > 1:
        raise TraceError(OVERWRITTEN)
    repaired = sum(scan.repaired for scan in scans)
    unusable_memory_events = sum(one.unusable_memory_events for one in gathered)
    repairs = {
        f"malformed events were mended ({repaired:,})": repaired,
        **dict.fromkeys(set_aside, True),
        "numbers written as text were converted": any(scan.numbers_as_text for scan in scans),
        f"memory events without a time or size were dropped ({unusable_memory_events:,})": unusable_memory_events,
        "broken text outside the events was skipped": header.repaired and tail is not None,
        "what the recorder stored was damaged, and is not used": KEY in header.keys and not header.recording,
    }
    unreadable_bytes = sum(scan.unreadable_bytes for scan in scans)
    trace = Trace(
        events,
        header,
        truncated=tail is None or stream_broke,
        repairs=tuple(text for text, happened in repairs.items() if happened),
        unreadable_events=unreadable,
        unreadable_share=unreadable_bytes / (unreadable_bytes + sum(scan.read_bytes for scan in scans)),
        unknown_categories=tuple(sorted(category for category in unknown if category.lower() not in _NOT_WORK)),
        rank_of_process={pid: rank for one in gathered for pid, rank in one.rank_of_process.items()},
    )
    return _without_negative_times(trace)


def _without_negative_times(trace: Trace) -> Trace:
    """The analyses use 0 and -1 for "no time", so a clock that starts below zero is moved, and its base with it."""
    events = trace.events
    shift_ns = -int(events.start_ns.min(where=events.kind != Kind.OTHER, initial=0))
    if not shift_ns:
        return trace
    shift_ns += FIRST_MOVED_NS
    header = replace(trace.header, base_time_ns=trace.header.base_time_ns - shift_ns)
    return replace(trace, events=_shifted(events, shift_ns), header=header)


def _shifted(events: Events, shift_ns: int) -> Events:
    allocations = events.allocations.copy()
    allocations["time_ns"] += shift_ns
    return replace(
        events, allocations=allocations, start_ns=events.start_ns + shift_ns, end_ns=events.end_ns + shift_ns
    )


def _processes_with_ops(events: Events) -> int:
    """Not counting those with so few that a damaged id could explain them."""
    ops: Counter[str] = Counter()
    for (process, _), count in zip(events.lanes, np.bincount(events.lane[events.kind == Kind.OP]), strict=False):
        ops[process] += int(count)
    return sum(count >= LEAST_OPS_OF_A_PROCESS for count in ops.values())


def _checked(events: Events) -> tuple[Events, tuple[str, ...]]:
    """The events with those that cannot be right set aside, and what was set aside."""
    if len(events.lanes) > limits.MAX_LANES:
        raise TraceError(f"it has over {limits.MAX_LANES:,} threads and streams, far above any real trace.")
    events, mistimed = _usable(events)
    events, repeated = _without_repeats(events)
    counts = {
        "events with impossible times were dropped": mistimed,
        "device events that were listed twice are counted once": repeated,
    }
    return events, tuple(f"{what} ({count:,})" for what, count in counts.items() if count)


def _usable(events: Events) -> tuple[Events, int]:
    """The events, with those that have impossible times set aside as OTHER, and how many those were."""
    known = events.kind != Kind.OTHER
    if not known.any():
        return events, 0
    starts_ns = events.start_ns[known][:: max(1, np.count_nonzero(known) // 1001)]
    middle_ns = int(np.sort(starts_ns)[len(starts_ns) // 2])
    sane = (events.start_ns <= events.end_ns) & (events.start_ns > middle_ns - limits.MAX_SPAN_NS)
    sane &= events.end_ns < middle_ns + limits.MAX_SPAN_NS
    # CUPTI leaves both times at zero on a record that it never completed.
    sane &= ~(events.is_device_work & (events.start_ns == 0) & ((events.end_ns == 0) | (middle_ns > 10**10)))
    mistimed = int(np.count_nonzero(known & ~sane))
    # Relabelling instead of removing spares a copy of every column.
    return replace(events, kind=np.where(sane, events.kind, np.int8(Kind.OTHER))), mistimed


def _without_repeats(events: Events) -> tuple[Events, int]:
    """A stream cannot run one launch twice in the same interval, so such device events are set aside as OTHER."""
    rows = np.flatnonzero(events.is_device_work & (events.end_ns > events.start_ns))
    keys = [events.name, events.correlation, events.lane, events.end_ns, events.start_ns]
    rows = rows[np.lexsort([key[rows] for key in keys])]
    repeats = rows[1:][np.all([key[rows[1:]] == key[rows[:-1]] for key in keys], axis=0)]
    if not len(repeats):
        return events, 0
    kind = events.kind.copy()
    kind[repeats] = Kind.OTHER
    return replace(events, kind=kind), len(repeats)


def join_cycles(traces: list[Trace]) -> Trace:
    """Several profiling cycles of one process as one trace."""
    first, parts = traces[0], []
    for number, trace in enumerate(traces):
        shift_ns, events = trace.header.base_time_ns - first.header.base_time_ns, trace.events
        # A process that was restarted under the same id counts from the start again.
        offset = number << CYCLE_ID_BITS
        parts.append(
            replace(
                _shifted(events, shift_ns),
                correlation=events.correlation + offset * (events.correlation > 0),
                sequence=events.sequence + offset * (events.sequence >= 0),
            )
        )
    joined = replace(
        first,
        events=_usable(concatenate(parts))[0],
        truncated=any(trace.truncated for trace in traces),
        repairs=tuple(dict.fromkeys(repair for trace in traces for repair in trace.repairs)),
        unreadable_events=sum(trace.unreadable_events for trace in traces),
        unreadable_share=max(trace.unreadable_share for trace in traces),
    )
    return _without_negative_times(joined)
