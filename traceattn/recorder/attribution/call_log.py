"""Keeps the places in the user's code from which things were built or called."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType

from traceattn.recorder.attribution.files import Owner, owner_and_name
from traceattn.trace.formats.recording import Place, ScriptCall, Value

MOST_FRAMES = 12  # of the user's, for each call
MOST_CALLS = 400  # distinct ones; a script that makes more, such as an optimizer for each parameter, repeats itself

Values = dict[str, Value]


@dataclass(frozen=True)
class Caller:
    frames: tuple[tuple[CodeType, int, int], ...]  # the user's, the innermost first: code, instruction and line
    library: str | None


@dataclass
class Entry:
    kind: str
    name: str
    caller: Caller
    values: Values = field(default_factory=dict)
    read_later: Callable[[], Values] | None = None  # for an object whose settings are final only once it is in use


class CallLog:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, Caller], Entry] = {}
        self.gatherers: list[Callable[[], list[ScriptCall]]] = []  # of the places that others keep for us

    def note(self, kind: str, name: str, caller: Caller, **values: Value) -> Entry:
        """Calls of one kind from one place share an entry."""
        entry = self._entries.get((kind, name, caller)) or Entry(kind, name, caller)
        entry.values |= values
        if len(self._entries) < MOST_CALLS:
            self._entries[kind, name, caller] = entry
        return entry

    def forget(self, *kinds: str) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if kinds and entry.kind not in kinds}

    def calls(self) -> tuple[ScriptCall, ...]:
        """With whole paths, for a patch."""
        noted = tuple(
            ScriptCall(
                entry.kind,
                entry.name,
                tuple(_place(*frame) for frame in entry.caller.frames),
                entry.caller.library,
                entry.values | (entry.read_later() if entry.read_later else {}),
            )
            for entry in self._entries.values()
        )
        return (*noted, *(call for gather in self.gatherers for call in gather()))

    def stored_calls(self) -> tuple[ScriptCall, ...]:
        """For a trace, which gets shared."""
        stored: list[ScriptCall] = []
        for call in self.calls():
            stack = tuple(Place(owner_and_name(place.file)[1], place.line) for place in call.stack[:1])
            if (brief := ScriptCall(call.kind, call.name, stack, call.library, call.values)) not in stored:
                stored.append(brief)
        return tuple(stored)


def caller_of(frame: FrameType | None, subject: object = None) -> Caller:
    """Who led to `frame`. The frames that construct or call `subject` itself are passed over, and so are our own."""
    while frame and (_is_ours(frame) or (subject is not None and _first_argument(frame) is subject)):
        frame = frame.f_back
    library = None
    if frame and not is_users(frame.f_code.co_filename):
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
    frames: list[tuple[CodeType, int, int]] = []
    while frame and len(frames) < MOST_FRAMES:
        if is_users(frame.f_code.co_filename):
            frames.append((frame.f_code, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return Caller(tuple(frames), library)


@cache
def is_users(filename: str) -> bool:
    return owner_and_name(filename)[0] == Owner.USER


def _is_ours(frame: FrameType) -> bool:
    """Our wrappers, and the decorators with which torch hides a function from its compiler."""
    module = str(frame.f_globals.get("__name__"))
    is_wrapper = module.startswith(("traceattn.", "torch._compile", "torch._dynamo.", "contextlib"))
    return is_wrapper and not is_users(frame.f_code.co_filename)


def _first_argument(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_argcount:
        return frame.f_locals.get(code.co_varnames[0])
    arguments = frame.f_locals.get("args")
    return arguments[0] if isinstance(arguments, tuple) and arguments else None


def _place(code: CodeType, instruction: int, line: int) -> Place:
    end = None
    if sys.version_info >= (3, 11):
        _, end_line, _, end_column = next(islice(code.co_positions(), instruction // 2, None))
        end = None if end_line is None or end_column is None else (end_line, end_column)
    is_file = not code.co_filename.startswith("<")
    return Place(str(Path(code.co_filename).absolute()) if is_file else code.co_filename, line, end)


LOG = CallLog()
