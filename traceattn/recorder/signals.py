"""Handles the signals that ask a process to stop: Ctrl-C, SIGTERM and a closed terminal."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOPS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))


@contextmanager
def handling_stops(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` in place of the present handlers."""
    with _replaced(lambda number, frame, previous: handle(number)):
        yield


@contextmanager
def before_stopping(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` when a stop is asked for, and then do what would have been done without it."""

    def handle(number: int, frame: FrameType | None, previous: Any) -> None:
        try:
            action()
        finally:
            _pass_on(number, frame, previous)

    with _replaced(handle):
        yield


@contextmanager
def stops_deferred() -> Iterator[None]:
    """Let the block finish, and only then act on a stop that was asked for meanwhile."""
    asked: list[int] = []
    try:
        with handling_stops(asked.append):
            yield
    finally:
        for number in dict.fromkeys(asked):
            signal.raise_signal(number)


@contextmanager
def _replaced(handle: Callable[[int, FrameType | None, Any], object]) -> Iterator[None]:
    # Only the main thread may set handlers. One that Python did not set (None) could not be put back.
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in STOPS if is_main}
    previous = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}
    pid, in_force = os.getpid(), True

    def handler(number: int, frame: FrameType | None) -> None:
        # A forked child inherits this handler, and one that the script has set since may call it.
        act = handle if in_force and os.getpid() == pid else _pass_on
        act(number, frame, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, handler)
    try:
        yield
    finally:
        in_force = False
        for number in previous:
            if signal.getsignal(number) is handler and threading.current_thread() is threading.main_thread():
                signal.signal(number, previous[number])


def _pass_on(number: int, frame: FrameType | None, previous: Any) -> None:
    if callable(previous):
        previous(number, frame)
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
