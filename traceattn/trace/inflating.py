"""Decompressing gzip quickly, and telling a stream that was cut off from one that was written over."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

try:
    from isal import isal_zlib as zlib  # three times as fast as the standard library's
except ImportError:  # it is built only for x86 and ARM
    import zlib  # type: ignore[no-redef]

GZIP_MAGIC = b"\x1f\x8b"
INPUT_BYTES = 64 << 10
TRAILER_BYTES = 8  # a checksum, then the size of the text modulo 2^32
LIKE_SIZE_FACTOR = 4  # the traces of a job's ranks differ in size by less than this
_WITH_GZIP_HEADER = 31


class Damage(Enum):
    CUT_OFF = auto()
    # It ends early, but as a whole gzip file does. Cut-off files do so by chance, so only garbled text decides.
    CUT_OFF_OR_GARBLED = auto()
    GARBLED = auto()  # any of the text may be wrong
    WRITTEN_OVER = auto()  # a whole stream, followed by the end of a longer one


class BrokenStream(Exception):
    def __init__(self, damage: Damage, detail: str) -> None:
        super().__init__(detail)
        self.damage = damage


class Gunzip:
    """Reads the members of a gzip stream one after another. All text before any damage is returned first."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._member: Any = zlib.decompressobj(_WITH_GZIP_HEADER)
        self._input = b""
        self._last_bytes = b""  # of the input so far
        self._text_bytes = 0

    def read(self, size: int) -> bytes:
        while not self._member.eof or self._start_next_member():
            given = self._input or self._more_input()
            try:
                text = self._member.decompress(given, size)
            except zlib.error as error:  # type: ignore[misc]  # isal's stubs do not say that it is an exception
                self._skip_to_end()
                # A crash can leave zeros where a file was not yet written.
                raise BrokenStream(Damage.GARBLED if any(self._last_bytes) else Damage.CUT_OFF, str(error)) from error
            self._input = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            self._text_bytes += len(text)
            if text:
                return text
            if not given and not self._member.eof:
                raise BrokenStream(
                    Damage.CUT_OFF_OR_GARBLED if self._ends_as_gzip() else Damage.CUT_OFF, "it ends early"
                )
        return b""

    def _start_next_member(self) -> bool:
        self._input = self._input.lstrip(b"\0")
        while len(self._input) < len(GZIP_MAGIC) and (more := self._more_input()):
            self._input = (self._input + more).lstrip(b"\0")
        if self._input.startswith(GZIP_MAGIC):
            self._member = zlib.decompressobj(_WITH_GZIP_HEADER)
            return True
        # Like gzip itself, this ignores other bytes after the end, such as a newline.
        is_long = len(self._input) >= TRAILER_BYTES
        self._skip_to_end()
        if is_long and self._ends_as_gzip():
            raise BrokenStream(Damage.WRITTEN_OVER, "another stream's end follows it")
        return False

    def _more_input(self) -> bytes:
        more = self._read(INPUT_BYTES)
        self._last_bytes = (self._last_bytes + more[-TRAILER_BYTES:])[-TRAILER_BYTES:]
        return more

    def _skip_to_end(self) -> None:
        self._input = b""
        while self._more_input():
            pass

    def _ends_as_gzip(self) -> bool:
        """Whether the last bytes state a size like that of the text so far."""
        stated_bytes = int.from_bytes(self._last_bytes[-4:], "little")
        return self._text_bytes / LIKE_SIZE_FACTOR < stated_bytes < self._text_bytes * LIKE_SIZE_FACTOR
