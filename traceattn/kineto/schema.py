"""The fields that are decoded from each event. Everything else is skipped without building an object."""

import math
from decimal import Decimal
from functools import reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Raw, field

NO_TEXT = Raw(b"")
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


class Span(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    ts: float
    dur: float = 0
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    args: Args = Args()


class Label(msgspec.Struct, gc=False, tag_field="ph", tag="M"):
    name: str = ""
    pid: int | str = 0
    args: Raw = NO_TEXT


class Digits(msgspec.Struct, gc=False):
    """The start time as written, for when a double cannot hold it."""

    ph: str = ""
    ts: Decimal = Decimal(0)


# Flows repeat what correlation ids and sequence numbers say, and make up a third of a trace.
_SKIPPED = [msgspec.defstruct(f"Skipped{ph}", [], tag_field="ph", tag=ph, gc=False) for ph in "sftiICBEbenNODPvVRc"]
_EVENT: Any = reduce(or_, [Span, Label, *_SKIPPED])

decode_events = msgspec.json.Decoder(list[_EVENT]).decode
decode_event = msgspec.json.Decoder(_EVENT).decode
decode_events_leniently = msgspec.json.Decoder(list[_EVENT], strict=False).decode  # numbers written as text
decode_digits = msgspec.json.Decoder(list[Digits]).decode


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
    for known in msgspec.structs.fields(Args):
        value = args.get(known.encode_name)
        if known.type is Raw and isinstance(value, list):
            clean["args"][known.encode_name] = value
        elif known.type is int and (number := _number(value)) is not None:
            clean["args"][known.encode_name] = int(number)
    try:
        return msgspec.json.encode(clean)
    except (UnicodeError, OverflowError):
        return None
