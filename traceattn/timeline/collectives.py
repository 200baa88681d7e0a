"""Which of one rank's work is communication, and what each of its collectives is."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from msgspec import Struct

from traceattn.timeline import collective_names as names
from traceattn.timeline.intervals import pick
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Events, Indexes, Ints, Kind, Mask, Nanoseconds, Rows, numbering

NO_ID = -1
_PEER_ARGUMENT = 2  # of c10d::send and c10d::recv_, which count the peer within its group
_LARGEST_COUNT = 1 << 62


class Message(Struct, frozen=True):
    """What the calls of one kind have in common. None is unknown."""

    name: str
    group: str | None = None  # the same on all of its members
    listed_ranks: tuple[int, ...] = ()  # of a large group, only some
    group_size: int | None = None
    dtype: str | None = None
    size_bytes: int | None = None  # the larger of input and output
    peer: int | None = None  # the other rank of a send or receive
    on_host: bool = False  # as with gloo


@dataclass(frozen=True)
class Calls:
    """One entry for each collective of the steps: those on the device as launched, then those on the host."""

    message: Indexes  # into `messages`
    step: Indexes
    work: Indexes  # its kernel or copy; -1 on the host
    lane: Ints
    start_ns: Nanoseconds
    end_ns: Nanoseconds
    shared_id: Ints  # the same on all members of its group, or NO_ID
    messages: tuple[Message, ...]

    def __len__(self) -> int:
        return len(self.message)

    @property
    def duration_ns(self) -> Nanoseconds:
        return self.end_ns - self.start_ns

    def by_message(self) -> Iterator[tuple[Message, Indexes]]:
        """Each message that has calls, with those."""
        in_order = np.argsort(self.message, kind="stable")
        used, first = np.unique(self.message[in_order], return_index=True)
        return zip((self.messages[one] for one in used.tolist()), np.split(in_order, first[1:]), strict=False)

    def take(self, which: Indexes | Mask) -> "Calls":
        columns = (column.name for column in fields(self) if column.name != "messages")
        return replace(self, **{name: getattr(self, name)[which] for name in columns})


def is_communication(timeline: Timeline) -> Mask:
    """For each piece of device work: a collective's kernel, or a copy that does a collective's job."""
    events, work = timeline.events, timeline.work
    is_kernel = events.kind[work.row] == Kind.KERNEL
    is_collective = is_kernel & events.named(work.row, names.COLLECTIVE_KERNEL)
    is_peer_copy = events.named(work.row, r"^Memcpy PtoP")
    copies = np.flatnonzero(events.named(work.row, r"^Memcpy DtoD"))
    if len(copies):
        # A peer's memory that is mapped into this process looks like the GPU's own. NCCL's copy-engine collectives
        # and symmetric memory copy it within their ops, and userbuffers on streams that run nothing else.
        in_op = timeline.ops.named(f"{names.DESCRIBING_OP}|^symm_mem::").encloses(work.place[copies])
        stream = events.lane[work.row]
        own_streams = np.setdiff1d(stream[events.named(work.row, "userbuffers")], stream[is_kernel & ~is_collective])
        is_peer_copy[copies] = in_op | np.isin(stream[copies], own_streams)
    return is_collective | is_peer_copy


def find_calls(timeline: Timeline) -> Calls:
    events, work = timeline.events, timeline.work
    on_device = np.flatnonzero(is_communication(timeline))
    on_host = timeline.annotations.named(names.HOST_ANNOTATION).row
    on_host = on_host[np.argsort(events.start_ns[on_host], kind="stable")]
    on_host = on_host[timeline.host_steps.step_of(events.start_ns[on_host]) >= 0]
    rows = np.append(work.row[on_device], on_host)
    place = np.append(work.place[on_device], timeline.places.on_lane_of(on_host, events.start_ns[on_host]))

    number = numbering()
    evidence = _evidence(timeline, rows, place, on_host)
    first, distinct = _distinct_evidence(events, evidence)
    described = [_describe(events, *found) for found in evidence[first].tolist()]
    return Calls(
        message=np.array([number[message] for message, _ in described], np.int32)[distinct],
        step=np.append(timeline.step[on_device], timeline.host_steps.step_of(events.start_ns[on_host])),
        work=np.append(on_device, np.full(len(on_host), -1)),
        lane=events.lane[rows],
        start_ns=events.start_ns[rows],
        end_ns=events.end_ns[rows],
        shared_id=np.array([shared_id for _, shared_id in described], np.int64)[distinct],
        messages=tuple(number),
    )


def _evidence(timeline: Timeline, rows: Rows, place: Ints, on_host: Rows) -> Rows:
    """For each call, the rows that say something of it, as `_describe` takes them."""
    if not len(rows):
        return np.zeros((0, 4), np.int64)
    annotation = timeline.annotations.named(names.DEVICE_ANNOTATION).row_at(place)
    annotation[len(rows) - len(on_host) :] = on_host
    describing_op = timeline.ops.named(names.DESCRIBING_OP).row_at(place)
    return np.column_stack([rows, describing_op, annotation, timeline.ops.named("^c10d::").row_at(place)])


def _distinct_evidence(events: Events, evidence: Rows) -> tuple[Indexes, Indexes]:
    """One call for each distinct set of texts, and which of those each call is like."""
    texts = np.hstack([pick(column, evidence) for column in (events.name, events.extras, events.inputs)])
    _, first, distinct = np.unique(texts, axis=0, return_index=True, return_inverse=True)
    return first, distinct.reshape(-1)


def _describe(events: Events, row: int, describing_op: int, annotation: int, op: int) -> tuple[Message, int]:
    if events.kind[row] == Kind.MEMCPY:
        return Message(names.COPY, size_bytes=_count(events.extras_of(row).get("bytes"))), NO_ID
    # Kineto copies the op's fields onto the kernel, but at times loses them.
    stated = (events.extras_of(describing_op) if describing_op >= 0 else {}) | events.extras_of(row)
    spellings = (events.name_of(one) for one in (annotation, op, row) if one >= 0)
    name = names.collective_name(str(stated.get("Collective name", "")), *spellings)
    dtype, size_bytes = _stated_size(stated) or _size_from_shapes(events, name, annotation, op) or (None, None)
    listed_ranks = tuple(map(int, re.findall(r"\d{1,9}", str(stated.get("Process Group Ranks", "")))))
    group_size = _count(stated.get("Group size"))
    has_group = listed_ranks or "Process Group Name" in stated
    message = Message(
        name=name,
        group=f"{stated.get('Process Group Name', '')} {listed_ranks}" if has_group else None,
        listed_ranks=listed_ranks,
        group_size=group_size,
        dtype=dtype,
        size_bytes=size_bytes,
        peer=_peer(events, name, stated, op, listed_ranks if len(listed_ranks) == group_size else None),
        on_host=row == annotation,
    )
    return message, _shared_id(stated)


def _count(value: Any) -> int | None:
    return int(value) if re.fullmatch(r"\d{1,18}", str(value), re.ASCII) else None


def _shared_id(stated: dict[str, Any]) -> int:
    given = str(stated.get("Comms Id", stated.get("Seq")))
    return int(given) % _LARGEST_COUNT if re.fullmatch(r"\d{1,20}", given, re.ASCII) else NO_ID


def _stated_size(stated: dict[str, Any]) -> tuple[str, int] | None:
    element = names.element_type(str(stated.get("dtype")))
    counts = [count for key in ("In msg nelems", "Out msg nelems") if (count := _count(stated.get(key)))]
    return (element[0], max(counts) * element[1]) if element and counts else None


def _size_from_shapes(events: Events, name: str, annotation: int, op: int) -> tuple[str, int] | None:
    """The op has the output and the input first, unless they are lists. The annotation has only the input."""
    tensors = [(op, 0), (op, 1)] if name == "all_gather" else [(op, 0), (op, 1), (annotation, 0)]
    sizes = []
    for row, position in tensors:
        inputs = events.inputs_of(row) if row >= 0 else None
        if inputs and (element := names.element_type(inputs.dtype(position))):
            sizes.append((element[0], min(math.prod(inputs.shape(position)) * element[1], _LARGEST_COUNT)))
    return max(sizes, key=lambda size: size[1], default=None)


def _peer(events: Events, name: str, stated: dict[str, Any], op: int, members: tuple[int, ...] | None) -> int | None:
    if name not in (names.SEND, names.RECEIVE):
        return None
    if (peer := _count(stated.get("Dst Rank" if name == names.SEND else "Src Rank"))) is not None:
        return peer
    within_group = events.inputs_of(op).number(_PEER_ARGUMENT) if op >= 0 else None
    if within_group is None or members is None or not 0 <= within_group < len(members):
        return None
    return members[int(within_group)]


def step_numbers(timeline: Timeline) -> Ints | None:
    """The profiler's own number for each step, which is the same on all ranks. None without its markers."""
    events, start_ns = timeline.events, timeline.host_steps.start_ns
    rows = timeline.annotations.named(r"^ProfilerStep#\d{1,15}$").row
    number_at = {int(events.start_ns[row]): int(events.name_of(row).partition("#")[2]) for row in rows.tolist()}
    numbers = [number_at.get(moment_ns) for moment_ns in start_ns.tolist()]
    return None if None in numbers else np.array(numbers, np.int64)
