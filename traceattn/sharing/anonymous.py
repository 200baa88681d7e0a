"""A whole trace without what could name its owner. Every text that the writer writes passes through here."""

import getpass
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from traceattn.sharing.names import Names
from traceattn.sharing.neutral import NeutralNames
from traceattn.sharing.scrubber import Scrubber
from traceattn.trace.events import ENGINE_PREFIX, Events, Indexes, Kind, numbering
from traceattn.trace.extras import parse_extras
from traceattn.trace.formats.recording import CapturedOp, Module, Origins, Place, Recorded, ScriptCall, Site
from traceattn.trace.inputs import ELEMENT_BYTES, SEPARATOR, parse_inputs
from traceattn.trace.privacy import TENSORBOARD_HOST
from traceattn.trace.reader import Trace
from traceattn.trace.texts import map_strings, with_names

LEAST_CHARS = 3
LEAST_CHARS_INSIDE_A_WORD = 5  # a shorter name is part of too many words
MAX_CHARS = 255  # of a host name
MAX_NAMES = 1000  # keeps the pattern small, whatever a trace holds

# A user's folder can have spaces in its name, which only a following separator tells from the text after the path.
_USER = re.compile(
    r"(?i)(?:(?<![^\W_])(?:home|users|scratch)\w{0,20}[/\\]+|(?<![\w:])~|torchinductor_)"
    r"(?=([\w.@-]{1,40}))(?=([\w.@' -]{1,40})[/\\])?"
)
# Accounts, hosts and folders that name nobody, and whose names mean something else in a trace.
_COMMON_WORD = re.compile(
    r"(?i)root|users?|admin|ubuntu|runner|shared|public|local|localhost|localdomain|internal|host|node|worker|master"
    r"|main|te?mp|cache|data|datasets?|models?|module|train|test|work|logs|runs|checkpoints|python|(py)?torch|cuda"
    r"|gpu|cpu|nvidia|triton|flash|cudnn|math|efficient|attention|mask|causal|padding|optimizer"
)


def users_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for found in _USER.findall(text) for name in found}


def hosts_in(file_names: Iterable[str], stated: Iterable[str]) -> set[str]:
    """Each also as its first label, and as its domain."""
    hosts = {*stated, *(host for name in file_names for host in TENSORBOARD_HOST.findall(name))}
    domains = {host.partition(".")[2] for host in hosts}
    return hosts | {host.partition(".")[0] for host in hosts} | {domain for domain in domains if "." in domain}


def this_machine() -> set[str]:
    """Whoever shares a trace has usually recorded it too."""
    names = hosts_in((), [socket.gethostname()])
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names


def identity_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Finds them in any letter case, and with any punctuation between their parts."""
    telling = {
        name
        for name in (name.strip(" .-_") for name in names)
        if LEAST_CHARS <= len(name) <= MAX_CHARS and not _COMMON_WORD.fullmatch(name) and re.search(r"[^\W\d_]", name)
    }
    patterns = []
    for name in sorted(telling, key=lambda name: (-len(name), name))[:MAX_NAMES]:
        parts = r"[\W_]?".join(map(re.escape, re.findall(r"[^\W_]+", name)))
        patterns.append(parts if len(name) >= LEAST_CHARS_INSIDE_A_WORD else rf"(?<![^\W\d_]){parts}(?![^\W\d_])")
    return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)


# The profiler writes an op's scalar arguments as text. All else in their place is a string that the user passed.
_SCALARS = re.compile(r"(?:[-+.,\[\]()\d ej]|True|False|None|inf|nan)*")
_NUMBERED_LANE = re.compile(r"(?:stream |GPU |CPU )?-?\d{1,20}")
_MAX_DEPTH = 4  # of lists in an argument
_INPUT_PARTS = 4


def names_for(traces: Sequence[Trace], locations: Iterable[str], *, neutral: bool) -> Names:
    """What scrubs these traces. `locations` are their files, whose paths can tell the user and the host too."""
    paths = [*locations, *(trace.header.trace_name for trace in traces)]
    texts = list(paths)
    for trace in traces:
        texts += trace.events.names
        texts += [text.decode(errors="replace") for text in (*trace.events.input_texts, *trace.events.extra_texts)]
        texts.append(repr((trace.header.recording, trace.header.versions, trace.events.lanes)))
    stated = [name for trace in traces for name in trace.header.identities]
    identities = users_in(texts) | hosts_in(paths, stated) | this_machine()
    return Names(Scrubber(identity_pattern(identities)), NeutralNames(_autograd_functions(traces)) if neutral else None)


def _autograd_functions(traces: Sequence[Trace]) -> set[str]:
    """The ops that may be an autograd Function's forward pass: it has a sequence number, or a backward pass."""
    found = set()
    for trace in traces:
        events, recording = trace.events, trace.header.recording
        captured = [op for graph in (recording.graphs if recording else ()) for op in graph.ops]
        found |= {events.names[number] for number in np.unique(events.name[events.sequence >= 0]).tolist()}
        found |= {op.name for op in captured if op.sequence >= 0}
        names = (name.removeprefix(ENGINE_PREFIX) for name in (*events.names, *(op.name for op in captured)))
        found |= {name.removesuffix("Backward") for name in names if name.endswith("Backward")}
    return found


