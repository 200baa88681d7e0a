"""One run of the profiler over a few steps. It is repeated if an evaluation or a checkpoint falls into it."""

import os
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from traceattn.recorder.device import drain
from traceattn.recorder.options import Options
from traceattn.recorder.profiling import new_profile
from traceattn.recorder.ranks import process_group
from traceattn.recorder.signals import stops_deferred
from traceattn.recorder.timing import Steps

UNFINISHED_STEP = "traceattn: unfinished step"
LEFT_OUT_STEP = "traceattn: left-out step"


class ProfileRun:
    def __init__(self, options: Options) -> None:
        self.profile: Any = new_profile(options)
        self.first_step = 0  # its number in the recording
        self.step_ms: list[float] = []  # on the host, of each step that has finished
        self.steps_profiled = 0  # of those: the profiler may have been stopped before the last
        self.had_group = False
        self.is_saved = False
        self._started = False
        self._stopped = False
        self._pid = os.getpid()
        self.profile.prepare_trace()

    @property
    def is_ours(self) -> bool:
        """A forked child has a copy of this, which it must neither stop nor write."""
        return os.getpid() == self._pid

    def run(self, first_step: int, count: int) -> Steps[None]:
        self.first_step, self.had_group = first_step, process_group() is not None
        with stops_deferred():
            if not self._stopped:
                self.profile.start_trace()
                self._started = True
        for step in range(first_step, first_step + count):
            start_ns = time.perf_counter_ns()
            with torch.profiler.record_function(_marker(step)):
                yield "active"
            self.step_ms.append((time.perf_counter_ns() - start_ns) / 1e6)
            if not self._stopped:
                self.steps_profiled += 1

    def stop(self) -> None:
        """Can be called at any time, and more than once."""
        if self._stopped or not self.is_ours:
            return
        with stops_deferred():
            self._stopped = True
            try:
                if not self._started:
                    self.profile.start_trace()  # A prepared profiler can be released only by starting and stopping it.
                drain()  # Kineto drops work that ends after the profile does.
            finally:
                self._stop_trace()

    def plain_steps(self, works: Sequence[str | None], *, anywhere: bool) -> range:
        """The first run of profiled steps with no extra work; or the longest, if it may begin `anywhere`."""
        runs, step = [], self.first_step
        for is_plain, group in groupby(work is None for work in works[: self.steps_profiled]):
            count = len(list(group))
            if is_plain and (anywhere or step == self.first_step):
                runs.append(range(step, step + count))
            step += count
        return max(runs, key=len, default=range(0))

    def renamed_markers(self, kept: range) -> dict[str, str]:
        """New names for the markers of all other steps, so that no reader takes them for steps."""
        unfinished = self.first_step + self.steps_profiled
        left_out = {_marker(step): LEFT_OUT_STEP for step in range(self.first_step, unfinished) if step not in kept}
        return left_out | {_marker(unfinished): UNFINISHED_STEP}

    def _stop_trace(self) -> None:
        try:
            self.profile.stop_trace()
        except RuntimeError:
            # After a CUDA error, torch's own wait for the device raises before it has stopped the profiler.
            if torch.autograd._profiler_enabled():
                torch.autograd._disable_profiler()
                torch.autograd.profiler._run_on_profiler_stop()
            raise


def _marker(step: int) -> str:
    return f"ProfilerStep#{step}"
