"""One rank's log, as columns."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from traceattn.trace.formats.watch import Alive, End, Header, Mark, Snap, Steps
from traceattn.trace.watched import Log, LogReader

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass
class History:
    """The columns have a row for each step that was timed. That leaves out the first, and any whose line was lost."""

    header: Header
    step: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    step_s: Floats = field(default_factory=lambda: np.zeros(0))
    data_wait_s: Floats = field(default_factory=lambda: np.zeros(0))  # the mean over the unmarked steps of its line
    marks: dict[int, Mark] = field(default_factory=dict)  # by row
    saving_s: float = 0.0  # the host's time in saving, in the unmarked steps
    memory: list[tuple[int, int | None, int | None]] = field(default_factory=list)  # step, host bytes, GPU bytes
    snaps: list[Snap] = field(default_factory=list)  # each request's last word
    last_alive: Alive | None = None  # if no step was logged after it
    end: End | None = None
    last_s: float = 0.0  # the time of the last line
    damaged_lines: int = 0

    @property
    def steps(self) -> int:
        return max(int(self.step[-1]) if len(self.step) else 1, self.last_alive.step if self.last_alive else 0)


def read_history(log: Log) -> History:
    history, reader = History(log.header), LogReader(log.path)
    step, step_us, data_wait_s = array("q"), array("q"), array("d")
    snaps: dict[str, Snap] = {}
    for record in reader.new_records():
        history.last_s = max(history.last_s, record.time_s)
        if isinstance(record, Steps) and record.step_us and record.first > (step[-1] if step else 1):
            count = len(record.step_us)
            for mark in record.marks:
                if 0 <= mark.step - record.first < count:
                    history.marks[len(step) + mark.step - record.first] = mark
            step.extend(range(record.first, record.first + count))
            step_us.extend(record.step_us)
            data_wait_s.extend([record.data_wait_s / max(1, count - len(record.marks))] * count)
            history.saving_s += record.save_s
            history.last_alive = None
            if record.host_bytes is not None or record.gpu_bytes is not None:
                history.memory.append((step[-1], record.host_bytes, record.gpu_bytes))
        elif isinstance(record, Alive):
            history.last_alive = record
        elif isinstance(record, Snap):
            snaps[record.request] = record
        elif isinstance(record, End):
            history.end = record
    history.step, history.step_s = np.array(step, np.int64), np.array(step_us, np.float64) / 1e6
    history.data_wait_s = np.array(data_wait_s, np.float64)
    history.snaps, history.damaged_lines = list(snaps.values()), reader.damaged_lines
    return history
