"""Lets many runs share one GPU by turns, so that one can import and compile while another is being timed.

It does nothing unless the variable TURNS_FILE names a file to lock.
"""

import fcntl
import os
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch

LOOK_EVERY_S = 0.2

_waited_s = 0.0


def take_turn() -> None:
    """Wait for the GPU, before its first use. The turn pauses while torch.compile works, and ends with the profile."""
    if "TURNS_FILE" not in os.environ:
        return
    from torch._dynamo import callback_handler

    lock = os.open(os.environ["TURNS_FILE"], os.O_RDWR | os.O_CREAT)

    def acquire(is_urgent: bool = True) -> None:
        """An urgent run is woken when the lock is free, and so gets it before those that only look now and then."""
        global _waited_s
        began_s = time.monotonic()
        while True:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX if is_urgent else fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                time.sleep(LOOK_EVERY_S)
        _waited_s += time.monotonic() - began_s

    def release() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        fcntl.lockf(lock, fcntl.LOCK_UN)

    def unless_on_gpu(action: Any) -> Any:
        """The compiler also calls back when it tunes a kernel or records a CUDA graph, which need the GPU."""
        return lambda event: action() if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD") else None

    callback_handler.register_start_callback(unless_on_gpu(release))
    callback_handler.register_end_callback(unless_on_gpu(acquire))
    export = torch.profiler.profile.export_chrome_trace

    def release_and_export(profile: Any, path: str) -> Any:
        if path.endswith("trace.json"):  # The recorder also exports the capture of a CUDA graph.
            torch.cuda.empty_cache()
            release()
        return export(profile, path)

    torch.profiler.profile.export_chrome_trace = release_and_export
    if observer := sys.modules.get("traceattn.recorder.trial.observer"):
        # Waiting for a turn is no part of a fix's one-off cost.
        observer.time = SimpleNamespace(monotonic=lambda: time.monotonic() - _waited_s)
    acquire(is_urgent="TURNS_URGENT" in os.environ)


def end_turn() -> None:
    """For a run that writes no trace. Closing any descriptor of a file drops the process's lock on it."""
    if "TURNS_FILE" in os.environ:
        torch.cuda.empty_cache()
        os.close(os.open(os.environ["TURNS_FILE"], os.O_RDWR))
