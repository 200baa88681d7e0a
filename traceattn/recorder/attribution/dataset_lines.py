"""Samples which line a DataLoader's workers are at. The profiler does not see those processes at all.

A thread in each worker looks at the stack while a batch is being fetched, but only once the timed steps are over. The
workers are forked, and so share a piece of memory with us: its first byte says whether to sample, and each worker
writes its tally to a slot of its own. No lock or pipe joins them, so a worker that dies holds up nobody.
"""

import functools
import mmap
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import msgspec
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch

from traceattn.recorder.attribution.files import Owner, owner_and_name
from traceattn.recorder.patching import wrapped
from traceattn.trace.formats.recording import Place, ScriptCall

SAMPLING_PERIOD_S, IDLE_PERIOD_S = 0.002, 0.05
SLOTS, SLOT_BYTES = 32, 8192  # further workers run the same code, and are not sampled
MOST_LINES = 8  # of each worker
LEAST_SHARE = 0.1  # of the time, for a line to be stored
LEAST_SAMPLES = 10  # fewer say little about where the time goes
IDLE, SAMPLING, CLOSED = range(3)

Spot = tuple[str, int, str, str | None]  # file, line, function, and the package that was running inside it
Tally = list[tuple[Spot, float, int]]  # with the seconds and the number of samples


class DatasetLines:
    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, (1 + SLOTS) * SLOT_BYTES)
        self._sampler: _Sampler | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only workers that are forked while this is in force can be sampled."""
        with (
            wrapped(fetch._MapDatasetFetcher, "fetch", self._sampled),
            wrapped(fetch._IterableDatasetFetcher, "fetch", self._sampled),
        ):
            try:
                yield
            finally:
                self._shared[0] = CLOSED

    def start(self) -> None:
        self._shared[0] = SAMPLING

    def stop(self) -> list[ScriptCall]:
        """The lines that took most of the time, the slowest first."""
        self._shared[0] = IDLE
        seconds, samples = Counter[Spot](), 0
        for slot in range(1, 1 + SLOTS):
            text = self._shared[slot * SLOT_BYTES : (slot + 1) * SLOT_BYTES].rstrip(b"\0")
            with suppress(msgspec.DecodeError, UnicodeError):  # it is empty, or being written
                for spot, spent_s, count in msgspec.json.decode(text, type=Tally):
                    seconds[spot] += spent_s  # type: ignore[assignment]
                    samples += count
        total_s = sum(seconds.values())
        return [
            ScriptCall("dataset-line", function, (Place(file, line),), package, {"share": round(spent_s / total_s, 2)})
            for (file, line, function, package), spent_s in seconds.most_common()
            if file and samples >= LEAST_SAMPLES and spent_s >= LEAST_SHARE * total_s
        ]

    def _sampled(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def sampled(*args: Any) -> Any:
            if (sampler := self._sampler_here()) is None:
                return original(*args)
            sampler.caller = threading.get_ident(), sys._getframe()
            sampler.is_fetching.set()
            try:
                return original(*args)
            finally:
                sampler.is_fetching.clear()
                sampler.caller = None

        return sampled

    def _sampler_here(self) -> "_Sampler | None":
        """A worker's begins to wait at once, as one fetch may outlast all the profiled steps.

        Without workers there is none in the timed steps, nor under the line tracer, which slows Python alone.
        """
        worker = get_worker_info()
        if worker is None and (self._shared[0] != SAMPLING or sys.gettrace()):
            return None
        slot = worker.id + 1 if worker else SLOTS
        if slot <= SLOTS and (self._sampler is None or self._sampler.pid != os.getpid()):
            self._sampler = _Sampler(self._shared, slot)
            with suppress(RuntimeError):  # the system allows no further thread
                self._sampler.start()
        return self._sampler


class _Sampler(threading.Thread):
    def __init__(self, shared: mmap.mmap, slot: int) -> None:
        super().__init__(name="traceattn dataset sampler", daemon=True)
        self.pid = os.getpid()
        self.is_fetching = threading.Event()
        self.caller: tuple[int, FrameType] | None = None  # the thread that fetches, and our own frame in it
        self._shared, self._slot = shared, slot
        self._tally: dict[Spot, tuple[float, int]] = {}

    def run(self) -> None:
        while self._shared[0] != CLOSED:
            if self._shared[0] == IDLE:
                time.sleep(IDLE_PERIOD_S)
            elif self.is_fetching.wait(IDLE_PERIOD_S):
                start_s = time.perf_counter()
                time.sleep(SAMPLING_PERIOD_S)
                # A call that keeps the interpreter's lock delays the sample, which then stands for all that time.
                self._sample(time.perf_counter() - start_s)

    def _sample(self, spent_s: float) -> None:
        if (caller := self.caller) is None:
            return
        spot = _spot_of(sys._current_frames().get(caller[0]), caller[1])
        so_far_s, count = self._tally.get(spot, (0.0, 0))
        self._tally[spot] = so_far_s + spent_s, count + 1
        rows = sorted(((spot, *amounts) for spot, amounts in self._tally.items()), key=lambda row: -row[1])
        rest = (("", 0, "", None), sum(row[1] for row in rows[MOST_LINES:]), sum(row[2] for row in rows[MOST_LINES:]))
        with suppress(UnicodeError):  # in a file's name
            if len(text := msgspec.json.encode([*rows[:MOST_LINES], rest])) <= SLOT_BYTES:
                self._shared[self._slot * SLOT_BYTES : (self._slot + 1) * SLOT_BYTES] = text.ljust(SLOT_BYTES, b"\0")


_owner_of = functools.cache(lambda filename: owner_and_name(filename)[0])


def _spot_of(frame: FrameType | None, outermost: FrameType) -> Spot:
    """The user's innermost line, or else a library's."""
    library: FrameType | None = None
    while frame and frame is not outermost and _owner_of(frame.f_code.co_filename) != Owner.USER:
        if library is None and _owner_of(frame.f_code.co_filename) == Owner.LIBRARY:
            library = frame
        frame = frame.f_back
    if (named := library if frame is outermost else frame) is None:
        return "", 0, "", None
    package = library and str(library.f_globals.get("__name__")).partition(".")[0]
    function = getattr(named.f_code, "co_qualname", named.f_code.co_name)  # from Python 3.11 on
    return named.f_code.co_filename, named.f_lineno or 0, function, package
