"""Records steps that we call (`record_steps`), or a loop that calls us (`Recorder`)."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType

from traceattn.errors import TraceError
from traceattn.recorder.attribution.graphs import watching_captures
from traceattn.recorder.attribution.script_calls import noting_calls
from traceattn.recorder.options import Options, Phase, Progress, silent
from traceattn.recorder.overhead import measure_overhead
from traceattn.recorder.profiling import refuse_running_profiler
from traceattn.recorder.ranks import Peers
from traceattn.recorder.schedule import too_few_steps
from traceattn.recorder.session import MARKED_BY_USER, Origin, Session
from traceattn.recorder.timing import Steps, compilations

ROUNDS = 4
LEAST_STEPS_PER_ROUND = 5


@contextmanager
def noting_for_trace() -> Iterator[None]:
    """Notes what a trace needs from before its profile: the captures of CUDA graphs, and the script's own calls."""
    with watching_captures(), noting_calls():
        yield


def record_steps(
    steps: Mapping[str, Callable[[], object]],
    paths: Mapping[str, Path],
    options: Options,
    progress: Progress | None = None,
) -> dict[str, list[Path]]:
    """Record each step function to its path, and return this rank's files.

    A process stays slower after its first profile, so all are timed before any is profiled. They take turns, so
    that a drift in the machine's speed falls on all alike.
    """
    say = progress or silent
    peers = Peers()
    sessions = {name: Session(paths[name], options, peers, say) for name in steps}
    _check(steps, sessions)

    def run(name: str, phase: Steps[None], doing: str = "") -> None:
        if doing:
            say(f"{doing} ({name})" if len(steps) > 1 else doing)
        with closing(phase):
            for _ in phase:
                steps[name]()
                sessions[name].extras.end_step()

    with ExitStack() as held:
        held.enter_context(noting_for_trace())
        for session in sessions.values():
            held.enter_context(session.destination.claimed())
        for name, session in sessions.items():
            run(name, session.timer.settle(options.skip), "Warming up")
        if options.timed:
            say(f"Timing {options.timed} steps without the profiler")
            gc.collect()
            # A loader's workers would stock up during the others' turns, and so hide a wait for data.
            take_turns = len(steps) > 1 and not peers.any(any(s.timer.loaders.has_workers for s in sessions.values()))
            for turn, count in enumerate(_round_sizes(options.timed) if take_turns else [options.timed]):
                for name in reversed(sessions) if turn % 2 else sessions:
                    run(name, sessions[name].timer.time_steps(count))
            for name, session in sessions.items():
                run(name, session.timer.time_host_issue(session.schedule.host))
        overhead = measure_overhead(options)
        for name, session in sessions.items():
            run(name, session.probe())
        for name, session in sessions.items():
            run(name, session.profile(overhead), f"Profiling {options.active} steps")
    return {name: session.paths for name, session in sessions.items()}


def _check(steps: Mapping[str, object], sessions: Mapping[str, Session]) -> None:
    if not steps:
        raise TraceError("There is no step to record. Pass a function that runs one training step.")
    for name, step in steps.items():
        if not callable(step):
            raise TraceError(f"The step {name!r} is a {type(step).__name__}. Pass the function, without calling it.")
    if len({session.destination.path(0) for session in sessions.values()}) < len(sessions):
        raise TraceError("Two steps would be recorded to the same file. Give each its own path.")
    refuse_running_profiler()


def _round_sizes(timed: int) -> list[int]:
    rounds = max(1, min(ROUNDS, timed // LEAST_STEPS_PER_ROUND))
    return [timed // rounds + (turn < timed % rounds) for turn in range(rounds)]


class Recorder:
    """Records an existing loop: enter it before the loop, and call `step()` at the end of every step.

    Once `done`, `step()` does nothing. If the recording fails midway the loop is left to run on: `problem` is set,
    and raised when the block ends.
    """

    def __init__(
        self,
        path: Path,
        options: Options,
        progress: Progress | None = None,
        *,
        upsets: Callable[[], int] = compilations,
        origin: Origin = MARKED_BY_USER,
        times_only: bool = False,
        on_written: Callable[[], object] = silent,
    ) -> None:
        self.done = False
        self.phase: Phase = "first"  # of the step that is running
        self.problem: TraceError | None = None
        self._options = options
        self._times_only = times_only
        self._say = progress or silent
        self._session = Session(path, options, Peers(), self._say, upsets, origin)
        self._session.on_written = on_written
        self._phases: Steps[None] | None = None
        self._pid = os.getpid()

    @property
    def paths(self) -> list[Path]:
        """The files that this rank has written so far."""
        return list(self._session.paths)

    @property
    def step_ms(self) -> list[float]:
        """The steps that were timed without the profiler."""
        return list(self._session.timer.timing.step_ms)

    def __enter__(self) -> "Recorder":
        if self._phases is not None:
            raise TraceError("A recording can be entered only once. Make a new one.")
        refuse_running_profiler()
        self._phases = self._run()
        self.phase = next(self._phases)
        self._session.extras.begin_step()
        return self

    def note(self, sign: str) -> None:
        """Tell of a sign (see `signs`) that the step has shown."""
        self._session.extras.note(sign)

    def step(self) -> None:
        if self.done or self._is_forked_child():
            return
        if self._phases is None:
            raise TraceError("step() was called before the recording began. Use it in a `with` block.")
        self._session.extras.end_step()
        try:
            if not self._session.profiling:
                refuse_running_profiler()
            self.phase = next(self._phases)
            self._session.extras.begin_step()
        except StopIteration:
            self.done = True
        except Exception as error:  # Not even a fault of our own may cost the user their training.
            self.problem = as_trace_error(error)
            self.close()

    def close(self) -> None:
        """Stop, and write the profiled steps that were finished."""
        self.done = True
        if self._phases is not None and not self._is_forked_child():
            try:
                self._phases.close()
            except Exception as error:
                self.problem = self.problem or as_trace_error(error)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
        # The loop's own error is the one to see, and often the cause of ours.
        if error is not None or self._is_forked_child():
            return
        if self.problem:
            raise self.problem
        if not self._session.extras.steps_run:
            raise TraceError("Nothing was recorded: no step was finished. Call step() at the end of every step.")
        if not self.paths:
            raise TraceError(too_few_steps(self._options, self._session.extras.steps_run))

    def _is_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def _run(self) -> Steps[None]:
        session, schedule = self._session, self._session.schedule
        noting = nullcontext() if self._times_only else noting_for_trace()
        with session.destination.claimed(), session.extras.watching(), noting:
            self._say("Warming up")
            yield from session.timer.settle(schedule.skip)
            if schedule.timed:
                self._say(f"Timing {schedule.timed} steps without the profiler")
                gc.collect()
                yield from session.timer.time_steps(schedule.timed)
                if self._times_only:
                    yield "host"  # An observer learns from the next phase that the timing is over.
                    return
                yield from session.timer.time_host_issue(schedule.host)
            overhead = measure_overhead(self._options)
            yield from session.probe()
            self._say(f"Profiling {schedule.active} steps")
            yield from session.profile(overhead)
        if not session.paths:
            raise TraceError(
                "Nothing was recorded: every profiled step held an evaluation or a checkpoint. Make those rarer."
            )


def as_trace_error(error: Exception) -> TraceError:
    if isinstance(error, TraceError):
        return error
    problem = TraceError(f"The recorder met an unexpected error, and stopped: {type(error).__name__}: {error}")
    problem.__cause__ = error
    return problem
