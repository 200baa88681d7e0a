"""Columns back to a Chrome trace. Only what the reader keeps is written, so nothing foreign can slip through."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from traceattn.trace.events import COLUMNS, Events, Kind
from traceattn.trace.extras import parse_extras
from traceattn.trace.formats.recording import KEY
from traceattn.trace.header import VERSION_KEYS
from traceattn.trace.inputs import parse_inputs
from traceattn.trace.reader import Trace
from traceattn.trace.schema import MemoryArgs

ATTENTION_TRACK = 999_999  # a thread id that no stream has

_CATEGORIES = {
    Kind.OP: "cpu_op",
    Kind.ANNOTATION: "user_annotation",
    Kind.FRAME: "python_function",
    Kind.RUNTIME: "cuda_runtime",
    Kind.OVERHEAD: "overhead",
    Kind.KERNEL: "kernel",
    Kind.MEMCPY: "gpu_memcpy",
    Kind.MEMSET: "gpu_memset",
}


@dataclass(frozen=True)
class Mark:
    kind: str  # step: an annotation on the lane. attention: a span on a track of its own, beside the lane
    name: str
    lane: int
    start_ns: int
    end_ns: int


def _microseconds(time_ns: int) -> str:
    whole, fraction = divmod(abs(time_ns), 1000)
    return f"{'-' if time_ns < 0 else ''}{whole}.{fraction:03}"


def _identifier(text: str) -> str:
    return (
        str(int(text))
        if text.removeprefix("-").isascii() and text.removeprefix("-").isdecimal() and len(text) < 18
        else json.dumps(text)
    )


def _span(category: str, name: str, lane: str, start_ns: int, end_ns: int, args: str = "") -> str:
    times = f'"ts":{_microseconds(start_ns)},"dur":{_microseconds(end_ns - start_ns)}'
    return f'{{"ph":"X","cat":"{category}","name":{name},{lane},{times},"args":{{{args}}}}}'


def _top_level(trace: Trace) -> dict[str, Any]:
    header = trace.header
    devices = [
        {"id": json.loads(_identifier(number)), "name": device.name, "totalGlobalMem": device.memory_bytes}
        | dict(zip(("computeMajor", "computeMinor"), device.compute_capability or (), strict=False))
        for number, device in header.devices.items()
    ]
    top: dict[str, Any] = {"schemaVersion": 1, "deviceProperties": devices} | dict.fromkeys(header.options, 1)
    top |= {key: header.versions[label] for key, label in VERSION_KEYS.items() if label in header.versions}
    if header.rank is not None:
        top["distributedInfo"] = {"rank": header.rank, "world_size": header.world_size}
    if header.recording:
        top[KEY] = msgspec.to_builtins(header.recording)
    return top


def _members(values: dict[str, Any]) -> list[str]:
    return [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in values.items()]


def _inputs(text: bytes) -> list[str]:
    inputs = parse_inputs(text)
    slots = {
        "Input Dims": inputs.dims,
        "Input type": inputs.types,
        "Concrete Inputs": inputs.values,
        "Input Strides": inputs.strides,
    }
    return _members({key: value for key, value in slots.items() if value})


def _allocations(events: Events, lanes: list[str]) -> Iterator[str]:
    fields = msgspec.structs.fields(MemoryArgs)
    for time_ns, lane, *values in events.allocations[["time_ns", "lane", *(one.name for one in fields)]].tolist():
        args = ",".join(f'"{one.encode_name}":{value}' for one, value in zip(fields, values, strict=True))
        where = f'{lanes[lane]},"ts":{_microseconds(time_ns)}'
        yield f'{{"ph":"i","cat":"cpu_instant_event","s":"t","name":"[memory]",{where},"args":{{{args}}}}}'


def _events(trace: Trace, marks: Sequence[Mark]) -> Iterator[str]:
    events = trace.events
    names = {number: json.dumps(events.names[number]) for number in np.unique(events.name).tolist()}
    inputs = {number: _inputs(events.input_texts[number]) for number in np.unique(events.inputs).tolist()}
    extras = {
        number: _members(parse_extras(events.extra_texts[number])) for number in np.unique(events.extras).tolist()
    }
    lanes = [f'"pid":{_identifier(pid)},"tid":{_identifier(tid)}' for pid, tid in events.lanes]
    launched = set(events.correlation[events.is_device_work].tolist()) - {0}
    for kind, name, lane, start_ns, end_ns, correlation, external_id, sequence, thread, shapes, extra in zip(
        *(getattr(events, column).tolist() for column in COLUMNS), strict=True
    ):
        args = [*inputs[shapes], *extras[extra]]
        if correlation:
            args.append(f'"correlation":{correlation}')
        if external_id:
            args.append(f'"External id":{external_id}')
        if sequence >= 0:
            args.append(f'"Sequence number":{sequence},"Fwd thread id":{thread}')
        yield _span(_CATEGORIES[kind], names[name], lanes[lane], start_ns, end_ns, ",".join(args))
        if correlation in launched:  # Perfetto draws an arrow from launch to kernel
            phase = '"s"' if kind == Kind.RUNTIME else '"f","bp":"e"'
            where = f'{lanes[lane]},"ts":{_microseconds(start_ns)}'
            yield f'{{"ph":{phase},"id":{correlation},"cat":"ac2g","name":"ac2g",{where}}}'
    yield from _allocations(events, lanes)

    tracks = {
        mark.lane: f'"pid":{_identifier(events.lanes[mark.lane][0])},"tid":{ATTENTION_TRACK}'
        for mark in marks
        if mark.kind == "attention"
    }
    for mark in marks:
        category, lane = (
            ("traceattn", tracks[mark.lane]) if mark.kind == "attention" else ("user_annotation", lanes[mark.lane])
        )
        yield _span(category, json.dumps(mark.name), lane, mark.start_ns, mark.end_ns)
    for track in dict.fromkeys(tracks.values()):
        yield f'{{"ph":"M","name":"thread_name",{track},"args":{{"name":"attention"}}}}'


def trace_json(trace: Trace, marks: Sequence[Mark] = ()) -> bytes:
    # An open end keeps a cut-off trace from passing as a whole one.
    ending = "" if trace.truncated else "\n]}\n"
    return (
        json.dumps(_top_level(trace))[:-1] + ',"traceEvents":[\n' + ",\n".join(_events(trace, marks)) + ending
    ).encode()
