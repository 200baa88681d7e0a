"""Drives a recorder from the steps that are found in one process of a running script."""

import atexit
import multiprocessing.process
import multiprocessing.util
import os
import pkgutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.utils.data import get_worker_info

from traceattn.recorder.extra_work import signs_wrapped
from traceattn.recorder.messages import say
from traceattn.recorder.options import Phase
from traceattn.recorder.patching import wrapped
from traceattn.recorder.ranks import process_group, rank, world_size
from traceattn.recorder.recorder import Recorder, as_trace_error, noting_for_trace
from traceattn.recorder.script.detection import MODULE, OPTIMIZER, StepFinder
from traceattn.recorder.script.intent import seems_to_train
from traceattn.recorder.script.plan import FIRST_STEP, Observer, Plan, from_text
from traceattn.recorder.script.status import Status, publish, read_statuses
from traceattn.recorder.session import Origin

_STEP_WORDS = {OPTIMIZER: "optimizer steps", MODULE: "calls of the outermost module"}
MOST_WARM_UP_CALLS = 5  # before training, which are not worth a message


def follow_this_process(plan_text: str, status_folder: str) -> None:
    Follower(from_text(plan_text, Plan), Path(status_folder)).begin()


class Follower:
    def __init__(self, plan: Plan, status_folder: Path) -> None:
        self._plan = plan
        self._status_folder = status_folder
        self._status = Status.of_this_process()
        self._finder = StepFinder(self, modules_until_first_update=not plan.optimizer_wait_s)
        self._hooks = ExitStack()
        self._observer: Observer | None = None
        self._recorder: Recorder | None = None
        self._kind = ""  # of the recorder's steps
        self._first_call_s: float | None = None
        self._forked_from_a_rank = False

    def begin(self) -> None:
        self._publish()
        if self._plan.observer:
            self._observer = pkgutil.resolve_name(self._plan.observer)(self._plan.observer_spec)
        self._hooks.enter_context(signs_wrapped())
        if not self._plan.times_only:
            self._hooks.enter_context(noting_for_trace())
        self._hooks.enter_context(self._finder.listening())
        self._hooks.enter_context(wrapped(multiprocessing.process.BaseProcess, "join", self._ending_with_children))
        atexit.register(self._finish)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_fork)

    def on_step(self, kind: str) -> None:
        if not self._status.over:
            try:
                if self._recorder and kind == self._kind:
                    self._advance(self._recorder)
                elif kind == OPTIMIZER or not self._awaits_optimizer():
                    self._start(kind)
            except Exception as error:  # Not even a fault of our own may cost the user their training.
                self._status.problem = str(as_trace_error(error))
            if not self._status.problem and not (self._recorder and self._recorder.done):
                return
            self._finish()
        # A short script that may write runs to its end, or an early checkpoint would replace its finished one.
        if not self._plan.keep_running and self._plan.script_steps is None:
            self._end_script()  # If the script carries on regardless, we come here again.
        self._finder.stop()

    def on_optimizer(self) -> None:
        if self._plan.optimizer_wait_s and not self._status.over:
            self._discard()
        self._publish()

    def on_generation(self, part: str) -> None:
        if self._recorder:
            self._recorder.note(part)

    def adopts_fork(self) -> bool:
        """A forked child is left alone, unless it joins a process group of its own: then it is a rank."""
        if self._forked_from_a_rank or not process_group():
            return False
        self._status = Status.of_this_process()
        # multiprocessing ends a forked child without running atexit.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        return True

    def _note_fork(self) -> None:
        self._forked_from_a_rank = process_group() is not None or self._status.recording

    def _awaits_optimizer(self) -> bool:
        """Whether this module call may be an evaluation before training. Profiling one would slow the real steps."""
        self._status.module_steps += 1
        if self._first_call_s is None:
            self._first_call_s = time.monotonic()
        wait_s = self._plan.optimizer_wait_s
        if not wait_s or self._finder.updates.has_seen_pass or not self._seems_to_train:
            return False
        if self._status.module_steps == MOST_WARM_UP_CALLS + 1:
            self._say(f"The script seems to evaluate first. Waiting up to {wait_s:g} s for its optimizer")
        return time.monotonic() - self._first_call_s < wait_s

    @cached_property
    def _seems_to_train(self) -> bool:
        return seems_to_train()

    def _start(self, kind: str) -> None:
        self._discard()
        if self._is_bystander(kind):
            self._finder.stop()
            return
        self._kind = kind
        self._status.recording, self._status.steps = True, FIRST_STEP
        self._publish()
        self._tell_observer("first")
        plan = self._plan
        recorder = Recorder(
            plan.folder,
            plan.options,
            self._say,
            upsets=self._finder.upsets,
            origin=Origin(kind, FIRST_STEP, plan.script_steps),
            times_only=plan.times_only,
            on_written=self._publish,  # SIGTERM may leave no later chance
        )
        self._say(f"Taking {_STEP_WORDS[kind]} as steps")
        self._recorder = recorder.__enter__()

    def _is_bystander(self, kind: str) -> bool:
        """A loader's worker, or a helper of the process that trains. It is neither recorded nor ended."""
        if get_worker_info() is not None:
            return True
        same_rank = [s for s in read_statuses(self._status_folder) if s.rank == rank() and s.pid != os.getpid()]
        if kind == MODULE and not process_group() and any(s.has_optimizer and s.process() for s in same_rank):
            return True
        if any(other.paths or (other.recording and other.process()) for other in same_rank):
            self._say("Another of the script's processes has begun to record, so this one is left alone")
            return True
        return False

    def _advance(self, recorder: Recorder) -> None:
        self._status.steps += 1
        self._tell_observer(recorder.phase)
        recorder.step()

    def _tell_observer(self, phase: Phase) -> None:
        if self._observer:
            self._observer.on_step(phase)

    def _discard(self) -> None:
        """The module calls that were being recorded were only the script's preparation for training."""
        if self._recorder:
            self._recorder.close()
            for path in self._recorder.paths:
                path.unlink(missing_ok=True)
            self._recorder, self._status.recording = None, False

    def _finish(self) -> None:
        status = self._status
        if status.over or status.pid != os.getpid():
            return
        status.over = True
        if self._recorder:
            self._recorder.close()
            status.step_ms = self._recorder.step_ms if self._plan.times_only else []
            if self._recorder.problem:
                status.problem = str(self._recorder.problem)
        try:
            if self._observer and (status.recording or self._finder.has_optimizer):
                status.observer_result = self._observer.result()
        finally:
            # traceattn tells of a problem when the script has ended, if it has heard of it.
            is_heard = self._publish()
            if status.problem and (self._plan.keep_running or not is_heard):
                self._say(status.problem)

    def _ending_with_children(self, join: Callable[..., None]) -> Callable[..., None]:
        """Otherwise the parent of mp.spawn would go on as if the training were complete, and wait for its results."""

        def joined(child: Any, *args: Any, **kwargs: Any) -> None:
            join(child, *args, **kwargs)
            if child.exitcode == 0 and not self._status.ended_script and self._status.pid == os.getpid():
                statuses = read_statuses(self._status_folder)
                if any(status.pid == child.pid and status.ended_script for status in statuses):
                    self._end_script()

        return joined

    def _end_script(self) -> None:
        """As sys.exit would: it passes `except Exception`, and `finally` blocks still run."""
        if self._status.ended_script:  # A bare `except:` has swallowed the first exit, and will swallow this one.
            self._give_up_process()
        else:
            self._status.ended_script = True
            self._publish()
            atexit.register(_leave_process_group)
            # This runs before Python waits for threads and children, which may be waiting for the loop that we ended.
            threading._register_atexit(self._give_up_process)  # type: ignore[attr-defined]
        raise SystemExit(0)

    def _give_up_process(self) -> None:
        if not self._status.may_be_killed and self._status.pid == os.getpid():
            self._status.may_be_killed = True
            self._publish()

    def _publish(self) -> bool:
        status = self._status
        status.rank, status.world_size, status.has_optimizer = rank(), world_size(), self._finder.has_optimizer
        status.paths = self._recorder.paths if self._recorder else []
        return publish(status, self._status_folder)

    def _say(self, text: str) -> None:
        if not self._plan.quiet and rank() == 0:
            say(text)


def _leave_process_group() -> None:
    if dist := process_group():
        dist.destroy_process_group()
