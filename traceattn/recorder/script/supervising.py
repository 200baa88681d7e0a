"""Runs a command, passes signals on to it, and sees to it that its processes end."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Literal

import psutil

from traceattn.errors import TraceError
from traceattn.recorder.script.status import is_alive, read_statuses
from traceattn.recorder.signals import handling_stops

Stopped = Literal["timeout", "interrupted", "terminated"]

POLL_S = 0.2  # rare enough to take nothing from the steps that are being timed
# Once the recording processes have gone, a launcher needs this long to notice and tidy up. torchrun takes up to 5 s.
LAUNCHER_EXIT_S = 10.0
RANK_EXIT_S = 60.0  # for ranks that outlive their parent, as Lightning's do, and may still be writing
KILL_AFTER_S = 5.0
SIGNAL_EXIT_BASE = 128  # a shell reports death by signal n as 128 + n


class Supervisor:
    """With a `log` the command is kept apart from the terminal, and none of its processes outlives `run`."""

    def __init__(self, status_folder: Path, *, keep_running: bool, log: Path | None, stdout: IO[str] | None) -> None:
        self.stopped: Stopped | None = None
        self.status_folder = status_folder
        self._keep_running = keep_running
        self._log = log
        self._stdout = stdout
        self._signals: list[int] = []
        self._signals_passed_on = 0

    def run(self, command: Sequence[str], environment: Mapping[str, str], is_overdue: Callable[[], bool]) -> int:
        """The command's exit code, as a shell would report it; 0 if it was ended because the recording is over."""
        with handling_stops(self._signals.append):
            root = self._start(command, environment)
            try:
                outlived_recording = self._watch(root, is_overdue)
                if root.returncode is not None:
                    # After a crash the other ranks are stuck in a collective. After a signal they may be writing.
                    self._wait_for_ranks(RANK_EXIT_S if root.returncode == 0 or self._signals else KILL_AFTER_S)
            finally:
                self._end_processes(root)
        if self._signals:
            self._note_signal()
        if outlived_recording:
            return 0
        return root.returncode if root.returncode >= 0 else SIGNAL_EXIT_BASE - root.returncode

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        try:
            if self._log is None:
                return subprocess.Popen(command, env=environment, stdout=self._stdout)
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("wb") as log:
                return subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            raise TraceError(f"{error.filename or command[0]}: cannot be started ({error.strerror}).") from error

    def _watch(self, root: "subprocess.Popen[bytes]", is_overdue: Callable[[], bool]) -> bool:
        """Wait until the command has ended or is to be ended. Says whether it ran on after the recording."""
        recorders_gone_s = None
        while root.poll() is None:
            time.sleep(POLL_S)
            if len(self._signals) > self._signals_passed_on:
                self._note_signal()
                # A script in the user's sight may take as long as it likes to save its work, until they ask again.
                if self._log or self._signals_passed_on:
                    return False
                self._pass_on_signal(root)
            elif is_overdue():
                self.stopped = "timeout"
                return False
            elif not self._recorders_have_gone():
                recorders_gone_s = None
            elif recorders_gone_s is None:
                recorders_gone_s = time.monotonic()
            elif time.monotonic() - recorders_gone_s > LAUNCHER_EXIT_S:
                return root.poll() is None
        return False

    def _note_signal(self) -> None:
        self.stopped = "interrupted" if self._signals[0] == signal.SIGINT else "terminated"

    def _pass_on_signal(self, root: "subprocess.Popen[bytes]") -> None:
        self._signals_passed_on = 1
        number = self._signals[0]
        if number != signal.SIGINT or not _terminal_sent_it():
            # To the ranks too: mp.spawn's parent would die at once, and pass nothing on.
            _signal_all({*_process_of(root), *self._ranks()}, lambda process: process.send_signal(number))

    def _recorders_have_gone(self) -> bool:
        if self._keep_running:
            return False
        statuses = read_statuses(self.status_folder)
        recorders = [status for status in statuses if status.recording and not status.may_be_killed]
        return any(status.ended_script for status in statuses) and not any(status.process() for status in recorders)

    def _ranks(self) -> list[psutil.Process]:
        statuses = read_statuses(self.status_folder)
        return [process for status in statuses if status.recording and (process := status.process())]

    def _wait_for_ranks(self, wait_s: float) -> None:
        _wait_for_end(self._ranks(), wait_s, lambda: len(self._signals) > self._signals_passed_on)

    def _end_processes(self, root: "subprocess.Popen[bytes]") -> None:
        """What a script has left running on purpose is spared, if it ended by itself and in the user's sight."""
        # A process group would not do: torchrun and deepspeed give each worker a session of its own.
        processes = {*_process_of(root), *self._ranks()}
        if self._log or self.stopped:
            processes |= {process for status in read_statuses(self.status_folder) if (process := status.process())}
        for process in list(processes):
            with suppress(psutil.Error):
                processes.update(process.children(recursive=True))
        _signal_all(processes, psutil.Process.terminate)
        _wait_for_end(processes, KILL_AFTER_S)
        _signal_all(processes, psutil.Process.kill)
        if self._log and hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(root.pid, signal.SIGKILL)  # orphans that never imported torch
        root.wait()
        _wait_for_end(processes, KILL_AFTER_S)


def _process_of(root: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    return [psutil.Process(root.pid)] if root.poll() is None else []


def _signal_all(processes: Iterable[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            send(process)


def _wait_for_end(processes: Iterable[psutil.Process], wait_s: float, give_up: Callable[[], bool] = bool) -> None:
    # psutil.wait_procs would take the command's exit code away from subprocess, and would wait for zombies.
    deadline_s = time.monotonic() + wait_s
    while any(map(is_alive, processes)) and time.monotonic() < deadline_s and not give_up():
        time.sleep(POLL_S / 10)


def _terminal_sent_it() -> bool:
    """Ctrl-C goes to every process in the terminal's foreground, so the script has had it already."""
    if sys.platform == "win32":
        return True
    with ExitStack() as stack, suppress(OSError):
        terminal = os.open("/dev/tty", os.O_RDONLY)
        stack.callback(os.close, terminal)
        return os.tcgetpgrp(terminal) == os.getpgrp()
    return False
