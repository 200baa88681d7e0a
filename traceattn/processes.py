"""Local worker processes that never run the user's script a second time."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor

PIPE_BYTES = 1 << 20  # the most that Linux allows by default. A result of megabytes crawls through the usual 64 KB
MAX_WORKERS = 8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Awaited = Callable[[], Any]  # waits for a result, and returns it


def all_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    return min(all_usable_cores(), MAX_WORKERS)


def start_method() -> str | None:
    """How workers can be started here; None if they cannot be, safely."""
    import multiprocessing

    if multiprocessing.current_process().daemon:
        return None
    if sys.platform == "linux":
        return "fork"
    # A spawned worker imports the main script, which may be a training run with no main guard.
    script = getattr(sys.modules["__main__"], "__file__", None)
    return "spawn" if script is None or "traceattn" in script.replace("\\", "/").split("/")[-2:] else None


def context() -> Any:
    """The `multiprocessing` context that workers are started from, or None."""
    import multiprocessing

    return multiprocessing.get_context(method) if (method := start_method()) else None


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a forked worker would otherwise run the parent's handler
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, which would wait for work for ever."""
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


@contextmanager
def _forking_quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        # Workers only read files, and take none of the parent's locks.
        warnings.filterwarnings("ignore", ".*fork.*", DeprecationWarning)
        yield


@contextmanager
def _stops_put_off() -> Iterator[None]:
    """A stop in the midst of starting workers can be lost, or leave a worker that nothing knows of."""
    if sys.platform == "win32":
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextmanager
def in_worker(function: Callable[..., Any], *arguments: object) -> Iterator[Awaited]:
    """Start one call in a process of its own, at far less cost than a pool. Its result is None if it fails or dies."""
    receiver, sender = context().Pipe(duplex=False)
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # the user's pipes have used up their allowance
            fcntl.fcntl(sender, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    worker = context().Process(target=_send_result, args=(sender, function, arguments), daemon=True)
    with receiver:
        with sender, _forking_quietly(), _stops_put_off():
            worker.start()

        def result() -> Any:
            with suppress(EOFError, OSError):
                return receiver.recv()

        try:
            yield result
        finally:
            worker.kill()
            worker.join()


def _send_result(sender: Any, function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
    _start_worker()
    with suppress(Exception):  # the parent then does the work itself, and reports any error in its own way
        sender.send(function(*arguments))


@contextmanager
def local_workers(count: int) -> Iterator["Executor"]:
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

    pool = ProcessPoolExecutor(count, context(), _start_worker) if context() else ThreadPoolExecutor(1)
    with _forking_quietly():
        try:
            with _stops_put_off():
                pool.submit(int)  # the first task starts the workers
            yield pool
        except BaseException:
            # Otherwise Ctrl-C would wait for every worker to finish its file.
            for process in (getattr(pool, "_processes", None) or {}).values():
                process.terminate()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
