"""The fields that are decoded from each event. Everything else is skipped without building an object."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Raw, field

NO_TEXT = Raw(b"")
_NULL, _ZERO, _MEMORY = Raw(b"null"), Raw(b"0"), Raw(b'"[memory]"')
UNDECODABLE = (msgspec.DecodeError, msgspec.ValidationError, UnicodeDecodeError)


class Args(msgspec.Struct, gc=False, frozen=True):
    correlation: int = 0
    external_id: int = field(default=0, name="External id")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    dims: Raw = field(default=NO_TEXT, name="Input Dims")
    types: Raw = field(default=NO_TEXT, name="Input type")
    values: Raw = field(default=NO_TEXT, name="Concrete Inputs")
    strides: Raw = field(default=NO_TEXT, name="Input Strides")
    # The extras. They are kept for events that have a `grid` (kernels), `size` (copies) or `collective`.
    grid: Raw = field(default=NO_TEXT, name="grid")
    block: Raw = field(default=NO_TEXT, name="block")
    registers: Raw = field(default=NO_TEXT, name="registers per thread")
    shared_memory: Raw = field(default=NO_TEXT, name="shared memory")
    size: Raw = field(default=NO_TEXT, name="bytes")
    collective: Raw = field(default=NO_TEXT, name="Collective name")
    dtype: Raw = field(default=NO_TEXT, name="dtype")
    in_elements: Raw = field(default=NO_TEXT, name="In msg nelems")
    out_elements: Raw = field(default=NO_TEXT, name="Out msg nelems")
    group_size: Raw = field(default=NO_TEXT, name="Group size")
    group: Raw = field(default=NO_TEXT, name="Process Group Name")
    group_ranks: Raw = field(default=NO_TEXT, name="Process Group Ranks")
    comms_id: Raw = field(default=NO_TEXT, name="Comms Id")
    group_sequence: Raw = field(default=NO_TEXT, name="Seq")
    source_rank: Raw = field(default=NO_TEXT, name="Src Rank")
    destination_rank: Raw = field(default=NO_TEXT, name="Dst Rank")


MAIN_ARGS = ("correlation", "external_id", "sequence", "forward_thread", "dims", "types", "values", "strides")


class Span(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    ts: float
    dur: float = 0
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    args: Args = Args()


class Instant(msgspec.Struct, gc=False, tag_field="ph", tag="i"):
    """Anyone may write these, with fields of any type. Only `[memory]` is decoded further, by `memory_events`."""

    name: Raw = NO_TEXT
    ts: Raw = _NULL
    pid: Raw = _ZERO
    tid: Raw = _ZERO
    args: Raw = _NULL


class MemoryArgs(msgspec.Struct, gc=False):
    size_bytes: int = field(name="Bytes")
    address: int = field(default=0, name="Addr")
    total_bytes: int = field(default=-1, name="Total Allocated")
    device_type: int = field(default=-1, name="Device Type")
    device: int = field(default=-1, name="Device Id")


class MemoryEvent(msgspec.Struct, gc=False, array_like=True):
    ts: float
    pid: int | str
    tid: int | str
    args: MemoryArgs


class Label(msgspec.Struct, gc=False, tag_field="ph", tag="M"):
    name: str = ""
    pid: int | str = 0
    args: Raw = NO_TEXT


class Digits(msgspec.Struct, gc=False):
    """The start time as written, for when a double cannot hold it."""

    ph: str = ""
    ts: Decimal = Decimal(0)


# Flows repeat what correlation ids and sequence numbers say, and make up a third of a trace.
_SKIPPED = [msgspec.defstruct(f"Skipped{ph}", [], tag_field="ph", tag=ph, gc=False) for ph in "sftICBEbenNODPvVRc"]
_EVENT: Any = reduce(or_, [Span, Instant, Label, *_SKIPPED])

_ARGS_FIELDS, _MEMORY_FIELDS = msgspec.structs.fields(Args), msgspec.structs.fields(MemoryArgs)

decode_events = msgspec.json.Decoder(list[_EVENT]).decode
decode_event = msgspec.json.Decoder(_EVENT).decode
decode_events_leniently = msgspec.json.Decoder(list[_EVENT], strict=False).decode  # numbers written as text
decode_digits = msgspec.json.Decoder(list[Digits]).decode
_decode_memory_events = msgspec.json.Decoder(list[MemoryEvent], strict=False).decode


def memory_events(instants: list[Instant]) -> tuple[list[MemoryEvent], int]:
    """The allocations and frees among them, and how many others of those were unusable."""
    fields = [(one.ts, one.pid, one.tid, one.args) for one in instants if one.name == _MEMORY]
    try:
        return _decode_memory_events(msgspec.json.encode(fields)), 0
    except UNDECODABLE:
        events = list(filter(None, (_coerce_memory_event(msgspec.json.encode(one)) for one in fields)))
        return events, len(fields) - len(events)


def _coerce_memory_event(text: bytes) -> MemoryEvent | None:
    try:
        ts, pid, tid, args = json.loads(text.decode("utf-8", "replace"))
    except ValueError:
        return None
    if not isinstance(args, dict):
        return None
    numbers = {known.name: _whole_number(args.get(known.encode_name)) for known in _MEMORY_FIELDS}
    if (time_us := _number(ts)) is None or numbers["size_bytes"] is None:
        return None
    known = {name: number for name, number in numbers.items() if number is not None}
    return MemoryEvent(time_us, _text(pid), _text(tid), MemoryArgs(**known))


def _whole_number(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"0[xX][\da-fA-F]{1,16}", value):
        return int(value, 16)  # an address
    number = _number(value)
    return None if number is None else value if isinstance(value, int) else int(number)


def _number(value: object) -> float | None:
    try:
        number = float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _text(value: object) -> str:
    return str(value).encode("utf-8", "replace").decode()


def coerce(event: dict[str, Any]) -> bytes | None:
    """Rewrite an event whose fields have the wrong types; None if it is a span without a usable time."""
    if event.get("ph") != "X":
        return b'{"ph":"i"}'
    start_us, duration_us = _number(event.get("ts")), _number(event.get("dur", 0))
    if start_us is None or duration_us is None:
        return None
    clean: dict[str, Any] = {"ph": "X", "ts": start_us, "dur": duration_us, "args": {}}
    clean |= {key: _text(event.get(key) or "") for key in ("cat", "name")}
    clean |= {key: _text(event.get(key, 0)) for key in ("pid", "tid")}
    args = event["args"] if isinstance(event.get("args"), dict) else {}
    for known in _ARGS_FIELDS:
        value = args.get(known.encode_name)
        if known.type is Raw and isinstance(value, list | str | int):
            with suppress(UnicodeError, OverflowError):  # one odd argument must not cost the event
                clean["args"][known.encode_name] = Raw(msgspec.json.encode(value))
        elif known.type is int and (number := _number(value)) is not None:
            clean["args"][known.encode_name] = int(number)
    return msgspec.json.encode(clean)
