"""Gathers timed steps into the lines of the log."""

import statistics
from collections import deque

import psutil
import torch

from traceattn.trace.formats.watch import Mark, Steps

# A line covers this share of the run so far. So a short run is seen in detail, and a long one makes a small log.
LINE_SHARE_OF_RUN = 0.005
SHORTEST_LINE_S, LONGEST_LINE_S = 0.25, 60.0
MOST_STEPS_PER_LINE = 5000
RECENT_STEPS = 20  # as many as a recording times
# Logging and weight averaging also call no_grad and state_dict, so these are marked only in a step this much longer.
CLEARLY_LONGER = 2.0


class Batcher:
    def __init__(self, first_step: int, gpu: int | None) -> None:
        self.recent: deque[tuple[float, float]] = deque(maxlen=RECENT_STEPS)  # unmarked: seconds, and wait for data
        self.due_s = 0.0  # when the next line is
        self._gpu = gpu
        self._process = psutil.Process()
        self._first = first_step
        self._step_us: list[int] = []
        self._marks: list[Mark] = []
        self._data_wait_s = self._save_s = 0.0

    @property
    def usual_s(self) -> float:
        recent = self.recent.copy()  # The log's thread asks too.
        return statistics.median(step_s for step_s, _ in recent) if recent else 0.0

    def add(self, step_s: float, mark: Mark | None, data_wait_s: float, save_s: float) -> None:
        self._step_us.append(round(step_s * 1e6))
        if mark and (_is_certain(mark) or step_s > CLEARLY_LONGER * self.usual_s > 0):
            self._marks.append(mark)
        else:
            self.recent.append((step_s, data_wait_s))
            self._data_wait_s += data_wait_s
            self._save_s += save_s
        if len(self._step_us) >= MOST_STEPS_PER_LINE:
            self.due_s = 0.0

    def take(self, time_s: float, *, with_memory: bool = True) -> Steps | None:
        """The steps since the last call."""
        if not self._step_us:
            return None
        line = Steps(
            time_s=time_s,
            first=self._first,
            step_us=tuple(self._step_us),
            marks=tuple(self._marks),
            data_wait_s=round(self._data_wait_s, 6),
            save_s=round(self._save_s, 6),
            host_bytes=self._host_bytes() if with_memory else None,
            gpu_bytes=self._gpu_bytes() if with_memory else None,
        )
        self._first += len(self._step_us)
        self._step_us, self._marks, self._data_wait_s, self._save_s = [], [], 0.0, 0.0
        self.due_s = time_s + min(max(SHORTEST_LINE_S, LINE_SHARE_OF_RUN * time_s), LONGEST_LINE_S)
        return line

    def _host_bytes(self) -> int | None:
        try:
            memory = self._process.memory_info()
        except (psutil.Error, OSError):  # The script may have used up its file descriptors.
            return None
        # The pages of a mapped data set are resident too, but the system takes them back at will.
        return max(0, memory.rss - getattr(memory, "shared", 0))

    def _gpu_bytes(self) -> int | None:
        if self._gpu is None:
            return None
        try:
            return torch.cuda.memory_stats_as_nested_dict(self._gpu)["allocated_bytes"]["all"]["current"]
        except (RuntimeError, KeyError):  # A pluggable allocator keeps no statistics.
            return None


def _is_certain(mark: Mark) -> bool:
    return mark.in_snap or (mark.eval_at_s, mark.save_at_s, mark.epoch_at_s) != (None, None, None)
