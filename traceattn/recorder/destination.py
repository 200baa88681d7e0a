"""Which files a recording writes, and what happens to those that are there already.

Paths are tested with os.path in places, since pathlib raises for a name that is too long or a folder that is closed.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.files import atomic_write, home_expanded
from traceattn.recorder.options import Options
from traceattn.recorder.ranks import rank, world_size

_SUFFIX = re.compile(r"(\.json(\.(gz|xz|zst))?|\.gz|\.xz|\.zst)$", re.IGNORECASE)
RANK_FILES_WAIT_S = 60.0


def file_suffix(path: Path) -> re.Match[str] | None:
    """The suffix that makes `path` a trace file; None for a folder."""
    return None if os.path.isdir(path) else _SUFFIX.search(path.name)  # noqa: PTH112


def absolute(path: Path) -> Path:
    """Fixed now, since a step may change the working directory."""
    return home_expanded(path).absolute()


class Destination:
    """A folder gets `rank0.json.gz`, or `rank0.cycle1.json.gz`. A file gets those infixes only where it needs them."""

    def __init__(self, path: Path, options: Options, place: tuple[int, int] | None = None) -> None:
        """`place` is a rank and its world's size. By default they are this process's, which it may learn only later."""
        path = absolute(path)
        self._rank = (lambda: place[0]) if place else rank
        self._world_size = (lambda: place[1]) if place else world_size
        self._options = options
        suffix = file_suffix(path)
        self.folder = path.parent if suffix else path
        self._stem = path.name[: suffix.start()] if suffix else None
        self._suffix = suffix.group() if suffix else ".json.gz"

    def path(self, cycle: int, of_rank: int | None = None) -> Path:
        """The file for a cycle, counted from 0."""
        name = self._name(self._rank() if of_rank is None else of_rank, cycle if self._options.repeat > 1 else None)
        return self.folder / name

    def check(self) -> None:
        """Refuse now what would otherwise fail, or destroy a trace, after all the steps have run."""
        existing = next(folder for folder in (self.folder, *self.folder.parents) if os.path.exists(folder))  # noqa: PTH110
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise TraceError(f"{existing}: is not a folder that can be written to. Choose another path for the trace.")
        if not self._options.overwrite and (earlier := self._earlier()):
            raise TraceError(
                f"{earlier[0]}: already exists. Choose another path, or replace it with --force (overwrite=True)."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Check, and keep every other recording away from this rank's files until the block ends."""
        from filelock import FileLock, Timeout

        self.check()
        lock_path = self.folder / f".{self._name(self._rank(), None)}.lock"
        lock, pid = FileLock(lock_path, timeout=0, thread_local=False), os.getpid()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(NotImplementedError):  # Some cluster file systems have no locks.
                lock.acquire()
        except Timeout:
            raise TraceError(
                f"{self.path(0)}: another recording is about to write this. Choose another path, or wait for it."
            ) from None
        except OSError as error:
            raise TraceError(f"{self.folder}: cannot be written ({error.strerror}). Choose another path.") from error
        try:
            self.check()  # Another may have finished just now.
            yield
        finally:
            if os.getpid() == pid:  # A forked child shares the lock.
                with suppress(OSError):
                    lock_path.unlink()
                lock.release()

    def remove_stale_locks(self) -> None:
        """Those that killed processes have left in the folder. They hold nothing, but are litter."""
        from filelock import FileLock

        for path in self.folder.glob(".rank*.json.gz.lock"):
            # A lock that is held gives a timeout, which is an OSError.
            with suppress(OSError, NotImplementedError), FileLock(path, timeout=0):
                path.unlink()

    def clear(self) -> None:
        """Remove what is left of the recording being replaced, so that a report does not mix the two."""
        if self._options.overwrite:
            for path in self._earlier():
                if path != self.path(0):
                    path.unlink(missing_ok=True)

    def wait_for_ranks(self, since_s: float) -> None:
        """Wait, for a bounded time, until the ranks on this machine have written their first file since `since_s`."""
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        paths = [
            self.path(0, other) for other in range(min(int(local), self._world_size()) if local.isdecimal() else 0)
        ]
        deadline = time.monotonic() + RANK_FILES_WAIT_S
        while time.monotonic() < deadline and not all(p.exists() and p.stat().st_mtime >= since_s for p in paths):
            time.sleep(0.05)

    def _name(self, of_rank: int, cycle: int | None) -> str:
        parts = [] if self._stem is None else [self._stem]
        if self._stem is None or self._world_size() > 1:
            parts.append(f"rank{of_rank}")
        if cycle is not None:
            parts.append(f"cycle{cycle + 1}")
        return ".".join(parts) + self._suffix

    def _earlier(self) -> list[Path]:
        """This rank's files, and in a folder those that no rank of this job would replace."""
        cycles = range(self._options.repeat)
        found = [self.path(cycle) for cycle in cycles if os.path.exists(self.path(cycle))]  # noqa: PTH110
        if self._stem is None and os.path.isdir(self.folder):  # noqa: PTH112
            planned = {self.path(cycle, other) for cycle in cycles for other in range(self._world_size())}
            ours = re.compile(r"rank\d+(\.cycle\d+)?\.json\.gz")
            found += sorted(p for p in self.folder.iterdir() if ours.fullmatch(p.name) and p not in planned)
        return found


class Delivery(ExitStack):
    """Puts traces that a script's ranks wrote elsewhere into their destination, as each rank would have itself."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__()
        self._path, self._options = path, options
        self._claimed: dict[int, Destination] = {}
        self.folder = Destination(path, options).folder
        if not self.folder.exists():
            self.callback(self._remove_empty_folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TraceError(f"{self.folder}: cannot be written ({error.strerror}). Choose another path.") from error

    def claim(self, of_rank: int, ranks: int) -> None:
        if of_rank not in self._claimed:
            destination = Destination(self._path, self._options, (of_rank, ranks))
            self.enter_context(destination.claimed())
            self._claimed[of_rank] = destination

    def deliver(self, staged: Path) -> None:
        """`staged` is the path that the ranks were given in place of ours."""
        folder = Destination(staged, self._options).folder
        traces = [path for path in folder.glob("*") if file_suffix(path)]
        if traces:
            for destination in self._claimed.values():
                destination.clear()
        for trace in traces:
            with trace.open("rb") as source, atomic_write(self.folder / trace.name) as target:
                shutil.copyfileobj(source, target)

    def _remove_empty_folder(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()
