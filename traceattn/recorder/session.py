"""The phases of one step's recording, and the files that they lead to."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from traceattn.errors import TraceError
from traceattn.recorder.attribution.call_log import LOG
from traceattn.recorder.attribution.extra_step import ExtraStep
from traceattn.recorder.attribution.script_calls import settings
from traceattn.recorder.destination import Destination
from traceattn.recorder.device import versions
from traceattn.recorder.extra_work import ExtraWork
from traceattn.recorder.options import Options, Progress, silent
from traceattn.recorder.overhead import Overhead
from traceattn.recorder.probe import Probe, VarlenWatch
from traceattn.recorder.profile_run import ProfileRun
from traceattn.recorder.ranks import Peers, rank, world_size
from traceattn.recorder.schedule import Schedule
from traceattn.recorder.signals import before_stopping, stops_deferred
from traceattn.recorder.timing import MOST_ATTEMPTS, Steps, Timer, compilations
from traceattn.recorder.writing import write_trace
from traceattn.trace.formats.recording import FORMAT_VERSION, KEY, Recorded


@dataclass(frozen=True)
class Origin:
    """What is known of the loop that the steps come from."""

    steps_from: str | None = None  # as in `Recorded`
    steps_before: int = 0  # were over when the recording began
    script_steps: int | None = None  # all that it has
    schedule: Schedule | None = None  # in place of that of the options


MARKED_BY_USER = Origin()


class Session:
    """Whoever runs a step for it calls `extras.end_step()` afterwards."""

    def __init__(
        self,
        path: Path,
        options: Options,
        peers: Peers,
        progress: Progress,
        upsets: Callable[[], int] = compilations,
        origin: Origin = MARKED_BY_USER,
    ) -> None:
        steps_left = None if origin.script_steps is None else origin.script_steps - origin.steps_before
        self.schedule = origin.schedule or Schedule.of(options, steps_left)
        self.destination = Destination(path, options)
        self.extras = ExtraWork(peers)
        self.timer = Timer(peers, self.extras, upsets, may_prolong=not self.schedule.is_tight)
        self.paths: list[Path] = []
        self.on_written: Callable[[], object] = silent
        self.profiling = False  # a profiler that is running is ours
        self.may_profile_evaluation = True  # in the last attempt, which would otherwise leave no trace
        self._options = options
        self._peers = peers
        self._progress = progress
        self._origin = origin
        self._script_steps = origin.script_steps if self.schedule.total_steps < options.total_steps else None
        self._attempts = 1 if self.schedule.is_tight else MOST_ATTEMPTS
        self._steps_written = 0  # to the present cycle's file
        self._probe, self._extra_step = Probe(), ExtraStep()

    def probe(self) -> Steps[None]:
        for _ in range(self._attempts if self.schedule.probe else 0):
            step = self.extras.steps_run
            self.profiling = True
            with self._extra_step.learning(), self._probe.listening():
                yield "probe"
            self.profiling = False
            works = self.extras.in_any_rank(step, [0.0])
            if not any(works):
                return
            if self.extras.left_out():  # Otherwise it may be mere logging: this step's time tells nothing.
                self.extras.leave_out(step, works)
            self._probe, self._extra_step = (
                Probe(),
                ExtraStep(),
            )  # They have listened to more than a step, and would mislead.

    def profile(self, overhead: Overhead) -> Steps[None]:
        """All the cycles. If it is closed early, the steps that were finished are still written."""
        schedule = self.schedule
        for cycle in range(schedule.repeat):
            self._steps_written = 0
            for _ in range(schedule.wait):
                yield "wait"
            for attempt in range(1, self._attempts + 1):
                delay, hoped = self.extras.best_start(schedule.warmup, schedule.active)
                for _ in range(0 if schedule.is_tight else delay):
                    yield "wait"
                yield from self._profile_once(cycle, overhead, is_last=attempt == self._attempts)
                # A rank that is slow to write must not look like a straggler, and all files are about to be read.
                if not self._peers.any(self._steps_written < hoped):
                    break

    def _profile_once(self, cycle: int, overhead: Overhead, *, is_last: bool) -> Steps[None]:
        varlen = VarlenWatch()
        gc.collect()  # A full collection inside one of so few steps would pass for the step's own cost.
        run = ProfileRun(self._options)

        def save(works: Sequence[str | None] | None = None) -> None:
            """With no `works` agreed with the other ranks, the loop is ending."""
            if run.is_saved or not run.is_ours:
                return
            with stops_deferred():
                run.is_saved = True
                run.stop()
                if works is None and run.steps_profiled < self.schedule.active:
                    self._script_steps = self._origin.steps_before + self.extras.steps_run
                works = self.extras.in_steps(run.first_step, run.step_ms) if works is None else works
                self._keep(run, works, cycle, lambda kept: self._recorded(overhead, varlen, kept), is_last=is_last)

        def save_at_signal() -> None:
            try:
                save()
            except TraceError as error:  # It must not be raised in the middle of the user's step.
                self._progress(f"The recording could not be saved: {error}")

        self.profiling = True
        try:
            with before_stopping(save_at_signal):
                self._peers.meet()
                for _ in range(self.schedule.warmup):
                    yield "warmup"
                # A whole evaluation under the profiler could take all the memory.
                self.extras.on_evaluation = None if is_last and self.may_profile_evaluation else run.stop
                # No wait here: the first step must find the device's queue as the later ones do.
                with varlen.listening():
                    yield from run.run(self.extras.steps_run, self.schedule.active)
                run.stop()
                save(self.extras.in_any_rank(run.first_step, run.step_ms))
        finally:
            self.profiling, self.extras.on_evaluation = False, None
            save()

    def _keep(
        self,
        run: ProfileRun,
        works: Sequence[str | None],
        cycle: int,
        recorded: Callable[[range], Recorded],
        *,
        is_last: bool,
    ) -> None:
        """Write the run's plain steps, unless an earlier run had as many."""
        kept = run.plain_steps(works, anywhere=is_last)
        self.extras.leave_out(run.first_step, works)
        if len(kept) <= self._steps_written:
            return
        whole = self._extra_step.add_to(recorded(kept), run.profile, kept.start - run.first_step)
        keys: dict[str, object] = {KEY: msgspec.to_builtins(whole)}
        if not run.had_group:
            # torch adds it only under a process group, and HTA needs a rank.
            keys["distributedInfo"] = {"rank": rank(), "world_size": world_size()}
        path = self.destination.path(cycle)
        if path not in self.paths:  # A repeated profile replaces the file, which is no news.
            self._progress(f"Writing {path.name}")
        write_trace(run.profile, path, keys, run.renamed_markers(kept))
        self._steps_written = len(kept)
        if path not in self.paths:
            self.paths.append(path)
        if cycle == 0:
            self.destination.clear()
        self.on_written()

    def _recorded(self, overhead: Overhead, varlen: VarlenWatch, steps: range) -> Recorded:
        timing = self.timer.timing
        return Recorded(
            version=FORMAT_VERSION,
            step_ms=_rounded(timing.step_ms),
            data_wait_ms=_rounded(timing.data_wait_ms) if any(timing.data_wait_ms) else (),
            iterable_dataset=self.timer.loaders.reads_iterable,
            unsettled=timing.unsettled,
            host_issue_ms=_rounded(timing.host_issue_ms),
            profiler_op_ns=round(overhead.op_ns),
            profiler_launch_ns=None if overhead.launch_ns is None else round(overhead.launch_ns),
            tainted=overhead.profiled_before,
            versions=versions(),
            settings=settings(),
            calls=LOG.stored_calls(),
            left_out=self.extras.left_out(),
            in_every_step=self.extras.in_every_step(),
            script_steps=self._script_steps,
            generation=self.extras.generation(steps),
            steps_from=self._origin.steps_from,
            sdpa=tuple(self._probe.sdpa),
            varlen=varlen.calls(),
            flex=tuple(self._probe.flex),
        )


def _rounded(times_ms: list[float]) -> tuple[float, ...]:
    return tuple(round(ms, 6) for ms in times_ms)
