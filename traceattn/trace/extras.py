"""A kernel's launch geometry, a copy's bytes or a collective's fields, kept as one text for each event."""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from traceattn.trace.inputs import SEPARATOR
from traceattn.trace.schema import MAIN_ARGS, Args

_FIELDS = {field.name: field.encode_name for field in msgspec.structs.fields(Args) if field.name not in MAIN_ARGS}
_values_of = attrgetter(*_FIELDS)


def extras_text(args: Args) -> bytes:
    return SEPARATOR.join(_values_of(args))


@lru_cache(maxsize=4096)
def parse_extras(text: bytes) -> dict[str, Any]:
    """By the trace's own keys. The values are as the file has them, so of any type."""
    extras: dict[str, Any] = {}
    for key, value in zip(_FIELDS.values(), text.split(SEPARATOR), strict=False):
        try:
            extras |= {key: msgspec.json.decode(value)} if value else {}
        except (ValueError, msgspec.DecodeError, RecursionError):
            continue
    return extras
