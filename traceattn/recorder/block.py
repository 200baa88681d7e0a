"""Records the loop in a `with` block, whether or not it marks its steps.

Which it does shows only as it runs. So the recording begins as if it did, and turns to the steps that are found once
a second has gone by unmarked. A mark that comes later still has the last word.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import CodeType, TracebackType

from traceattn.errors import TraceError
from traceattn.recorder.extra_work import signs_wrapped
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import Recorder, as_trace_error
from traceattn.recorder.script.detection import MODULE, StepFinder
from traceattn.recorder.script.intent import mentions_training, names_in
from traceattn.recorder.session import MARKED_BY_USER, Origin

UNMARKED_STEPS = 2  # A loop's first `step()` comes after its first optimizer step.


class BlockRecorder:
    def __init__(self, path: Path, options: Options, code: CodeType) -> None:
        self._path = path
        self._options = options
        self._recorder = Recorder(path, options)
        self._finder = StepFinder(self, modules_until_first_update=True)
        # Calls of the model are no steps in an evaluation before training, nor where one marked step makes many.
        self._takes_module_calls = not mentions_training(code) and "step" not in names_in(code)
        self._hooks = ExitStack()
        self._is_marked = False
        self._kind: str | None = None  # of the found steps that are being recorded
        self._found = 0
        self._problem: TraceError | None = None

    @property
    def done(self) -> bool:
        return self._recorder.done

    @property
    def paths(self) -> list[Path]:
        return self._recorder.paths

    def __enter__(self) -> "BlockRecorder":
        with ExitStack() as stack:
            stack.enter_context(signs_wrapped())
            stack.enter_context(self._finder.listening())
            self._finder.adopt_optimizers()
            if not self._takes_module_calls:
                self._finder.leave_modules()
            self._recorder.__enter__()
            self._hooks = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._hooks:
            self._recorder.close()
        if error is None and self._problem:
            raise self._problem
        if error is None and not self._is_marked and self._kind is None:
            raise TraceError(
                f"Nothing was recorded: the block took {'one' if self._found else 'no'} optimizer step. If its steps "
                "are of another kind, call step() on the recording at the end of each."
            )
        self._recorder.__exit__(kind, error, traceback)

    def step(self) -> None:
        if not self._is_marked:
            self._is_marked = True
            self._finder.stop()
            if self._kind is not None:
                # The step that has just ended is one of those that were to be skipped.
                self._begin_anew(MARKED_BY_USER, steps_over=1)
                return
        self._recorder.step()

    def on_step(self, kind: str) -> None:
        if kind == MODULE and self._finder.updates.has_seen_pass:
            return
        self._found += 1
        if kind == self._kind:
            self._recorder.step()
        elif self._found >= UNMARKED_STEPS:
            steps_over = self._found if self._kind is None else 1
            self._kind = kind
            self._begin_anew(Origin(kind, steps_over), steps_over)
        if self._problem or (self._recorder.done and kind != MODULE):  # Training may yet follow an evaluation.
            self._finder.stop()

    def on_optimizer(self) -> None:
        pass

    def on_generation(self, part: str) -> None:
        self._recorder.note(part)

    def adopts_fork(self) -> bool:
        return False

    def _begin_anew(self, origin: Origin, steps_over: int) -> None:
        try:
            self._recorder.close()
            for path in self._recorder.paths:
                path.unlink(missing_ok=True)
            options = replace(self._options, skip=max(0, self._options.skip - steps_over))
            self._recorder = Recorder(self._path, options, upsets=self._finder.upsets, origin=origin)
            self._recorder.__enter__()
        except Exception as error:  # Not even a fault of our own may cost the user their training.
            self._problem = as_trace_error(error)
