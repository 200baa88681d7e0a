"""The folder for held-back data. It is removed when the last of its users ends, however that happens."""

import fcntl
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from traceattn.recorder.scratch.layout import LAYOUT_VARIABLE, Layout

PREFIX = ".traceattn-scratch-"
_LOCK_NAME = "lock"
_ABOVE_PACKAGE = str(Path(__file__).absolute().parents[3])
KILL_ROUNDS = 50  # A process may start another just as it is killed.


def python_command(module: str) -> list[str]:
    """Runs `main` of one of these modules, untouched by the sitecustomize that is meant for the script."""
    search_path = [_ABOVE_PACKAGE, str(Path(psutil.__file__).parents[1])]
    start = f"import sys; sys.path += {search_path!a}; from {__package__}.{module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", start]


@contextmanager
def opened_store(store: Path, temporary: Path, short_temporary: Path, also_remove: Sequence[Path]) -> Iterator[None]:
    """Each traceattn that uses `store` holds a shared lock on it. Whoever can lock it alone may empty it."""
    _remove_abandoned(store.parent)
    store.mkdir(mode=0o700, exist_ok=True)
    with (store / _LOCK_NAME).open("a+") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_SH)
        # It sleeps until this process closes the pipe, which even SIGKILL does.
        cleaner = subprocess.Popen(
            [*python_command("store"), str(lock.fileno()), store, temporary, short_temporary, *also_remove],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            start_new_session=True,
            cwd="/",
        )
    try:
        yield
    finally:
        cleaner.communicate(b"ended")


def main() -> None:
    """The cleaner, which has inherited the lock."""
    lock, store, temporary, short_temporary, *others = sys.argv[1:]
    was_killed = not sys.stdin.buffer.read()
    if was_killed:
        _kill_script(temporary)
    with suppress(OSError):  # It may be the folder itself, and no link.
        os.unlink(short_temporary)
    for folder in (temporary, *(others if was_killed else ())):
        _remove(folder)
    with suppress(OSError):
        fcntl.flock(int(lock), fcntl.LOCK_UN)
    if not _is_in_use(int(lock)):
        _remove(store)
        os.close(int(lock))
        _remove(store)  # NFS keeps a file for as long as it is open.


def _is_in_use(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove_abandoned(folder: Path) -> None:
    """Stores whose cleaner was killed too, as when a whole job is. One without an open part is still being made."""
    for store in folder.glob(f"{PREFIX}*"):
        with suppress(OSError), (store / _LOCK_NAME).open("r+") as lock:
            if store.lstat().st_uid == os.geteuid() and not store.is_symlink() and (store / "open").exists():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(str(store))


def _kill_script(temporary: str) -> None:
    """Nobody is left to read what it records, and it would go on filling the store."""
    for _ in range(KILL_ROUNDS):
        if not (processes := [process for process in psutil.process_iter() if _belongs_to(process, temporary)]):
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)


def _belongs_to(process: psutil.Process, temporary: str) -> bool:
    with suppress(psutil.Error, OSError):
        text = process.environ().get(LAYOUT_VARIABLE)
        return bool(text) and Layout.from_text(text).temporary == temporary
    return False


def _remove(folder: str) -> None:
    """The kernel, and some scripts, leave folders that their owner may not enter."""
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := f"{parent}/{child}"):
                with suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
