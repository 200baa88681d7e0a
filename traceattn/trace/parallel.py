"""Reading one large local file in several processes.

Every process runs through the whole text, which costs little even if it is compressed, and cuts it into the same
blocks. Whoever reaches a block first decodes it. So a process can join late, and none waits for another.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from traceattn import processes
from traceattn.errors import TraceError
from traceattn.trace import limits
from traceattn.trace.gathering import Gathered, Gatherer
from traceattn.trace.opening import split_head
from traceattn.trace.scanner import Scan, Scanner, last_boundary
from traceattn.trace.source import Progress, Source

PART_BYTES = 24 << 20  # less text than this is not worth another process
EARLY_BYTES = 4 << 20  # unless that can read while this one still imports
USUAL_EXPANSION = 12  # of gzip on traces

# Stricter than the scanner's, since one wrong cut means that all is read again.
_BEFORE_EVENT = re.compile(rb'\}\s*,[\s,]*(?=\{\s*"(?:ph|args|name|cat)")')
_NONE_LEFT = 1 << 62

_started_early: dict[tuple[int, str], "_Crew"] = {}  # by process, since a forked one inherits this, and by path


@dataclass
class Share:
    """What one process read."""

    gathered: Gathered
    scans: dict[int, Scan]  # by block


def read_in_parallel(path: str, workers: int, progress: Progress | None) -> tuple[bytes, list[Share]] | None:
    """The text before the events, and the shares. None if the file is better read in one piece, as when damaged."""
    with ExitStack() as stack:
        crew = _started_early.pop((os.getpid(), path), None)
        if not crew and workers > 1:
            crew = _start(stack, path, helpers=min(workers, _text_bytes(path) // PART_BYTES) - 1)
        return crew.join(progress) if crew else None


@contextmanager
def reading_early(paths: Iterable[str]) -> Iterator[None]:
    """Start on these files now, for `read_trace` to join in later. A command takes as long to import as to read."""
    with ExitStack() as stack:
        stack.callback(_started_early.clear)
        idle_cores = processes.usable_cores() - 1
        for path in dict.fromkeys(str(Path(one)) for one in paths):
            text_bytes = _text_bytes(path)
            helpers = min(idle_cores, 1 + text_bytes // PART_BYTES) if text_bytes >= EARLY_BYTES else 0
            if crew := _start(stack, path, helpers):
                _started_early[os.getpid(), path] = crew
                idle_cores -= helpers
        yield


def _text_bytes(path: str) -> int:
    """Roughly; 0 for all that is not a local file, which might not bear being read twice."""
    with suppress(TraceError):
        # On macOS, all who open a redirected stdin share one position in it.
        if os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/")):  # noqa: PTH113
            with Source(path) as source:
                expansion = USUAL_EXPANSION if source.is_compressed else 1
                return 0 if source.is_database else source.stored_bytes * expansion
    return 0


def _start(stack: ExitStack, path: str, helpers: int) -> "_Crew | None":
    if helpers < 1 or not (context := processes.context()):
        return None
    try:
        next_block = context.Value("q", 0)
        results = [stack.enter_context(processes.in_worker(_read_share, path, next_block)) for _ in range(helpers)]
    except (OSError, ImportError):  # no shared memory, or no more processes allowed
        return None
    return _Crew(path, next_block, results)


@dataclass(frozen=True)
class _Crew:
    path: str
    next_block: Any  # the first that nobody has taken, in shared memory
    results: list[processes.Awaited]

    def join(self, progress: Progress | None) -> tuple[bytes, list[Share]] | None:
        own = _read_share(self.path, self.next_block, progress)
        others = [result() for result in self.results]
        if own is None or None in others:
            return None
        return own[0], [share for _, share in (own, *others)]


def _read_share(path: str, next_block: Any, progress: Progress | None = None) -> tuple[bytes, Share] | None:
    gatherer, scans = Gatherer(), {}
    try:
        with Source(path, progress) as source:
            head, chunks = split_head(source.chunks(reads_ahead=False))
            for block, (pieces, is_last) in enumerate(_blocks(chunks)):
                with next_block.get_lock():
                    if next_block.value == _NONE_LEFT:
                        break
                    if next_block.value != block:
                        continue
                    next_block.value = _NONE_LEFT if is_last else block + 1
                gatherer.block, scanner = block, Scanner(gatherer.add)
                scan = scans[block] = scanner.scan(pieces) if is_last else scanner.scan_block(pieces)
                # A wrong cut looks like damage, and only reading in one piece tells the two apart.
                if scan.unreadable or source.damage or (scan.tail != b"" and not is_last):
                    return None
    except TraceError:
        return None
    finally:
        with next_block.get_lock():
            next_block.value = _NONE_LEFT
    return head, Share(gatherer.finish(), scans)


def _blocks(chunks: Iterator[bytes]) -> Iterator[tuple[list[Any], bool]]:
    """The text in pieces that together hold whole events, and whether they are the last."""
    carried = b""
    for chunk in chunks:
        if cut := last_boundary(_BEFORE_EVENT, chunk):
            yield [carried, memoryview(chunk)[: cut.start() + 1]], False
            carried = chunk[cut.end() :]
        elif len(carried := carried + chunk) > limits.MAX_EVENT_BYTES:
            raise TraceError("it cannot be cut into blocks.")
    yield [carried], True
