"""Asks a watched job for a trace, through its folder alone, so that it works from any machine that shares it.

First each rank is asked which step it is at. Then all are asked to begin after one step, a little ahead. They answer
in their logs, and never wait for us or for each other.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from traceattn.errors import TraceError
from traceattn.files import atomic_write
from traceattn.quantities import counted, long_duration
from traceattn.recorder.options import Progress
from traceattn.recorder.watch.files import POLL_S, make_folders
from traceattn.trace.formats.watch import Alive, End, Request, Snap
from traceattn.trace.watched import (
    LOGS,
    QUESTION_SUFFIX,
    REQUEST_SUFFIX,
    REQUESTS,
    SNAP_NAME,
    Log,
    LogReader,
    find_logs,
    latest_start,
)

TIMEOUT_S = 60.0
ANSWER_S = 15.0  # a rank answers within a second, unless its file server is slow
LEAD_S = 4 * POLL_S  # how far ahead the first step is put, so that every rank hears of it in time
MOST_ATTEMPTS = 4
PATIENCE_STEPS = 5  # a job hangs only if it has taken no step in the time of so many
WRITING_S = 300.0  # a rank that writes a large trace can neither step nor answer
_TAIL_BYTES = 1 << 16  # of a log; enough to hold its last record, if that is the end
_LOOK_S = 0.1


@dataclass(frozen=True)
class Taken:
    folder: Path
    ranks: int
    slows_host: bool


class _Rank:
    def __init__(self, log: Log) -> None:
        self.number = log.header.rank
        self.log_name = log.path.name
        self.alive: Alive | None = None
        self.snaps: dict[str, Snap] = {}  # the latest word on each request
        self.end: End | None = None
        self._reader = LogReader(log.path, last_bytes=_TAIL_BYTES)

    def read_on(self) -> None:
        for record in self._reader.new_records():
            if isinstance(record, Alive) and record.question:
                self.alive = record
            elif isinstance(record, Snap):
                self.snaps[record.request] = record
            elif isinstance(record, End):
                self.end = record


def take_snap(folder: Path, *, steps: int, timeout_s: float, detach: bool, progress: Progress) -> Taken:
    """Return once every rank has written its trace. `timeout_s` is how long the job may go without a step."""
    job = _Job(folder, _wait_for_logs(folder, timeout_s, progress), timeout_s)
    for attempt in range(MOST_ATTEMPTS):
        answers = job.ask()
        with _new_snap_folder(folder) as target:
            request = Request(
                logs=tuple(rank.log_name for rank in job.ranks),
                folder=target.name,
                steps=steps,
                after_step=_common_step(answers, LEAD_S * 2**attempt),
                detach=detach,
            )
            if not attempt:
                progress(f"The job is at step {answers[0].step:,}. Waiting for a trace of {counted(steps, 'step')}")
            outcomes = job.request(request)
            if all(one.outcome == "written" for one in outcomes):
                return Taken(target, len(outcomes), any(one.slows_host for one in outcomes))
            for rank, one in zip(job.ranks, outcomes, strict=True):
                if one.outcome == "written":  # A job with ranks missing would mislead.
                    (target / f"rank{rank.number}.json.gz").unlink(missing_ok=True)
        for rank, one in zip(job.ranks, outcomes, strict=True):
            if one.outcome == "failed":
                raise TraceError(f"{folder}: rank {rank.number} took no trace: {one.problem}")
    is_late = any(one.outcome == "late" for one in outcomes)
    reason = "a rank heard of it too late" if is_late else "an evaluation or a checkpoint fell into it"
    raise TraceError(f"{folder}: no trace was taken in {MOST_ATTEMPTS} attempts: {reason}. Try again.")


def _wait_for_logs(folder: Path, timeout_s: float, progress: Progress) -> list[Log]:
    if not (folder / LOGS).is_dir():
        raise TraceError(f"{folder}: no job is watched here. Start one with `traceattn watch -o {folder} train.py`.")
    deadline_s = time.monotonic() + timeout_s
    for look in count():
        found = find_logs(folder)
        logs = latest_start(found) if found else []
        if logs and len(logs) >= logs[0].header.world_size:
            break
        if time.monotonic() > deadline_s:
            if logs:  # The other ranks are on machines that do not share the folder.
                progress(f"Only {len(logs)} of {logs[0].header.world_size} ranks are watched here")
                break
            raise TraceError(
                f"{folder}: no job has taken a step here. It is still starting, or it has ended without an optimizer "
                "step. Give a longer --timeout to wait for it."
            )
        if not look:
            progress("Waiting for the job's first step")
        time.sleep(POLL_S)
    return logs


def _common_step(answers: Sequence[Alive], lead_s: float) -> int | None:
    if len(answers) == 1:
        return None
    step_s = min((one.step_s for one in answers if one.step_s), default=lead_s)
    return max(one.step for one in answers) + math.ceil(lead_s / step_s) + 1


@contextmanager
def _new_snap_folder(folder: Path) -> Iterator[Path]:
    """It is removed again if it stays empty."""
    numbers = [int(match[1]) for path in folder.iterdir() if (match := SNAP_NAME.fullmatch(path.name))]
    for number in count(max(numbers, default=0) + 1):
        with suppress(FileExistsError):
            (target := folder / f"snap{number}").mkdir()
            break
    try:
        yield target
    finally:
        with suppress(OSError):
            target.rmdir()


class _Job:
    def __init__(self, folder: Path, logs: Sequence[Log], timeout_s: float) -> None:
        self.ranks = [_Rank(log) for log in logs]
        self._folder = folder
        self._timeout_s = timeout_s

    def ask(self) -> list[Alive]:
        """Where each rank is now."""
        self._read_on()
        self._refuse_ended(self.ranks)
        with self._posted(QUESTION_SUFFIX, b"") as name:

            def silent() -> list[_Rank]:
                return [rank for rank in self.ranks if not rank.alive or rank.alive.question != name]

            if unheard := self._wait_for(silent, min(ANSWER_S, max(self._timeout_s, LEAD_S))):
                raise TraceError(
                    f"{self._folder}: {_named(unheard)} did not answer. The job was killed or suspended, hangs in a "
                    "call that blocks Python, or cannot write its log."
                )
        return [rank.alive for rank in self.ranks if rank.alive]

    def request(self, request: Request) -> list[Snap]:
        """What each rank has made of it."""
        with self._posted(REQUEST_SUFFIX, msgspec.json.encode(request)) as name:

            def busy() -> list[_Rank]:
                return [rank for rank in self.ranks if name not in rank.snaps or rank.snaps[name].outcome == "begun"]

            before = [rank.alive for rank in self.ranks if rank.alive]
            patience_s = max(self._timeout_s, PATIENCE_STEPS * max(one.step_s for one in before))
            while self._wait_for(busy, patience_s):
                has_begun = any(name in rank.snaps for rank in busy())
                try:
                    now = self.ask()
                except TraceError:
                    if has_begun and not self._wait_for(busy, WRITING_S):
                        break
                    raise
                if busy() and [one.step for one in now] == [one.step for one in before]:
                    raise TraceError(self._hang(now))
                before = now
        return [rank.snaps[name] for rank in self.ranks]

    def _hang(self, answers: Sequence[Alive]) -> str:
        at_line: dict[str, list[_Rank]] = {}
        for rank, answer in zip(self.ranks, answers, strict=True):
            at_line.setdefault(answer.source or "an unknown line", []).append(rank)
        places = "; ".join(f"{_named(ranks)} at {line}" for line, ranks in at_line.items())
        return (
            f"{self._folder}: the job has taken no step for {long_duration(min(one.idle_s for one in answers))}, since "
            f"step {min(one.step for one in answers):,} ({places}). It hangs, or is in a long evaluation or "
            "checkpoint: give a longer --timeout to wait for that."
        )

    def _wait_for(self, pending: Callable[[], list[_Rank]], wait_s: float) -> list[_Rank]:
        """The ranks that are still pending at the end."""
        deadline_s = time.monotonic() + wait_s
        while True:
            self._read_on()
            self._refuse_ended(pending())
            if not pending() or time.monotonic() > deadline_s:
                return pending()
            time.sleep(_LOOK_S)

    def _read_on(self) -> None:
        for rank in self.ranks:
            rank.read_on()

    def _refuse_ended(self, ranks: Sequence[_Rank]) -> None:
        for rank in ranks:
            if rank.end and rank.end.problem:
                raise TraceError(f"{self._folder}: rank {rank.number} is no longer watched. {rank.end.problem}")
            if rank.end:
                raise TraceError(f"{self._folder}: the job has ended. `traceattn report {self._folder}` shows its run.")

    @contextmanager
    def _posted(self, suffix: str, content: bytes) -> Iterator[str]:
        make_folders(self._folder)
        path = self._folder / LOGS / REQUESTS / f"{os.urandom(6).hex()}{suffix}"
        with atomic_write(path) as file:
            file.write(content)
        try:
            yield path.stem
        finally:
            path.unlink(missing_ok=True)


def _named(ranks: Sequence[_Rank], most: int = 8) -> str:
    numbers = ", ".join(str(rank.number) for rank in ranks[:most]) + (" and more" if len(ranks) > most else "")
    return f"rank{'s' if len(ranks) > 1 else ''} {numbers}"