def anonymised(trace: Trace, names: Names) -> Trace:
    events, header, scrubber = trace.events, trace.header, names.scrubber
    lane_numbers = numbering()

    def lane(text: str) -> str:
        return text if _NUMBERED_LANE.fullmatch(text) else f"unnamed {lane_numbers[text] + 1}"

    def version(text: str) -> str:
        return scrubber.without_identities(scrubber.without_locations(text, is_version=True))

    events = replace(
        _with_scrubbed_names(events, names),
        lanes=map_strings(events.lanes, lane),
        input_texts=_in_use(events.input_texts, events.inputs, lambda text: _inputs(text, scrubber)),
        extra_texts=_in_use(events.extra_texts, events.extras, lambda text: _extras(text, scrubber)),
    )
    header = replace(
        header,
        devices={lane(key): replace(device, name=scrubber(device.name)) for key, device in header.devices.items()},
        versions=map_strings(header.versions, version),
        recording=header.recording
        and _recording(header.recording, names, map_strings(header.recording.versions, version)),
    )
    return replace(trace, events=events, header=header)


def _with_scrubbed_names(events: Events, names: Names) -> Events:
    scrubbed = [""] * len(events.names)
    # A name that a range or a frame shares with an op is treated as theirs, which is the stricter way.
    for kind in sorted(Kind, key=lambda kind: kind in (Kind.ANNOTATION, Kind.FRAME)):
        for number in np.unique(events.name[events.kind == kind]).tolist():
            scrubbed[number] = names.of_event(kind, events.names[number])
    return with_names(events, scrubbed)


def _in_use(texts: list[bytes], used: Indexes, scrub: Callable[[bytes], bytes]) -> list[bytes]:
    numbers = set(np.unique(used).tolist())
    return [scrub(text) if number in numbers else b"" for number, text in enumerate(texts)]


def _numbers_only(value: Any, scrubber: Scrubber, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [_numbers_only(item, scrubber, depth + 1) for item in value]
    if value is None or isinstance(value, int | float) or (isinstance(value, str) and is_scalar(value)):
        return value
    scrubber.note("arguments that are text", str(value))
    return ""


def is_scalar(text: str) -> bool:
    return _SCALARS.fullmatch(text) is not None and not re.search(r"\.\d+\.", text)  # the latter: an IP address


def _inputs(text: bytes, scrubber: Scrubber) -> bytes:
    inputs = parse_inputs(text + SEPARATOR * _INPUT_PARTS)
    types = [
        name if inputs.dtype(position) in ELEMENT_BYTES else scrubber(name) if isinstance(name, str) else ""
        for position, name in enumerate(inputs.types)
    ]
    dims, values, strides = (_numbers_only(part, scrubber) for part in (inputs.dims, inputs.values, inputs.strides))
    return SEPARATOR.join(msgspec.json.encode(part) if part else b"" for part in (dims, types, values, strides))


def _extras(text: bytes, scrubber: Scrubber) -> bytes:
    """A collective's name, dtype and group are text. All else is numbers."""
    parts = []
    for part in text.split(SEPARATOR):
        value = next(iter(parse_extras(part).values()), None)
        value = scrubber(value) if isinstance(value, str) else _numbers_only(value, scrubber)
        parts.append(b"" if value is None else msgspec.json.encode(value))
    return SEPARATOR.join(parts)


def _recording(recording: Recorded, names: Names, versions: dict[str, str]) -> Recorded:
    """Fields that are not named here get the plain scrubbing, so that a new one is never missed."""
    rest = msgspec.structs.replace(recording, origins=None, graphs=(), versions={}, parameters=(), calls=())
    parameters = tuple(
        msgspec.structs.replace(map_strings(one, names.plain), optimizer=names.optimizer(one.optimizer))
        for one in recording.parameters
    )
    graphs = tuple(
        msgspec.structs.replace(graph, ops=tuple(_captured(op, names) for op in graph.ops))
        for graph in recording.graphs
    )
    origins = recording.origins and _origins(recording.origins, names)
    rest = map_strings(rest, names.plain)
    calls = tuple(_script_call(call, names) for call in recording.calls)
    return msgspec.structs.replace(
        rest, origins=origins, graphs=graphs, versions=versions, parameters=parameters, calls=calls
    )


def _script_call(call: ScriptCall, names: Names) -> ScriptCall:
    """Its class, its dataset's class and its file may be the user's own."""
    rest = map_strings(msgspec.structs.replace(call, name="", stack=()), names.plain)
    name = call.name and (names.optimizer if call.kind == "optimizer" else names.module_class)(call.name)
    dataset = call.values.get("dataset")
    values = rest.values | ({"dataset": names.module_class(dataset)} if isinstance(dataset, str) else {})
    stack = tuple(Place(names.source(place.file) or "", place.line) for place in call.stack)
    return msgspec.structs.replace(rest, name=name, stack=stack, values=values)


def _origins(origins: Origins, names: Names) -> Origins:
    modules = (Module(names.module_path(one.path), names.module_class(one.type), one.parent) for one in origins.modules)
    sites = (Site(one.module, names.source(one.source), names.source(one.library_source)) for one in origins.sites)
    return msgspec.structs.replace(origins, modules=tuple(modules), sites=tuple(sites))


def _captured(op: CapturedOp, names: Names) -> CapturedOp:
    inputs = _inputs(SEPARATOR.join(text.encode(errors="replace") for text in op.inputs), names.scrubber)
    return msgspec.structs.replace(
        op,
        name=names.of_event(Kind.ANNOTATION if op.is_range else Kind.OP, op.name),
        inputs=tuple(inputs.decode().split(SEPARATOR.decode())) if op.inputs else (),
    )
