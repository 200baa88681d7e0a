"""Rewriting the text that a trace holds, once for each distinct piece."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from traceattn.trace.events import Events, numbering
from traceattn.trace.reader import Trace

Rewrite = Callable[[str], str]
Value = TypeVar("Value")

_NUMBERS = (int, float, type(None))


def map_strings(value: Value, rewrite: Rewrite) -> Value:
    """A copy of nested records, tuples, lists and dicts with every string rewritten, keys included."""
    mapped: Any = value
    if isinstance(value, str):
        mapped = rewrite(value)
    elif isinstance(value, msgspec.Struct):
        fields = ((name, getattr(value, name)) for name in value.__struct_fields__)
        changes = {name: map_strings(one, rewrite) for name, one in fields if not isinstance(one, _NUMBERS)}
        mapped = msgspec.structs.replace(value, **changes)
    elif isinstance(value, dict):
        mapped = {map_strings(key, rewrite): map_strings(one, rewrite) for key, one in value.items()}
    elif isinstance(value, tuple | list):
        items = [one if isinstance(one, _NUMBERS) else map_strings(one, rewrite) for one in value]
        mapped = value._make(items) if hasattr(value, "_make") else type(value)(items)
    return mapped


def with_names(events: Events, names: list[str]) -> Events:
    """With a new text for each of its names. Names that have become equal become one."""
    if names == events.names:
        return events
    number = numbering()
    new_index = np.array([number[name] for name in names], events.name.dtype)
    return replace(events, name=new_index[events.name], names=list(number))


def map_shown_texts(trace: Trace, rewrite: Rewrite) -> Trace:
    """Rewrites all that a report can show. `rewrite` also gets JSON texts, whose quotes it must leave."""
    events, header = trace.events, trace.header

    def rewrite_json(text: bytes) -> bytes:
        return rewrite(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    events = replace(
        with_names(events, list(map(rewrite, events.names))),
        lanes=map_strings(events.lanes, rewrite),
        input_texts=list(map(rewrite_json, events.input_texts)),
        extra_texts=list(map(rewrite_json, events.extra_texts)),
    )
    header = replace(
        header,
        devices={rewrite(key): replace(device, name=rewrite(device.name)) for key, device in header.devices.items()},
        versions=map_strings(header.versions, rewrite),
        recording=map_strings(header.recording, rewrite),
    )
    return replace(
        trace, events=events, header=header, unknown_categories=map_strings(trace.unknown_categories, rewrite)
    )
