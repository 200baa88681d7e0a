"""The event tables of an export as columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from traceattn.trace.events import (
    ALLOCATION,
    COLUMNS,
    ENGINE_PREFIX,
    Events,
    Ints,
    Kind,
    concatenate,
    numbering,
)
from traceattn.trace.extras import extras_text
from traceattn.trace.header import EARLIER_LAUNCH, UNTRACED_GRAPH
from traceattn.trace.inputs import SEPARATOR
from traceattn.trace.limits import MAX_TIME_US
from traceattn.trace.nsight import names
from traceattn.trace.nsight.database import ABSENT, Export
from traceattn.trace.schema import Args

ID_BITS = 24  # a global id ends in so many bits of the thread, after as many of the process
ID_MASK = (1 << ID_BITS) - 1
CORRELATION_BITS = 32  # CUPTI's ids have so many, and each process counts its own
MAX_TIME_NS = int(MAX_TIME_US) * 1000
RANGE_TYPES = (59, 60)  # of NVTX events: push and pop, start and end
MINOR_PROCESS_SHARE = 0.01  # of the busiest one's GPU work. A launcher that only touches a GPU is no rank

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_OF_WORK = ("start", "end", "deviceId", "streamId", "correlationId", "globalPid")
_GRID, _BLOCK = ("gridX", "gridY", "gridZ"), ("blockX", "blockY", "blockZ")
# Exports before 2022 have no tables of these, so the usual numbers stand in.
_COPY_KINDS = {1: "HTOD", 2: "DTOH", 8: "DTOD", 9: "HTOH", 10: "PTOP"}
_MEMORY_KINDS = {0: "PAGEABLE", 1: "PINNED", 2: "DEVICE"}
_NO_INPUTS = SEPARATOR * 3

Part = dict[str, Any]  # some rows: a column, or one value for all, for each of COLUMNS that they have, and `process`
_DEFAULTS = {"correlation": 0, "external_id": 0, "sequence": -1, "forward_thread": 0}


def read_events(export: Export) -> Events:
    """Of the processes that use a GPU, or of all if none does."""
    reader = _Reader(export)
    work = [*reader.kernels(), *reader.copies(), *reader.memsets(), *reader.graphs()]
    ranks = _busy_processes(work)
    parts = [*work, *reader.calls(), *reader.ranges(), *reader.overhead()]
    del work  # so that each column is let go once it is joined
    sizes = [len(part["process"]) for part in parts]
    kept = [np.isin(part.pop("process"), ranks) | (not len(ranks)) for part in parts]
    columns: dict[str, Any] = {}
    for name, dtype in COLUMNS.items():
        pieces = (
            np.broadcast_to(part.pop(name, _DEFAULTS.get(name)), size) for part, size in zip(parts, sizes, strict=True)
        )
        kept_pieces = [piece[keep].astype(dtype) for piece, keep in zip(pieces, kept, strict=True)]
        columns[name] = np.concatenate([np.zeros(0, dtype), *kept_pieces])
    # In order of device and of process, which is then the order of the ranks.
    lanes = sorted(reader.lanes)
    columns["lane"] = np.argsort([reader.lanes[lane] for lane in lanes]).astype(COLUMNS["lane"])[columns["lane"]]
    events = Events(
        **columns,
        names=list(reader.names),
        lanes=[(str(owner), str(queue)) for owner, queue in lanes],
        input_texts=list(reader.inputs),
        extra_texts=list(reader.extras),
        allocations=np.zeros(0, ALLOCATION),
    )
    _mark_autograd_nodes(events)
    return _with_earlier_launches(events)


def _busy_processes(work: Sequence[Part]) -> Ints:
    processes, pieces = np.unique(np.concatenate([[], *(part["process"] for part in work)]), return_counts=True)
    return processes[pieces > MINOR_PROCESS_SHARE * pieces.max(initial=0)].astype(np.int64)


def _with_earlier_launches(events: Events) -> Events:
    """A capture can begin while work is queued. Each such piece gets a launch, just before the first event."""
    calls = np.flatnonzero((events.kind == Kind.RUNTIME) & (events.correlation > 0))
    work = np.flatnonzero(events.is_device_work)
    calls = calls[np.argsort(events.correlation[calls])]
    process = events.correlation >> CORRELATION_BITS
    parts = [events]
    # Ranges and the profiler's own pauses may begin long before the capture.
    began_ns = events.start_ns.min(
        where=~np.isin(events.kind, (Kind.OTHER, Kind.OVERHEAD, Kind.ANNOTATION)), initial=MAX_TIME_NS
    )
    for first_call in calls[np.diff(process[calls], prepend=-1) != 0].tolist():
        is_earlier = (process[work] == process[first_call]) & (
            events.correlation[work] < events.correlation[first_call]
        )
        if len(earlier := np.unique(events.correlation[work[is_earlier]])):
            launches = events.take(np.full(len(earlier), first_call))
            at_ns = np.full(len(earlier), began_ns - 1)
            name = np.zeros_like(launches.name)
            parts.append(
                replace(launches, names=[EARLIER_LAUNCH], name=name, correlation=earlier, start_ns=at_ns, end_ns=at_ns)
            )
    return concatenate(parts)


def _mark_autograd_nodes(events: Events) -> None:
    """The labels do not say which ranges are backward nodes, but the engine's range around a node repeats its name.

    Nor do they say on which thread a node's forward op ran. A node within another is taken to be of a second thread:
    reentrant checkpointing made it on the backward thread, which counts its sequence numbers apart.
    """
    numbered = np.flatnonzero((events.kind == Kind.OP) & (events.sequence >= 0))
    engine_names = {name for name in events.names if name.startswith(ENGINE_PREFIX)}
    nodes = numbered[events.map_names(numbered, lambda name: ENGINE_PREFIX + name in engine_names, bool)]
    for lane in np.unique(events.lane[nodes]).tolist():
        rows = nodes[events.lane[nodes] == lane]
        rows = rows[np.argsort(events.start_ns[rows], kind="stable")]
        is_nested = np.append(False, events.start_ns[rows[1:]] < np.maximum.accumulate(events.end_ns[rows])[:-1])
        events.forward_thread[rows] = 1 + is_nested


def _for_each_distinct(describe: Callable[..., int], *columns: Ints) -> Ints:
    """`describe` of each row's values, called once for each distinct row."""
    number = numbering()
    index = np.array([number[row] for row in zip(*(column.tolist() for column in columns), strict=True)])
    return np.array([describe(*row) for row in number], np.int32)[index]


