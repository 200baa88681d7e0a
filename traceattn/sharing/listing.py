"""The last section of an archive's report.md: all the text in its traces, so that reading it is a whole check.

Nothing tells a user's kernel or op from a library's for sure, so none is left out. The likeliest come first.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from traceattn.sharing.anonymous import is_scalar
from traceattn.trace.events import Kind
from traceattn.trace.extras import parse_extras
from traceattn.trace.formats.recording import Recorded
from traceattn.trace.inputs import parse_inputs
from traceattn.trace.reader import Trace
from traceattn.trace.texts import map_strings

HEADING = "#### All the text in this archive"
_INTRODUCTION = (
    "Besides numbers and traceattn's own wording, the archive's files hold only what is listed here. Read it before "
    "you post the archive."
)
_RANGES, _CODE, _OTHER = "Ranges", "Modules, files and functions", "Metadata and arguments"
_OPS, _KERNELS, _TEMPLATE_WORDS = "Ops and calls", "Kernels", "The words in the names of long C++ kernels"
_GROUP_OF_KIND = {Kind.ANNOTATION: _RANGES, Kind.FRAME: _CODE, Kind.KERNEL: _KERNELS}

# A template's name can run to thousands of characters, and repeats the same few words.
MOST_KERNEL_CHARS = 120
_CPP_PUNCTUATION = re.compile(r"::|[<>(),*& ]")


def listing(traces: Sequence[Trace], settings: Iterable[str]) -> str:
    """In Markdown. `settings` are the user's options, which a report may repeat."""
    groups: dict[str, set[str]] = {one: set() for one in (_RANGES, _CODE, _OTHER, _OPS, _KERNELS, _TEMPLATE_WORDS)}
    groups[_OTHER].update(settings)
    for trace in traces:
        for group, text in _texts(trace):
            groups[group].add(text)
    parts, listed = [HEADING, _INTRODUCTION], {""}
    for title, texts in groups.items():
        if new := sorted(texts - listed):
            parts += [f"**{title}**", _fenced(list(map(visible, new)))]
        listed |= texts
    return "\n\n".join(parts) + "\n"


def visible(text: str) -> str:
    """With an escape for each character that would not show, or would end the line."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def _texts(trace: Trace) -> Iterator[tuple[str, str]]:
    events, header = trace.events, trace.header
    for kind in Kind:
        for number in np.unique(events.name[events.kind == kind]).tolist():
            name = events.names[number]
            if kind == Kind.KERNEL and len(name) > MOST_KERNEL_CHARS and "<" in name:
                yield from ((_TEMPLATE_WORDS, word) for word in _CPP_PUNCTUATION.split(name) if not word.isdecimal())
            else:
                yield _GROUP_OF_KIND.get(kind, _OPS), name
    if header.recording:
        yield from _recorded_texts(header.recording)
    inputs = map(parse_inputs, filter(None, events.input_texts))
    arguments = [(one.dims, one.types, one.values, one.strides) for one in inputs]
    extras = [list(parse_extras(text).values()) for text in events.extra_texts]
    devices = [(key, device.name) for key, device in header.devices.items()]
    others = _strings_in([arguments, extras, devices, events.lanes, header.versions])
    yield from ((_OTHER, text) for text in others if not is_scalar(text))


def _recorded_texts(recording: Recorded) -> Iterator[tuple[str, str]]:
    yield from ((_CODE, text) for text in _strings_in(recording.origins))
    for op in (op for graph in recording.graphs for op in graph.ops):
        yield _RANGES if op.is_range else _OPS, op.name
        arguments = _strings_in([msgspec.json.decode(text) for text in op.inputs if text])
        yield from ((_OTHER, text) for text in arguments if not is_scalar(text))
    yield from ((_CODE, text) for call in recording.calls for text in _strings_in([call.name, call.stack]))
    rest = msgspec.structs.replace(recording, origins=None, graphs=())
    yield from ((_OTHER, text) for text in _strings_in(rest))


def _strings_in(value: object) -> set[str]:
    found: set[str] = set()

    def note(text: str) -> str:
        found.add(text)
        return text

    map_strings(value, note)
    return found


def _fenced(lines: list[str]) -> str:
    """The fence is longer than any run of backticks inside it, so no name can close it."""
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"
