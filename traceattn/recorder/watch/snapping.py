"""Takes one trace in the middle of a real training."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import psutil

from traceattn.errors import TraceError
from traceattn.recorder.device import drain, gpus_in_use
from traceattn.recorder.options import PROBE_STEPS, Options, silent
from traceattn.recorder.overhead import measure_overhead
from traceattn.recorder.profiling import new_profile, refuse_running_profiler
from traceattn.recorder.ranks import Peers
from traceattn.recorder.schedule import Schedule
from traceattn.recorder.script.detection import OPTIMIZER
from traceattn.recorder.session import Origin, Session
from traceattn.recorder.timing import Steps
from traceattn.trace.formats.watch import Request

T = TypeVar("T")

HOST_STEPS, WARMUP_STEPS = 4, 1  # fewer than a recording's, since the job has long settled
_TEARDOWN = "TEARDOWN_CUPTI"  # Kineto reads it whenever a profile begins or ends
MOST_TEARDOWN_S, _LOOK_S = 3.0, 0.02


class _NoPeers(Peers):
    """The ranks begin at one step and repeat nothing, so none ever has to wait for another."""

    def __init__(self) -> None:
        pass

    def gather(self, value: T) -> list[T]:
        return [value]


class Snapping:
    """`recent` are the usual steps just before, which give the true step: each one's seconds, and its wait for data."""

    def __init__(self, folder: Path, request: Request, recent: Sequence[tuple[float, float]], *, was_slowed: bool):
        self.slows_host = was_slowed  # for as long as the process lives
        self._detaches = request.detach or os.environ.get(_TEARDOWN) == "1"
        self._was_slowed = was_slowed
        self._options = Options(active=request.steps)
        schedule = Schedule(
            host=HOST_STEPS, probe=PROBE_STEPS, warmup=WARMUP_STEPS, active=request.steps, is_tight=True
        )
        self._session = Session(folder, self._options, _NoPeers(), silent, origin=Origin(OPTIMIZER, schedule=schedule))
        self._session.may_profile_evaluation = False  # A whole one could take all the memory.
        self._session.timer.timing.step_ms = [step_s * 1e3 for step_s, _ in recent]
        self._session.timer.timing.data_wait_ms = [wait_s * 1e3 for _, wait_s in recent]
        self._phases = self._run()
        self._has_begun = False

    @property
    def is_written(self) -> bool:
        return bool(self._session.paths)

    def advance(self) -> bool:
        """Call it to begin, and after each step. Says whether it needs another."""
        if not self._session.profiling:
            refuse_running_profiler()
        if self._has_begun:
            self._session.extras.end_step()
        self._has_begun = True
        goes_on = next(self._phases, None) is not None
        self._session.extras.begin_step()
        return goes_on

    def close(self) -> None:
        self._phases.close()

    def _run(self) -> Steps[None]:
        session = self._session
        path = session.destination.path(0)
        if path.parent.is_symlink() or os.path.lexists(path):
            raise TraceError(f"{path}: is there already, or lies behind a link.")
        with session.extras.watching():
            yield from session.timer.time_host_issue(session.schedule.host)
            # With CUPTI still attached, Kineto would tear it down as the next profile begins, and see no kernel.
            with _teardown(False):
                session.extras.on_evaluation = self.close  # The probe is slower still than the profiler.
                yield from session.probe()
                session.extras.on_evaluation = None
                self.slows_host = bool(gpus_in_use())
                overhead = measure_overhead(self._options)
                yield from session.profile(replace(overhead, profiled_before=self._was_slowed))
                if self._detaches and self.slows_host:
                    _detach_cupti()
                    self.slows_host = False


def _detach_cupti() -> None:
    """Ends an empty profile with a teardown.

    Kineto does that in a thread, which waits for the next call of CUDA. A process that ends before then hangs for ever,
    so the calls are made here until that thread has gone.
    """
    with ExitStack() as stopping:
        with new_profile(Options()):
            drain()
            earlier = _threads()
            stopping.enter_context(_teardown(True))
        begun, deadline_s = _threads() - earlier, time.monotonic() + MOST_TEARDOWN_S
        while begun & _threads() and time.monotonic() < deadline_s:
            time.sleep(_LOOK_S)
            drain()


def _threads() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


@contextmanager
def _teardown(is_wanted: bool) -> Iterator[None]:
    earlier = os.environ.get(_TEARDOWN)
    os.environ[_TEARDOWN] = str(int(is_wanted))
    try:
        yield
    finally:
        if earlier is None:
            os.environ.pop(_TEARDOWN, None)
        else:
            os.environ[_TEARDOWN] = earlier
