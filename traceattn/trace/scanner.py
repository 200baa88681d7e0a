"""Cutting the array of events into pieces that decode: whole chunks where possible, single events where not."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any

import msgspec

from traceattn.errors import TraceError
from traceattn.trace import limits, schema

_NEXT_KEY = r'"(?:pid|tid|ph|ts|dur|cat|args|id|s|bp)"\s*:'
# A name may hold anything, so it ends only where another key of the event begins.
_NAME = re.compile(rf'("name"\s*:\s*)"(.*?)"(?=\s*,\s*{_NEXT_KEY}|[\s}}]*\Z)', re.S)
_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_END = r"""(?=\s*(?::|[}\]]|,[\s,]*(?:["{\[}\]\d-]|true|false|null)))"""
_TOKEN = re.compile(
    rf'(?P<string>{_STRING}{_STRING_END}|".*?"{_STRING_END})'
    r"|(?P<bare>[^\s\",:{}\[\]][^\",:{}\[\]\n]*)"
    r"|(?P<no_value>:(?=\s*[,}]))"
    r"|(?P<open_comma>[{\[]\s*,[\s,]*)"
    r"|(?P<comma>,[\s,]*(?=[}\]])|,(?=\s*,))",
    re.S,
)
_LITERAL = re.compile(r"(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false|null)\s*")
_CLEAN_TEXT = re.compile(r'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*')

# The patterns backtrack, so they are kept away from text far longer than any real event.
MAX_REPAIR_BYTES = 32 << 10


def _quoted(text: str) -> str:
    return f'"{text}"' if _CLEAN_TEXT.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def _mend_token(token: re.Match[str]) -> str:
    text = token[0]
    if token.lastgroup == "string":
        return _quoted(text[1:-1])
    if token.lastgroup == "bare":
        return text if _LITERAL.fullmatch(text) else "null"
    return {"no_value": ":null", "open_comma": text[0], "comma": ""}[token.lastgroup or ""]


def mend_name(event: bytes) -> bytes:
    """Escape the event's name: bare quotes, backslashes, control bytes and invalid UTF-8."""
    text = event.decode("utf-8", "replace")
    return _NAME.sub(lambda match: match[1] + _quoted(match[2]), text, count=1).encode()


def mend_tokens(event: bytes) -> bytes:
    """Escape the other strings, turn bare words (inf, nan, N/A, 0x7f) into null and drop stray commas."""
    return _TOKEN.sub(_mend_token, event.decode("utf-8", "replace")).encode()


# Only probably a boundary: strings and lists of objects inside `args` can look the same.
_BOUNDARY = re.compile(rb"\}\s*,[\s,]*(?=\{)")
_EVENT_END = re.compile(rb"\}(?=[\s,]*\{|[\s,]*\]\s*(?:[,}]|\Z))")
_NEXT_EVENT = re.compile(rb'\{\s*"(?:ph|name|args|cat|bp|pid|ts)"\s*:|\]\s*(?:,\s*"traceName"|\}\s*\Z)')
_SEPARATORS = re.compile(rb"[\s,]*")
_ENDS_TRIED = 8
_FUTILE_MENDS = 100
_USUAL_EVENT_BYTES = 4 << 10
_LOOSE_JSON = json.JSONDecoder(strict=False)
_NEAR_END_BYTES = 2 << 10  # a few events
_ZEROED = bytes(64)  # what a failed copy or a crash leaves in place of a block

_TOO_DEEP = "its JSON is nested far deeper than any real trace. The file is damaged."
TOO_LARGE = f"is larger than {limits.MAX_EVENT_BYTES >> 20} MB, far above any real trace. The file is damaged."


@dataclass
class Scan:
    """What was found beside the events."""

    repaired: int = 0
    unreadable: int = 0  # stretches of text, each of which may have held many events
    unreadable_bytes: int = 0
    read_bytes: int = 0
    numbers_as_text: bool = False
    tail: bytes | None = None  # what follows the array; None if it was never closed


class Scanner:
    """Passes each batch of decoded events, with its JSON text, to `emit`."""

    def __init__(self, emit: Callable[[list[Any], bytes], None]) -> None:
        self._emit = emit
        self._scan = Scan()

    def scan(self, chunks: Iterable[bytes]) -> Scan:
        """`chunks` begin just inside the array's opening bracket."""
        try:
            return self._scan_all(iter(chunks))
        except RecursionError:
            raise TraceError(_TOO_DEEP) from None

    def scan_block(self, pieces: Sequence[bytes | memoryview]) -> Scan:
        """For text that should be whole events and nothing else. If it is, the scan's tail is empty."""
        try:
            if self._take_whole(pieces):
                self._scan.tail = b""
            else:
                self._take_singly(b"".join((*pieces, b"]")), final=True)
        except RecursionError:
            raise TraceError(_TOO_DEEP) from None
        return self._scan

    def _scan_all(self, chunks: Iterator[bytes]) -> Scan:
        pending, retry_at_bytes = b"", 0
        for chunk in chunks:
            pending += chunk
            if len(pending) < retry_at_bytes:
                continue
            rest = self._take_batch(pending)
            pending = self._take_singly(pending, final=False) if rest is None else rest
            if self._scan.tail is not None:
                break
            if len(pending) > limits.MAX_EVENT_BYTES:
                raise TraceError(f"one event {TOO_LARGE}")
            # Doubling keeps a huge event from being parsed again for every chunk.
            retry_at_bytes = min(2 * len(pending), limits.MAX_EVENT_BYTES)
        else:
            self._take_singly(pending, final=True)
        if self._scan.tail is not None:
            for chunk in chunks:
                self._scan.tail += chunk
                if len(self._scan.tail) > limits.MAX_EVENT_BYTES:
                    break
        return self._scan

    def _take_batch(self, text: bytes) -> bytes | None:
        """Decode all up to the last boundary in one call and return the rest; None if that fails."""
        cut = last_boundary(_BOUNDARY, text)
        return text[cut.end() :] if cut and self._take_whole([memoryview(text)[: cut.start() + 1]]) else None

    def _take_whole(self, pieces: Sequence[bytes | memoryview]) -> bool:
        batch = b"".join((b"[", *pieces, b"]"))
        try:
            try:
                events = schema.decode_events(batch)
            except msgspec.ValidationError:
                events = schema.decode_events_leniently(batch)
                self._scan.numbers_as_text = True
        except schema.UNDECODABLE:
            return False
        self._scan.read_bytes += len(batch)
        self._emit(events, batch)
        return True

    def _take_singly(self, text: bytes, *, final: bool) -> bytes:
        characters = text.decode("latin-1")  # one character per byte, so that positions carry over
        pieces: list[bytes] = []
        events: list[Any] = []
        position = 0
        while (position := _skip_separators(text, position)) < len(text):
            if text[position] == ord("]"):
                self._scan.tail = text[position + 1 :]
                break
            found = self._read_event(text, characters, position)
            if found:
                start, (event, piece, position) = position, found
                if text.find(_ZEROED, start, position) >= 0:
                    # Mending can take the zeros for a part of a string, and join the events on either side.
                    self._count_unreadable(position - start)
                    continue
                self._scan.read_bytes += position - start
                events.append(event)
                pieces.append(piece)
                continue
            if not final and _may_be_unfinished(characters, position):
                break
            following = _NEXT_EVENT.search(text, position + 1)
            if not following:
                break
            self._count_unreadable(following.start() - position)
            position = following.start()
        self._emit(events, b"[" + b",".join(pieces) + b"]")
        return text[position:]

    @property
    def _is_worth_mending(self) -> bool:
        """An event that cannot be mended takes a millisecond to try, which a hopeless file would multiply."""
        return self._scan.unreadable < _FUTILE_MENDS + self._scan.repaired // _ENDS_TRIED

    def _count_unreadable(self, size_bytes: int) -> None:
        self._scan.unreadable += 1
        self._scan.unreadable_bytes += size_bytes
        if self._scan.unreadable > limits.MAX_UNREADABLE_EVENTS:
            raise TraceError(f"over {limits.MAX_UNREADABLE_EVENTS:,} of its events are beyond repair. Record again.")

    def _read_event(self, text: bytes, characters: str, start: int) -> tuple[Any, bytes, int] | None:
        """The event that begins at `start`, its clean text and its end."""
        if text[start] != ord("{"):
            return None
        ends = _EVENT_END.finditer(text, start, start + MAX_REPAIR_BYTES)
        for end in islice(ends, _ENDS_TRIED if self._is_worth_mending else 1):
            if found := self._decode(text[start : end.end()]):
                return *found, end.end()
        if not isinstance(stop := _parsed_end(characters, start), int):
            return None
        found = self._decode(text[start:stop])
        return found and (*found, stop)

    def _decode(self, piece: bytes) -> tuple[Any, bytes] | None:
        try:
            return schema.decode_event(piece), piece
        except schema.UNDECODABLE:
            pass
        can_mend = len(piece) <= MAX_REPAIR_BYTES and self._is_worth_mending
        versions = [piece]
        for mend in (mend_name, mend_tokens) if can_mend else ():
            versions.append(mend(versions[-1]))
            if found := self._decode_mended(versions[-1]):
                return found
        for version in versions:
            try:
                loose = _LOOSE_JSON.decode(version.decode("utf-8", "replace"))
            except ValueError:
                continue
            clean = schema.coerce(loose)
            if clean is None:
                self._count_unreadable(len(piece))
                return schema.decode_event(b'{"ph":"i"}'), b'{"ph":"i"}'
            return self._decode_mended(clean)
        return None

    def _decode_mended(self, piece: bytes) -> tuple[Any, bytes] | None:
        try:
            event = schema.decode_event(piece)
        except schema.UNDECODABLE:
            return None
        self._scan.repaired += 1
        return event, piece


def last_boundary(pattern: re.Pattern[bytes], text: bytes) -> re.Match[bytes] | None:
    for start in (len(text) - _NEAR_END_BYTES, len(text) - 16 * _NEAR_END_BYTES, 0):
        if found := list(pattern.finditer(text, max(0, start))):
            return found[-1]
    return None


def _skip_separators(text: bytes, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position


class _Unparsed(Enum):
    UNFINISHED = auto()
    MALFORMED = auto()


def _parsed_end(characters: str, start: int) -> int | _Unparsed:
    """Where the JSON value at `start` ends."""
    # On slices, since each error counts the lines before it.
    size = _USUAL_EVENT_BYTES
    while True:
        piece = characters[start : start + size]
        try:
            return start + _LOOSE_JSON.raw_decode(piece)[1]
        except json.JSONDecodeError as error:
            if error.pos <= len(piece) - 16 and not error.msg.startswith("Unterminated"):
                return _Unparsed.MALFORMED
        except ValueError:  # a number of thousands of digits
            return _Unparsed.MALFORMED
        if start + size >= len(characters):
            return _Unparsed.UNFINISHED
        size *= 8


def _may_be_unfinished(characters: str, start: int) -> bool:
    """Whether more text could make the event at `start` readable."""
    return len(characters) - start < MAX_REPAIR_BYTES or _parsed_end(characters, start) == _Unparsed.UNFINISHED
