"""What each of the script's processes tells traceattn, and the others, through a small file."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from traceattn.errors import TraceError
from traceattn.files import atomic_write
from traceattn.recorder.script.plan import from_text, to_text


@dataclass
class Status:
    pid: int
    created_s: float  # tells the process from a later one with the same pid
    rank: int = 0
    world_size: int = 1
    has_optimizer: bool = False
    module_steps: int = 0  # found before any optimizer stepped
    steps: int = 0  # of the kind that is being recorded; up to date once `over`
    recording: bool = False  # it has begun to record, as this rank
    over: bool = False  # it will record nothing more
    ended_script: bool = False
    may_be_killed: bool = False  # the script has had its turn to tidy up, and the process might never end by itself
    paths: list[Path] = field(default_factory=list)
    step_ms: list[float] = field(default_factory=list)  # the timed steps, if the plan asks for nothing else
    problem: str | None = None
    observer_result: str | None = None

    @staticmethod
    def of_this_process() -> "Status":
        return Status(os.getpid(), psutil.Process().create_time())

    def process(self) -> psutil.Process | None:
        """The process, if it is still running."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.create_time() == self.created_s and is_alive(process):
                return process
        return None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def publish(status: Status, folder: Path) -> bool:
    """False if the folder is on another machine, or the disk is full. The recording itself does not need it."""
    if not folder.is_dir():
        return False
    try:
        with atomic_write(folder / f"{status.pid}.json") as file:
            file.write(to_text(status).encode())
    except TraceError:
        return False
    return True


def read_statuses(folder: Path) -> list[Status]:
    """Of every process that has imported torch so far, by rank."""
    statuses = [from_text(path.read_text(), Status) for path in folder.glob("[0-9]*.json")]
    return sorted(statuses, key=lambda status: (status.rank, status.pid))
