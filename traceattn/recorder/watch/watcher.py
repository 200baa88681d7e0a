"""Logs the steps of one process, and takes the traces that are asked for. Nothing here may raise into the training."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
import torch
from torch.utils.data import get_worker_info

from traceattn.recorder.attribution.files import Line, Owner, owner_and_name
from traceattn.recorder.device import gpus_in_use
from traceattn.recorder.messages import say
from traceattn.recorder.ranks import rank, world_size
from traceattn.recorder.recorder import as_trace_error
from traceattn.recorder.script.detection import StepFinder
from traceattn.recorder.watch.activity import Activity
from traceattn.recorder.watch.batching import Batcher
from traceattn.recorder.watch.clock import StepClock
from traceattn.recorder.watch.files import LogThread
from traceattn.recorder.watch.snapping import Snapping
from traceattn.trace.formats.watch import LOG_VERSION, Alive, End, Header, Mark, Request, Snap

STEPS_SLOWED_AFTER_SNAP = 2  # the one in which the trace is written, and the one that refills the device's queue
STEPS_READ_TOGETHER = 32  # A step leaves the CPU's caches cold, so reading its time alone costs several times as much.


class Watcher:
    """Listens from `import torch` on. Only a process that steps an optimizer gets a log."""

    def __init__(self, folder: str, launched_at: float) -> None:
        self._folder = Path(folder)
        self._launched_at = launched_at
        self._process_s = max(0.0, time.time() - launched_at)
        self._zero_s = perf_counter() - self._process_s  # the launch, on a clock that nobody sets
        self._finder = StepFinder(self, modules_until_first_update=False)
        self._activity = Activity()
        self._hooks = ExitStack()
        self._rank: _Rank | None = None
        self._pid = os.getpid()

    def begin(self) -> None:
        self._hooks.callback(self._activity.stop)
        self._activity.start()
        self._hooks.enter_context(self._finder.listening())
        self._finder.leave_modules()
        atexit.register(self._finish)

    def on_step(self, kind: str) -> None:
        try:
            if self._rank:
                self._rank.end_step()
            else:
                self._rank = _Rank(self._folder, self._header(), self._activity, self._zero_s)
                if rank() == 0:
                    say(f"watching the steps. `traceattn report {self._folder}` says where the time goes.")
        except Exception as error:
            problem = _text(error)
            say(f"the training goes on unwatched. {problem}")
            self._finish(problem)

    def on_optimizer(self) -> None:
        pass

    def on_generation(self, part: str) -> None:
        pass

    def adopts_fork(self) -> bool:
        """A child of a process that trains is its helper. That of any other may be the one that trains."""
        if self._rank or get_worker_info() is not None:
            return False
        self._pid = os.getpid()
        self._activity.follow_this_thread()
        # multiprocessing ends a forked child without running atexit.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        return True

    def _header(self) -> Header:
        time_s = round(perf_counter() - self._zero_s, 3)
        header = Header(LOG_VERSION, self._launched_at, round(self._process_s, 3), time_s, rank(), world_size())
        if gpus := gpus_in_use():
            gpu = torch.cuda.get_device_properties(gpus[0])
            return msgspec.structs.replace(header, device=gpu.name, gpu_capacity_bytes=gpu.total_memory)
        return header

    def _finish(self, problem: str | None = None) -> None:
        if os.getpid() == self._pid:
            watched, self._rank = self._rank, None
            with suppress(Exception):
                if watched:
                    watched.finish(problem)
            self._hooks.close()


class _Rank:
    """A process that trains, from the end of its first step on."""

    def __init__(self, folder: Path, header: Header, activity: Activity, zero_s: float) -> None:
        gpu = next(iter(gpus_in_use()), None)
        self._folder = folder
        self._activity = activity
        self._zero_s = zero_s
        self._step = 1  # the last that has ended
        self._ended_s = perf_counter()
        self._clock: StepClock[tuple[Mark | None, float, float]] = StepClock(gpu)
        self._batcher = Batcher(self._step + 1, gpu)
        self._snap: tuple[str, Request, Snapping] | None = None
        self._slowed_until = 0  # the last step that a snap has slowed
        self._is_host_slowed = False  # by an earlier snap, for good
        self._log = LogThread(folder, header, self._status, say)
        activity.begin_step()  # What the first step held is the script's preparation, and says nothing of the usual.

    def end_step(self) -> None:
        began_s, self._ended_s = self._ended_s, perf_counter()
        self._step += 1
        data_wait_s, save_s = self._activity.data_wait_s, self._activity.save_s
        mark = self._activity.end_step(self._step, began_s, self._ended_s)
        if self._step <= self._slowed_until:
            mark = msgspec.structs.replace(mark or Mark(self._step), in_snap=True)
        self._clock.end_step(self._ended_s - began_s, (mark, data_wait_s, save_s))
        is_due, is_asked = self._ended_s - self._zero_s >= self._batcher.due_s, self._snap or self._log.requests
        if is_due or is_asked or self._step % STEPS_READ_TOGETHER == 0:
            for step_s, note in self._clock.finished():
                self._batcher.add(step_s, *note)
        if is_due:
            self._log_steps()
        if is_asked:
            self._serve_snaps()

    def finish(self, problem: str | None) -> None:
        try:
            if self._snap:
                self._end_snap(self._snap, problem or "the training ended before a step was traced.")
            with suppress(RuntimeError):  # The GPU has failed.
                for step_s, note in self._clock.finished():
                    self._batcher.add(step_s, *note)
            for step_s, note in self._clock.unfinished():
                self._batcher.add(step_s, *note)
            if line := self._batcher.take(self._now_s(), with_memory=False):
                self._log.add(line)
        finally:
            mark = self._activity.end_step(self._step + 1, self._ended_s, perf_counter())
            self._log.add(End(self._now_s(), mark, problem))
            self._log.close()

    def _now_s(self) -> float:
        return round(perf_counter() - self._zero_s, 3)

    def _log_steps(self) -> None:
        if line := self._batcher.take(self._now_s(), with_memory=not self._snap):
            self._log.add(line)

    def _status(self, question: str | None) -> Alive:
        idle_s = round(max(0.0, perf_counter() - self._ended_s), 3)
        return Alive(self._now_s(), self._step, idle_s, round(self._batcher.usual_s, 6), question, _main_line())

    def _serve_snaps(self) -> None:
        if not self._snap:
            name, request = self._log.requests[0]
            is_withdrawn = self._log.is_withdrawn(name)
            if request.after_step is not None and self._step < request.after_step and not is_withdrawn:
                return
            self._log.requests.popleft()
            if is_withdrawn:
                return
            if request.after_step is not None and self._step > request.after_step:
                self._tell(name, request, "late")
                return
            snapping = Snapping(
                self._folder / request.folder, request, self._batcher.recent, was_slowed=self._is_host_slowed
            )
            self._snap = name, request, snapping
            self._tell(name, request, "begun")
        self._slowed_until = self._step + STEPS_SLOWED_AFTER_SNAP
        try:
            if not self._snap[2].advance():
                self._end_snap(self._snap, None)
        except Exception as error:  # The log goes on.
            if self._snap:
                self._end_snap(self._snap, _text(error))
        self._activity.begin_step()  # What the snap itself has called is no sign of anything.

    def _end_snap(self, snap: tuple[str, Request, Snapping], problem: str | None) -> None:
        name, request, snapping = snap
        self._snap = None
        try:
            snapping.close()
        except Exception as error:
            problem = problem or _text(error)
        self._is_host_slowed = snapping.slows_host
        self._log_steps()
        if snapping.is_written:
            self._tell(name, request, "written")
        else:
            self._tell(name, request, "failed" if problem else "evaluation", problem)

    def _tell(self, name: str, request: Request, outcome: Any, problem: str | None = None) -> None:
        self._log.add(Snap(self._now_s(), name, request.folder, self._step, outcome, problem, self._is_host_slowed))


def _main_line() -> str | None:
    """The user's own line that the main thread is in."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    for one, number in traceback.walk_stack(frame) if frame else ():
        owner, file = owner_and_name(one.f_code.co_filename)
        if owner == Owner.USER:
            return _encodable(Line(file, number).text)
    return None


def _text(error: Exception) -> str:
    return _encodable(str(as_trace_error(error)))


def _encodable(text: str) -> str:
    """A file's name need not be valid UTF-8, and JSON must."""
    return text.encode(errors="replace").decode()
