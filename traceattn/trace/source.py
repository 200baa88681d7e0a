"""A file, local or remote, as a stream of UTF-8 bytes, whatever it was compressed or saved with."""

import codecs
import lzma
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from traceattn.errors import TraceError
from traceattn.files import MEMBER_SEPARATOR, split_member
from traceattn.trace import limits
from traceattn.trace.inflating import GZIP_MAGIC, BrokenStream, Damage, Gunzip

READ_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
MANY_MEMBERS = 100

_last_large: dict[tuple[object, ...], "Archive"] = {}  # at most one


class Archive:
    def __init__(self, file: IO[bytes] | str, suffixes: tuple[str, ...]) -> None:
        """Members with these `suffixes` are taken for traces, and so is an only member."""
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise BrokenStream(Damage.CUT_OFF_OR_GARBLED, str(error)) from error
        names = [name for name in self._zip.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        self.traces = [name for name in names if name.lower().endswith(suffixes)] or (names if len(names) == 1 else [])
        self._copies = Counter(self.traces)
        self._is_pickle = any(name.endswith("data.pkl") for name in names)

    def open(self, member: str) -> IO[bytes]:
        """An empty name stands for the only trace."""
        if self._is_pickle:
            raise TraceError("it is a pickle written by torch.save, not a trace. Give the profiler's JSON file.")
        if (found := self._copies[member] if member else len(self.traces)) != 1:
            raise TraceError(f"the archive holds {found} traces by that name. Unpack it and give one.")
        try:
            return self._zip.open(member or self.traces[0])
        except zipfile.BadZipFile as error:
            raise BrokenStream(Damage.GARBLED, str(error)) from error


def remembered(file: IO[bytes], suffixes: tuple[str, ...]) -> Archive:
    """For a local file. Opening an archive reads its whole directory, which is too slow for each of many members."""
    status = os.fstat(file.fileno())
    # A forked process must not share the position in the file.
    key = (os.getpid(), file.name, status.st_ino, status.st_size, status.st_mtime_ns)
    if known := _last_large.get(key):
        return known
    archive = Archive(file, suffixes)
    if len(archive.traces) >= MANY_MEMBERS:
        _last_large.clear()
        _last_large[key] = Archive(file.name, suffixes)  # with a file of its own, which stays open
    return archive


CHUNK_BYTES = 512 << 10
TRACE_SUFFIXES = (".json", ".json.gz", ".json.xz", ".json.zst", ".gz", ".xz", ".zst", ".sqlite", ".nsys-rep")
_SQLITE_MAGIC = b"SQLite format 3\0"
_ZIP_MAGIC = b"PK\x03\x04"
_MAGIC_BYTES = 6  # the longest, that of xz

Progress = Callable[[str, int, int], None]  # what is being done, how much of it is done, and its total


class _Stream:
    """Lets any read function be peeked at."""

    def __init__(self, read: Callable[[int], bytes], errors: tuple[type[Exception], ...] = ()) -> None:
        self._read, self._errors = read, errors
        self._peeked = b""

    def peek(self, size: int) -> bytes:
        while len(self._peeked) < size and (more := self._read_on(size - len(self._peeked))):
            self._peeked += more
        return self._peeked

    def read(self, size: int) -> bytes:
        if not self._peeked:
            return self._read_on(size)
        taken, self._peeked = self._peeked[:size], self._peeked[size:]
        return taken

    def _read_on(self, size: int) -> bytes:
        try:
            return self._read(size)
        except self._errors as error:
            damage = Damage.CUT_OFF if isinstance(error, EOFError) else Damage.CUT_OFF_OR_GARBLED
            raise BrokenStream(damage, str(error)) from error


def is_url(location: str) -> bool:
    return "://" in location


def filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise TraceError(f"{url}: this kind of URL cannot be opened ({error}).") from error


def _open(location: str) -> IO[bytes]:
    if is_url(location):
        remote, path = filesystem(location)
        return remote.open(path, "rb")
    return Path(location).open("rb")


def archive_members(location: str) -> list[str]:
    """The locations of the traces in a zip archive; empty for anything else."""
    try:
        # Opening a named pipe only to close it again would end whoever writes to it.
        if not is_url(location) and not Path(location).is_file():
            return []
        with _open(location) as file:
            if not file.seekable() or file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
                return []

            return [f"{location}{MEMBER_SEPARATOR}{name}" for name in Archive(file, TRACE_SUFFIXES).traces]
    except (OSError, BrokenStream, ValueError, NotImplementedError):
        return []  # reading it as a trace names the cause


class Source:
    """Opens `location` and peels off each layer of compression, judging by content and not by name."""

    def __init__(self, location: str, progress: Progress | None = None, *, file: IO[bytes] | None = None) -> None:
        """`file` is read in place of the location, if that is already open."""
        self.location = location
        self._given_file = file
        self.damage: Damage | None = None  # why the compressed stream could not be read to its end
        self._progress = progress
        self._stack = ExitStack()
        self._layers = 0

    def __enter__(self) -> "Source":
        path, member = split_member(self.location)
        try:
            self._file = self._given_file or self._stack.enter_context(_open(path))
            self.stored_bytes = 0
            if self._file.seekable():
                self.stored_bytes = self._file.seek(0, 2)
                self._file.seek(0)
            self._stream = self._decompressed(member)
        except BaseException as error:
            self._stack.close()
            if isinstance(error, FileNotFoundError):
                raise TraceError("there is no such file. Check the path.") from None
            if isinstance(error, BrokenStream | NotImplementedError | RuntimeError | ValueError):
                raise TraceError(f"it cannot be decompressed ({error}). Copy or unpack the file again.") from error
            if isinstance(error, OSError):
                raise TraceError(f"it cannot be read ({error.strerror or error}).") from error
            raise
        self._encoding = _wide_encoding(self._stream.peek(_MAGIC_BYTES))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def is_compressed(self) -> bool:
        return self._layers > 0

    @property
    def plain_path(self) -> Path | None:
        """Where it can be opened again as it is. None if it is compressed, remote or a pipe."""
        is_plain = self.stored_bytes and not (self.is_compressed or self._given_file or is_url(self.location))
        return Path(self.location) if is_plain else None

    @property
    def is_database(self) -> bool:
        return self.begins_with(_SQLITE_MAGIC)

    def begins_with(self, *signatures: bytes) -> bool:
        """Ask before the first chunk is read."""
        try:
            return self._stream.peek(max(map(len, signatures))).startswith(signatures)
        except BrokenStream as error:
            self.damage = error.damage
            return False

    def _decompressed(self, member: str) -> _Stream:
        stream = _Stream(self._file.read)
        while layer := self._next_layer(stream, member):
            self._layers += 1
            if self._layers > limits.MAX_COMPRESSION_LAYERS:
                raise TraceError(f"it is compressed more than {limits.MAX_COMPRESSION_LAYERS} times over. Unpack it.")
            stream = layer
        return stream

    def _next_layer(self, stream: Any, member: str) -> _Stream | None:
        magic = stream.peek(_MAGIC_BYTES)
        if magic.startswith(GZIP_MAGIC):
            return _Stream(Gunzip(stream.read).read)
        if magic == b"\xfd7zXZ\x00":
            import lzma

            return _Stream(lzma.LZMAFile(stream).read1, (EOFError, lzma.LZMAError))
        if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
            import zstandard

            decompressor = zstandard.ZstdDecompressor(max_window_size=limits.MAX_DECOMPRESSOR_BYTES)
            return _Stream(decompressor.stream_reader(stream, read_across_frames=True).read1, (zstandard.ZstdError,))
        if magic.startswith(_ZIP_MAGIC) and not self._layers:
            return self._zip_member(member)
        return None

    def _zip_member(self, member: str) -> _Stream:

        if self._given_file or is_url(self.location):
            archive = Archive(self._file, TRACE_SUFFIXES)
        else:
            archive = remembered(self._file, TRACE_SUFFIXES)
        return _Stream(self._stack.enter_context(archive.open(member)).read, READ_ERRORS)

    def chunks(self, *, reads_ahead: bool = True) -> Iterator[bytes]:
        """The text. With `reads_ahead`, a thread fetches or decompresses each chunk while the last is in use."""
        decoder = codecs.getincrementaldecoder(self._encoding)("replace") if self._encoding else None
        total_bytes = 0
        allowed_bytes = max(limits.FREE_EXPANSION_BYTES, self.stored_bytes * limits.MAX_EXPANSION)
        is_slow = self.is_compressed or is_url(self.location)
        for chunk in self._chunks_ahead() if reads_ahead and is_slow else iter(self._read_chunk, b""):
            total_bytes += len(chunk)
            if self.stored_bytes and total_bytes > allowed_bytes:
                raise TraceError(
                    f"it expands more than {limits.MAX_EXPANSION} times on decompression, which no real trace "
                    "does. If you trust it, unpack it first."
                )
            if self._progress and self.stored_bytes:
                self._progress("Reading", self._file.tell(), self.stored_bytes)
            yield decoder.decode(chunk).encode() if decoder else chunk

    def _chunks_ahead(self) -> Iterator[bytes]:
        if not (chunk := self._read_chunk()):
            return
        yield chunk  # all that a small file has, or a look at how a file begins needs
        from concurrent.futures import ThreadPoolExecutor

        # Decompressors release the GIL. The thread must have ended before the file is closed.
        ahead = self._stack.enter_context(ThreadPoolExecutor(1))
        coming = ahead.submit(self._read_chunk)
        while chunk := coming.result():
            coming = ahead.submit(self._read_chunk)
            yield chunk

    def _read_chunk(self) -> bytes:
        pieces, size = [], 0
        try:
            while size < CHUNK_BYTES and not self.damage and (piece := self._stream.read(CHUNK_BYTES - size)):
                pieces.append(piece)
                size += len(piece)
        except BrokenStream as error:
            self.damage = error.damage
        except OSError as error:
            raise TraceError(f"it cannot be read ({error.strerror or error}).") from error
        return b"".join(pieces)


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32-le" if head[0] else "utf-32-be"
    if head.startswith(codecs.BOM_UTF16_LE) or (head[1:4:2] == b"\0\0" and head[0] in b"{[ \r\n"):
        return "utf-16-le"
    if head.startswith(codecs.BOM_UTF16_BE) or (head[0:4:2] == b"\0\0" and head[1:2] in b"{[ \r\n"):
        return "utf-16-be"
    return None
