"""Starts the script once, as it is or patched, and says how that went."""

import json
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from traceattn.errors import TraceError
from traceattn.files import atomic_write, scratch_folder
from traceattn.recorder.options import Progress
from traceattn.recorder.script.patched import PATCHED_VARIABLE
from traceattn.recorder.script.plan import Plan
from traceattn.recorder.script.runner import Outcome, run_recorded
from traceattn.recorder.trial.heartbeat import HeartbeatWatch
from traceattn.trace.formats.trial import Observed, RunConfig

LOG_NAME = "output.log"
LOG_TAIL_BYTES = 1 << 16
MOST_ERROR_CHARS = 300

_OBSERVER = "traceattn.recorder.trial.observer:Observer"
_TIMING_OBSERVER = "traceattn.recorder.trial.observer:TimingObserver"
_TRACE_NAME = re.compile(r"rank\d+(\.cycle\d+)?\.json\.gz")
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: ?)?((?:\w+\.)*\w*(?:Error|Exception|Failed|Unsupported)\b(?::.*)?)$", re.M)
# Launchers report their own error after the one that matters.
_LAUNCHER_ERROR = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError|ProcessRaisedException|SignalException)")


@dataclass(frozen=True)
class Start:
    outcome: Outcome
    ranks: tuple[Observed, ...]  # what each has observed
    hung_after_s: float | None  # set if it was stopped for taking no step in so long
    was_restarted: bool
    log: Path

    @property
    def is_recorded(self) -> bool:
        return bool(self.outcome.paths) and self.ended_well

    @property
    def step_ms(self) -> tuple[float, ...]:
        """Of the lowest rank, in a start that was only timed. Empty if that failed."""
        timed = [status.step_ms for status in self.outcome.statuses if status.step_ms]
        return tuple(timed[0]) if timed and self.ended_well and not self.outcome.problem else ()

    @property
    def ended_well(self) -> bool:
        """A script may well fail in its clean-up once we have ended it. That spoils no recording."""
        outcome = self.outcome
        ranks = [status for status in outcome.statuses if status.recording]
        ended_by_us = bool(ranks) and all(status.ended_script for status in ranks)
        return ended_by_us or not (outcome.exit_code or outcome.stopped)

    def output(self) -> str:
        """The end of what the script printed."""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")

    def failure(self) -> str:
        """Why it left no whole recording, in a few words."""
        exit_code = self.outcome.exit_code
        if self.hung_after_s:
            return f"the script hung: it finished no step in {self.hung_after_s:.0f} s, which --hang-after changes"
        if not exit_code:
            problem = self.outcome.problem or "the script ended before its steps were recorded"
            return problem[0].lower() + problem[1:].rstrip(".")
        errors = [line for line in _ERROR_LINE.findall(self.output()) if not _LAUNCHER_ERROR.match(line)]
        if errors:
            cause = "ran out of memory" if re.search(r"out of memory|MemoryError", errors[-1]) else "crashed"
            return f"the script {cause}: {errors[-1].strip()[:MOST_ERROR_CHARS]}"
        with suppress(ValueError):
            name = signal.Signals(exit_code - 128).name
            return f"the script was ended by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")
        return f"the script exited with status {exit_code}"


def remove_earlier_runs(folder: Path, is_run_name: Callable[[str], bool]) -> None:
    """Remove the traces and logs of an earlier trial, and those of its folders that hold nothing else.

    A trial begins with its baseline, and a run with its log. So a folder without those is the user's own, whatever
    its name.
    """
    try:
        logs = [log for log in folder.glob(f"*/{LOG_NAME}") if is_run_name(log.parent.name)]
        if folder / "baseline" / LOG_NAME not in logs:
            return
        for log in logs:
            if log.parent.is_symlink():
                continue
            for path in [*(path for path in log.parent.iterdir() if _TRACE_NAME.fullmatch(path.name)), log]:
                path.unlink()
            if not any(log.parent.iterdir()):
                log.parent.rmdir()
    except OSError as error:
        raise TraceError(
            f"{error.filename}: an earlier run cannot be removed ({error.strerror}). Choose another folder."
        ) from error


def start_script(
    command: Sequence[str],
    plan: Plan,
    *,
    patched: Mapping[str, bytes],
    variables: Mapping[str, str],
    timeout_s: float,
    hang_after_s: float | None = None,
    start_up_s: float = 0.0,
    redraw: bool = False,
    read_masks: bool = False,
    progress: Progress | None = None,
) -> Start:
    """Record into `plan.folder`, with the `patched` texts in place of those files, and with further `variables`.

    The script has hung once it finishes no step for `hang_after_s`. Its first step may take `start_up_s` more.
    """
    log = plan.folder / LOG_NAME
    with atomic_write(log):
        pass  # This makes the folder, or says why it cannot be made.
    hung = False
    with scratch_folder() as heartbeats, scratch_folder() as copies:
        watch = HeartbeatWatch(heartbeats, start_up_s)

        def has_hung() -> bool:
            nonlocal hung
            hung = hung or (hang_after_s is not None and watch.silence_s() > hang_after_s)
            return hung

        config = RunConfig(redraw=redraw, read_masks=read_masks, heartbeat_folder=str(heartbeats))
        observer = _TIMING_OBSERVER if plan.times_only else _OBSERVER
        outcome = run_recorded(
            command,
            replace(plan, quiet=True, observer=observer, observer_spec=msgspec.json.encode(config).decode()),
            timeout_s=timeout_s,
            give_up=has_hung,
            may_restart=not (read_masks or plan.times_only),  # Neither is meant to leave a trace.
            # The order of a set of strings can decide a script's vocabulary, or its classes.
            environment={
                "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
                **variables,
                **_staged(patched, copies),
            },
            own_folders=[heartbeats, copies],
            log=log,
            progress=progress,
        )
    ranks = [
        msgspec.json.decode(status.observer_result, type=Observed)
        for status in outcome.statuses
        if status.recording and status.observer_result
    ]
    was_restarted = (
        outcome.plan.script_steps != plan.script_steps or outcome.plan.optimizer_wait_s != plan.optimizer_wait_s
    )
    return Start(outcome, tuple(ranks) or (Observed(),), hang_after_s if hung else None, was_restarted, log)


def _staged(patched: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """Writes the copies, and returns the variable that leads the script's processes to them."""
    copies = {path: folder / f"{number}.py" for number, path in enumerate(patched)}
    for path, copy in copies.items():
        copy.write_bytes(patched[path])
    return {PATCHED_VARIABLE: json.dumps(copies, default=str)} if copies else {}
