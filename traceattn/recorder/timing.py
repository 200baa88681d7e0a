"""Times unprofiled steps.

Each phase is a generator in which `yield` means "run one step now", and names the phase. So the same code serves a
step that we call and a loop that calls us.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from traceattn.recorder.device import drain, gpus_in_use
from traceattn.recorder.extra_work import ExtraWork
from traceattn.recorder.options import LEAD_IN_STEPS, Phase
from traceattn.recorder.patching import wrapped
from traceattn.recorder.ranks import Peers


class LoaderWatch:
    """A trace can hide a slow loader: its workers catch up while the profiler starts, and while it slows the host."""

    def __init__(self) -> None:
        self.waited_ns = 0  # by this thread, in all `next(loader)` calls so far
        self.has_workers = False
        self.reads_iterable: bool | None = None  # an IterableDataset; None until a loader is read
        self._latest: Callable[[], Any] = lambda: None  # weak, so that its workers still end with the epoch

    def watching(self) -> AbstractContextManager[None]:
        return wrapped(_BaseDataLoaderIter, "__next__", self._timed)

    def batches_ready(self) -> int:
        """How many batches the workers of the loader last used have in stock."""
        iterator = self._latest()
        try:
            # An entry grows to two items when its batch has arrived out of turn.
            early = sum(len(task) == 2 for task in iterator._task_info.values())
            return early + iterator._data_queue.qsize()
        except (AttributeError, NotImplementedError, OSError):  # no workers, or macOS, which has no qsize
            return 0

    def _timed(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        thread = threading.get_ident()

        def timed_next(iterator: Any) -> Any:
            if threading.get_ident() != thread:
                return original(iterator)
            start_ns = time.perf_counter_ns()
            try:
                return original(iterator)
            finally:
                self.waited_ns += time.perf_counter_ns() - start_ns
                self.has_workers |= iterator._num_workers > 0
                self.reads_iterable = self.reads_iterable or iterator._dataset_kind == _DatasetKind.Iterable
                self._latest = weakref.ref(iterator)

        return timed_next


T = TypeVar("T")
Steps = Generator[Phase, None, T]

QUIET_STEPS = 2  # CUDA graphs are recorded on the calls after the one that compiles
MOST_EXTRA_SKIPS = 50
MOST_ATTEMPTS = 4
STOCK_NOISE_BATCHES = 1


@dataclass
class Timing:
    step_ms: list[float] = field(default_factory=list)
    data_wait_ms: list[float] = field(default_factory=list)
    host_issue_ms: list[float] = field(default_factory=list)
    unsettled: bool = False


def compilations() -> int:
    """A count that rises whenever torch.compile compiles or tunes something."""
    timed_phases = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return sum(len(times) for times in list(timed_phases.values()))


class Timer:
    """Fills a `Timing`. `upsets` counts the events after which steps are not yet typical."""

    def __init__(self, peers: Peers, extras: ExtraWork, upsets: Callable[[], int], *, may_prolong: bool) -> None:
        self.timing = Timing()
        self.loaders = LoaderWatch()
        self._peers = peers
        self._extras = extras
        self._upsets = upsets
        self._may_prolong = may_prolong

    def settle(self, skip: int) -> Steps[None]:
        """Run `skip` steps, and then more until the last few had no upset."""
        owed = 0
        with self.loaders.watching():
            for done in range(skip + MOST_EXTRA_SKIPS if self._may_prolong else skip):
                if done >= skip and not self._peers.any(owed > 0):
                    return
                before = self._upsets()
                yield "skip"
                owed = QUIET_STEPS if self._upsets() != before else max(0, owed - 1)

    def time_steps(self, count: int) -> Steps[None]:
        """Time consecutive steps; again if they compiled, or lived off batches that a loader had stocked up."""
        with self.loaders.watching():
            for _ in range(MOST_ATTEMPTS if self._may_prolong else 1):
                # Work still queued would make the first steps look as fast as the device alone.
                drain()
                clock = _Clock(count)
                for _ in range(LEAD_IN_STEPS):
                    yield "timed"
                first, upsets, stock = self._extras.steps_run, self._upsets(), self.loaders.batches_ready()
                waited_ns = [self.loaders.waited_ns]
                clock.tick()
                for _ in range(count):
                    yield "timed"
                    clock.tick()
                    waited_ns.append(self.loaders.waited_ns)
                ran_down = stock - self.loaders.batches_ready() > STOCK_NOISE_BATCHES
                step_ms = clock.step_ms()
                works = self._extras.in_any_rank(first, step_ms)
                if not self._peers.any(ran_down or self._upsets() != upsets or all(works)):
                    break
            else:
                self.timing.unsettled = True
        self._extras.leave_out(first, works, step_ms)
        self.timing.step_ms += _plain(step_ms, works)
        self.timing.data_wait_ms += _plain([(end - start) / 1e6 for start, end in pairwise(waited_ns)], works)

    def time_host_issue(self, count: int) -> Steps[None]:
        """A host that has just waited is up to 1 ms slower, so several steps follow one wait.

        The later ones may run into a full launch queue. Only the fastest counts.
        """
        drain()
        first, issue_ms = self._extras.steps_run, []
        for _ in range(count):
            start_ns = time.perf_counter_ns()
            yield "host"
            issue_ms.append((time.perf_counter_ns() - start_ns) / 1e6)
        works = self._extras.in_any_rank(first, issue_ms)
        self._extras.leave_out(first, works)
        self.timing.host_issue_ms += _plain(issue_ms, works)


def _plain(times_ms: list[float], works: list[str | None]) -> list[float]:
    """Those of the steps with no extra work."""
    return [ms for ms, work in zip(times_ms, works, strict=True) if work is None]


class _Clock:
    """Marks the ends of steps without waiting for the device.

    A CUDA event takes its time when the host has recorded it and the work before it is done. That is the end of
    the step, whichever of the two is behind:

        host    [ 1 ][ 2 ][ 3 ]
        device   [   1   ]|[   2   ]|[   3   ]|
    """

    def __init__(self, steps: int) -> None:
        gpus = gpus_in_use()
        self._stream = torch.cuda.current_stream(gpus[0]) if gpus else None
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)] if gpus else []
        self._host_ns: list[int] = []
        for event in self._events:
            event.record(self._stream)  # The first use creates it, which must not fall between timed steps.

    def tick(self) -> None:
        if self._events:
            self._events[len(self._host_ns)].record(self._stream)
        self._host_ns.append(time.perf_counter_ns())

    def step_ms(self) -> list[float]:
        if self._events:
            self._events[-1].synchronize()
            step_ms = [start.elapsed_time(end) for start, end in pairwise(self._events)]
        else:
            step_ms = [(end - start) / 1e6 for start, end in pairwise(self._host_ns)]
        start_ns = time.perf_counter_ns()
        drain()
        behind_ms = (time.perf_counter_ns() - start_ns) / 1e6
        if behind_ms > 1 + max(step_ms):
            # A stream that ours never waits for fell more than a step behind, so it sets the pace.
            return [ms + behind_ms / (len(step_ms) + LEAD_IN_STEPS) for ms in step_ms]
        return step_ms
