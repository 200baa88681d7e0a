"""The folder of a watched run, and reading the logs in it.

DIR/traceattn-watch/rank0.TIME.RANDOM.jsonl     a log for each start of each rank
DIR/traceattn-watch/requests/                   what `traceattn snap` is asking of the ranks
DIR/snap1/rank0.json.gz                         the traces
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from traceattn.errors import TraceError
from traceattn.trace.formats.watch import LOG_VERSION, Header, Record

LOGS = "traceattn-watch"
REQUESTS = "requests"
QUESTION_SUFFIX, REQUEST_SUFFIX = ".question", ".request"
SNAP_NAME = re.compile(r"snap([0-9]+)")
_LOG_NAME = re.compile(r"rank\d+\.[\d-]+\.[0-9a-f]+\.jsonl")
_MOST_HEADER_BYTES = 1 << 16

_decode = msgspec.json.Decoder(Record).decode


class Log(NamedTuple):
    path: Path
    header: Header

    @property
    def began_at(self) -> float:
        """When its first step ended, in seconds since 1970."""
        return self.header.launched_at + self.header.time_s


def is_watched(location: str | os.PathLike[str]) -> bool:
    """Whether it is the folder of a watched run, or one of its logs."""
    path = Path(location)
    return os.path.isdir(path / LOGS) or (path.parent.name == LOGS and bool(_LOG_NAME.fullmatch(path.name)))  # noqa: PTH112


def find_logs(folder: Path) -> list[Log]:
    """The earliest first."""
    try:
        paths = [path for path in (folder / LOGS).iterdir() if _LOG_NAME.fullmatch(path.name) and path.is_file()]
    except OSError as error:
        raise TraceError(f"{folder / LOGS}: it cannot be listed ({error.strerror}).") from error
    return sorted((Log(path, header) for path in paths if (header := _header(path))), key=lambda log: log.began_at)


def latest_start(logs: list[Log]) -> list[Log]:
    """The log of each rank of the job that was started last, by rank."""
    world_size = logs[-1].header.world_size
    by_rank: dict[int, Log] = {}
    for log in reversed(logs):
        # Ranks end their first step together, so a rank that comes up again belongs to an earlier start.
        if log.header.rank in by_rank or log.header.world_size != world_size:
            break
        by_rank[log.header.rank] = log
    return [by_rank[rank] for rank in sorted(by_rank)]


class LogReader:
    """Reads a log that may still be growing. Each call of `new_records` goes on where the last one ended."""

    def __init__(self, path: Path, *, last_bytes: int | None = None) -> None:
        self.damaged_lines = 0
        self._path = path
        self._offset = 0 if last_bytes is None else max(0, path.stat().st_size - last_bytes)

    def new_records(self) -> Iterator[Record]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):  # It is being written.
                        return
                    self._offset += len(line)
                    try:
                        yield _decode(line)
                    except (ValueError, RecursionError, msgspec.DecodeError):
                        self.damaged_lines += bool(line.strip())
        except OSError as error:
            raise TraceError(f"{self._path}: it cannot be read ({error.strerror}).") from error


class _Versioned(msgspec.Struct):
    version: int


def _header(path: Path) -> Header | None:
    with suppress(OSError, ValueError, RecursionError, msgspec.DecodeError), path.open("rb") as file:
        line = file.readline(_MOST_HEADER_BYTES)
        if (version := msgspec.json.decode(line, type=_Versioned).version) > LOG_VERSION:
            raise TraceError(f"{path}: it was written by a newer traceattn (log version {version}). Upgrade.")
        return msgspec.json.decode(line, type=Header)
    return None