def _spans(table: dict[str, Ints], global_id: Ints) -> Part:
    start_ns, end_ns = (np.clip(table[name], -MAX_TIME_NS, MAX_TIME_NS) for name in ("start", "end"))
    part = {"start_ns": start_ns, "end_ns": end_ns, "process": (global_id >> ID_BITS) & ID_MASK}
    if "correlationId" in table:
        # With the process in it, an id joins a kernel to its own launch alone.
        unique = (part["process"] << CORRELATION_BITS) + (table["correlationId"] & ((1 << CORRELATION_BITS) - 1))
        part["correlation"] = np.where(table["correlationId"] > 0, unique, 0)
    return part


class _Reader:
    def __init__(self, export: Export) -> None:
        self._export = export
        self.names, self.lanes, self.inputs, self.extras = numbering(), numbering(), numbering(), numbering()
        self._defaults = {"inputs": self.inputs[_NO_INPUTS], "extras": self.extras[b""]}

    def kernels(self) -> Iterator[Part]:
        for table in self._export.columns(
            _ACTIVITY + "KERNEL", _OF_WORK, ("demangledName", "shortName", *_GRID, *_BLOCK)
        ):
            name_id = np.where(table["demangledName"] != ABSENT, table["demangledName"], table["shortName"])
            geometry = _for_each_distinct(self._geometry, *(table[axis] for axis in (*_GRID, *_BLOCK)))
            yield self._work(table, Kind.KERNEL, name=self._named(name_id, names.kernel_name), extras=geometry)

    def copies(self) -> Iterator[Part]:
        directions = self._enumeration("ENUM_CUDA_MEMCPY_OPER", _COPY_KINDS)
        memories = self._enumeration("ENUM_CUDA_MEM_KIND", _MEMORY_KINDS)

        def name(direction: int, *ends: int) -> int:
            source, target = (memories.get(end, "unknown").capitalize() for end in ends)
            return self.names[f"Memcpy {directions.get(direction, '?').replace('TO', 'to')} ({source} -> {target})"]

        for table in self._export.columns(_ACTIVITY + "MEMCPY", _OF_WORK, ("bytes", "copyKind", "srcKind", "dstKind")):
            named = _for_each_distinct(name, table["copyKind"], table["srcKind"], table["dstKind"])
            yield self._work(table, Kind.MEMCPY, name=named, extras=_for_each_distinct(self._size, table["bytes"]))

    def memsets(self) -> Iterator[Part]:
        for table in self._export.columns(_ACTIVITY + "MEMSET", _OF_WORK, ("bytes",)):
            sizes = _for_each_distinct(self._size, table["bytes"])
            yield self._work(table, Kind.MEMSET, name=self.names["Memset (Device)"], extras=sizes)

    def graphs(self) -> Iterator[Part]:
        for table in self._export.columns(_ACTIVITY + "GRAPH_TRACE", _OF_WORK):
            yield self._work(table, Kind.KERNEL, name=self.names[UNTRACED_GRAPH])

    def calls(self) -> Iterator[Part]:
        for table in self._export.columns(
            _ACTIVITY + "RUNTIME", ("start", "end", "globalTid", "correlationId", "nameId")
        ):
            yield self._on_host(table, kind=Kind.RUNTIME, name=self._named(table["nameId"], names.call_name))

    def overhead(self) -> Iterator[Part]:
        def spelled(name: str) -> str:
            return name.replace("CUPTI Buffer flush", "Buffer Flush")

        for name in ("PROFILER_OVERHEAD", _ACTIVITY + "OVERHEAD"):
            for table in self._export.columns(name, ("start", "end"), ("globalTid", "nameId")):
                yield self._on_host(table, kind=Kind.OVERHEAD, name=self._named(table["nameId"], spelled))

    def ranges(self) -> list[Part]:
        strings, labels, sizes_seen, parts = self._export.strings, numbering(), numbering(), []
        needed = ("start", "end", "eventType", "globalTid")
        for batch in self._export.batches("NVTX_EVENTS", (*needed, "textId"), ["text"], needs=needed):
            rows = []
            for start, end, event_type, thread, text_id, text in batch:
                if event_type in RANGE_TYPES and end != ABSENT:  # a range that was still open has no end
                    name, sequence, sizes, is_by_torch = names.split_label(text or strings.get(text_id, ""))
                    rows.append(
                        (start, end, thread, sequence, labels[name, is_by_torch, sequence >= 0], sizes_seen[sizes])
                    )
            if rows:
                keys = ("start", "end", "globalTid", "sequence", "label", "sizes")
                table = dict(zip(keys, np.array(rows, np.int64).T, strict=True))
                parts.append(self._on_host(table, **{key: table[key].copy() for key in keys[3:]}))

        kinds = [names.range_kind(name, is_by_torch=by_torch, has_sequence=has) for name, by_torch, has in labels]
        markers = names.step_markers({name for name, _, _ in labels})
        kind_of_label = np.array(kinds, np.int8)
        name_of_label = np.array([self.names[markers.get(name, name)] for name, _, _ in labels], np.int32)
        inputs = np.array([self.inputs[sizes.encode().replace(SEPARATOR, b"") + _NO_INPUTS] for sizes in sizes_seen])
        for part in parts:
            label = part.pop("label")
            part.update(kind=kind_of_label[label], name=name_of_label[label], inputs=inputs[part.pop("sizes")])
        return parts

    def _work(self, table: dict[str, Ints], kind: Kind, **columns: Any) -> Part:
        lane = _for_each_distinct(lambda *lane: self.lanes[lane], table["deviceId"], table["streamId"])
        return self._defaults | _spans(table, table["globalPid"]) | {"kind": kind, "lane": lane} | columns

    def _on_host(self, table: dict[str, Ints], **columns: Any) -> Part:
        part = _spans(table, table["globalTid"])
        lane = _for_each_distinct(lambda *lane: self.lanes[lane], part["process"], table["globalTid"] & ID_MASK)
        return self._defaults | part | {"lane": lane} | columns

    def _named(self, string_ids: Ints, spelled: Callable[[str], str]) -> Ints:
        return _for_each_distinct(lambda one: self.names[spelled(self._export.strings.get(one, "?"))], string_ids)

    def _geometry(self, *sizes: int) -> int:
        if ABSENT in sizes:
            return self._defaults["extras"]
        grid, block = (msgspec.Raw(msgspec.json.encode(axes)) for axes in (sizes[:3], sizes[3:]))
        return self.extras[extras_text(Args(grid=grid, block=block))]

    def _size(self, size_bytes: int) -> int:
        return self.extras[b"" if size_bytes == ABSENT else extras_text(Args(size=msgspec.Raw(b"%d" % size_bytes)))]

    def _enumeration(self, table: str, usual: dict[int, str]) -> dict[int, str]:
        """The last word of each name, as `HTOD` of `CUDA_MEMCPY_KIND_HTOD`."""
        return usual | {one: name.rpartition("_")[2] for one, name in self._export.rows(table, ["id"], ["name"])}
