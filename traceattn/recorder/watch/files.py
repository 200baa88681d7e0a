"""A rank's log and the requests for it, served by a thread of their own.

The folder may hold the user's files. So we only add files under new names, and follow no link inside it.
"""

import errno
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from traceattn.recorder.options import Progress
from traceattn.trace.formats.watch import Alive, Header, Record, Request
from traceattn.trace.watched import LOGS, QUESTION_SUFFIX, REQUEST_SUFFIX, REQUESTS

POLL_S = 0.5
QUIET_S = 60.0  # after so long without a line, one says that the process is alive
MOST_WAITING_RECORDS = 1000  # while the disk is full or hangs; then the oldest are dropped
LAST_WRITE_S = 5.0  # the longest that a disk may delay the end of the process
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


def make_folders(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in (folder / LOGS, folder / LOGS / REQUESTS):
        refuse_link(path)
        path.mkdir(exist_ok=True)


def refuse_link(path: Path) -> None:
    if path.is_symlink():
        raise OSError(errno.ELOOP, "it is a link, which traceattn does not follow", str(path))


class LogThread:
    """`status` is called in the thread, with the name of the question that it answers, if any."""

    def __init__(self, folder: Path, header: Header, status: Callable[[str | None], Alive], say: Progress) -> None:
        self.requests: deque[tuple[str, Request]] = deque()  # for the main thread to take, each with its name
        began = time.strftime("%Y%m%d-%H%M%S", time.gmtime(header.launched_at + header.time_s))
        self._folder = folder
        self._path = folder / LOGS / f"rank{header.rank}.{began}.{os.urandom(4).hex()}.jsonl"
        self._header = header
        self._status = status
        self._say = say
        self._waiting: deque[Record] = deque(maxlen=MOST_WAITING_RECORDS)
        self._unwritten = b""
        self._exists = False
        self._has_complained = False
        self._written_s = time.monotonic()
        self._seen: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="traceattn-watch", daemon=True)
        self._thread.start()

    def add(self, record: Record) -> None:
        self._waiting.append(record)

    def is_withdrawn(self, request_name: str) -> bool:
        """Whoever asked has given up."""
        return request_name + REQUEST_SUFFIX not in self._seen

    def close(self) -> None:
        self._closing.set()
        self._thread.join(LAST_WRITE_S)

    def _serve(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # Windows has none
            # A signal that the system gave to this thread would not wake the script from a wait.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            is_last = self._closing.is_set()
            try:
                if not is_last:
                    self._listen()
                self._write()
            except Exception as error:  # It is tried again: a full disk is often emptied.
                if not self._has_complained:
                    self._has_complained = True
                    reason = getattr(error, "strerror", None) or error
                    self._say(f"the log in {self._folder} cannot be written ({reason}). The training goes on.")
            if is_last:
                return
            self._closing.wait(POLL_S)

    def _listen(self) -> None:
        folder, names = self._folder / LOGS / REQUESTS, set()
        # Listing a folder asks a network's file server, where looking for one name can get an answer a minute old.
        with suppress(OSError):
            names = set(os.listdir(folder))  # noqa: PTH208
            new, self._seen = names - self._seen, names
            for name in sorted(new):
                self._take(folder / name)
        if not self._waiting and not self._unwritten and time.monotonic() - self._written_s > QUIET_S:
            self.add(self._status(None))

    def _take(self, path: Path) -> None:
        if path.suffix == QUESTION_SUFFIX:
            self.add(self._status(path.stem))
        elif path.suffix == REQUEST_SUFFIX and path.is_file() and not path.is_symlink():
            with suppress(ValueError, msgspec.DecodeError):
                request = msgspec.json.decode(path.read_bytes(), type=Request)
                if self._path.name in request.logs:
                    self.requests.append((path.stem, request))

    def _write(self) -> None:
        if not self._exists:
            make_folders(self._folder)
            self._path.touch(exist_ok=False)
            self._exists, self._unwritten = True, _line(self._header)
        self._append()
        while self._waiting:
            self._unwritten += _line(self._waiting.popleft())
        self._append()

    def _append(self) -> None:
        """The file is opened each time: closing it sends it to a file server, and a script may close what it finds."""
        if not self._unwritten:
            return
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | _NO_FOLLOW)
        except FileNotFoundError:  # The script has emptied its output folder, so the log begins again.
            self._exists = False
            return
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(descriptor, self._unwritten) :]
        finally:
            os.close(descriptor)
        self._written_s = time.monotonic()


def _line(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"
