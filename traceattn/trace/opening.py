"""How a file begins: whether it is a trace, what else it is, and where its events start."""

import re
import shlex
from collections.abc import Iterator
from enum import IntEnum
from itertools import chain
from typing import IO

from traceattn.errors import TraceError
from traceattn.trace import limits
from traceattn.trace.source import Source

EXPORT_ADVICE = "Give the file that torch.profiler's export_chrome_trace() or `traceattn record` writes."
LEGACY_PROCESS = "CPU functions"  # what the legacy format has in place of a process id
LEGACY_FORMAT = (
    "it is in the legacy format of torch.autograd.profiler, which has neither kernels nor launches. Record with "
    "torch.profiler.profile, or with `traceattn record`."
)

_SIGNATURES = (
    (rb"\s*\Z", "it is empty. The profiler may have been stopped before it wrote anything: record again."),
    (rb"(?i)\s*<(!doctype html|html|head|body|\?xml|!--)", "it is a web page (HTML). Download the raw file instead."),
    (rb"version https://git-lfs", "it is a Git LFS pointer. Fetch the real file with `git lfs pull`."),
    (rb"NVR\x00", f"it is a report of Nsight Compute, which times single kernels and no steps. {EXPORT_ADVICE}"),
    (rb"QDSTRM", "it is an unfinished recording of Nsight Systems. Import it with QdstrmImporter, and export that."),
    (rb"\x80[\x02-\x05]", f"it is a pickle, such as a CUDA memory snapshot, and was not opened. {EXPORT_ADVICE}"),
    (rb"(?s).{257}ustar", "it is a tar archive. Unpack it and give the trace or its folder."),
    (rb"BZh\d|PK\x03\x04|7z\xbc\xaf|Rar!", "it is compressed in a form that is not read. Unpack it first."),
    (rb"(?s)\n.{0,60}?[\x00-\x08]", f"it is binary, like a Perfetto protobuf trace. {EXPORT_ADVICE}"),
)


def describe_foreign(head: bytes) -> str | None:
    """What a file that begins with `head` is, if that cannot be the start of a trace."""
    if re.match(rb'\s*(\{\s*("|\Z)|\[[\s,]*(\{|\]|\Z))', head):
        return None
    for signature, description in _SIGNATURES:
        if re.match(signature, head):
            return description
    if b"\0" in head:
        return f"it is binary data, not JSON. {EXPORT_ADVICE}"
    return None  # log lines may precede a trace


def is_nsight_report(source: Source) -> bool:
    """Its format is not published, so only nsys can read it."""
    is_named_so = source.location.endswith((".nsys-rep", ".qdrep")) and not source.begins_with(b"{", b"[")
    return not source.is_database and (is_named_so or source.begins_with(b"NVIDIA Tegra Profiler"))


def how_to_export(source: Source) -> str:
    path = shlex.quote(source.location) if source.plain_path else "REPORT.nsys-rep"
    return (
        f"it is a report of Nsight Systems, which only nsys can read. Export it with `nsys export --type=sqlite {path}`"
        ", and give the .sqlite file that this writes."
    )


_SPAN = re.compile(rb"""["']ph["']\s*:\s*["']X""")
_OTHER_JSON = re.compile(rb"\A(\xef\xbb\xbf)?\s*[\[{]")
_OVERLAP_BYTES = 256  # a match may straddle two chunks


class Content(IntEnum):
    """The likeliest to be what the user meant comes first."""

    TRACE = 0
    BROKEN = 1  # perhaps it was meant to be one
    NSIGHT_REPORT = 2  # it often lies beside its export
    OTHER = 3  # a configuration, a log of losses, a saved report, another program's database


def sniff(location: str, file: IO[bytes] | None = None) -> Content:
    """`file` is read in place of the location, if it is already open."""
    head, tail, read_bytes, has_events = b"", b"", 0, False
    try:
        with Source(location, file=file) as source:
            if source.is_database:
                return _sniff_database(source)
            if is_nsight_report(source):
                return Content.NSIGHT_REPORT
            for chunk in source.chunks():
                text = tail + chunk
                if _SPAN.search(text):
                    return Content.TRACE
                has_events |= b'"traceEvents"' in text
                head, tail, read_bytes = head or chunk, text[-_OVERLAP_BYTES:], read_bytes + len(chunk)
                if read_bytes > limits.MAX_EVENT_BYTES:
                    return Content.TRACE if has_events else Content.OTHER
    except TraceError:
        return Content.BROKEN
    is_whole = tail.rstrip().endswith((b"}", b"]"))
    return Content.OTHER if _OTHER_JSON.match(head) and is_whole and not has_events else Content.BROKEN


def _sniff_database(source: Source) -> Content:
    """One that would have to be unpacked or fetched first is taken on trust."""
    from traceattn.trace.nsight.database import opened

    if source.plain_path is None:
        return Content.TRACE
    with opened(source.plain_path) as export:
        return Content.TRACE if export.is_nsight else Content.OTHER


_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb"\s*\[(?=[\s,]*(\{|\]))")
_KEY_OF_A_REPORT = re.compile(rb'"(verdict|budget_ms|share_of_device)"\s*:')


class NoEventsError(TraceError):
    """The file is text without a `traceEvents` array. It may still be a saved report."""

    def __init__(self, message: str, text: bytes = b"") -> None:
        super().__init__(message)
        self.text = text


def split_head(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The text up to the opening bracket of the events, and the chunks from there on."""
    first = next(chunks, b"").removeprefix(b"\xef\xbb\xbf")
    if foreign := describe_foreign(first):
        raise TraceError(foreign)
    text, searched_bytes = bytearray(first), 0
    limit_bytes = limits.MAX_REPORT_BYTES if _KEY_OF_A_REPORT.search(first, 0, 1 << 16) else limits.MAX_EVENT_BYTES
    while not (start := _BARE_ARRAY.match(text) or _EVENTS_START.search(text, searched_bytes)):
        searched_bytes = max(0, len(text) - _OVERLAP_BYTES)
        if len(text) > limit_bytes or not (more := next(chunks, b"")):
            raise NoEventsError(f"it has no traceEvents, so it is not a profiler trace. {EXPORT_ADVICE}", bytes(text))
        text += more
    return bytes(text[: start.end()]), chain([bytes(text[start.end() :])], chunks)
