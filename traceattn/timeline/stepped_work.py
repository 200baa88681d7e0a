"""The work of one process, tied to its launches and cut into steps."""

from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from traceattn.timeline.graphs import launch_times_ns
from traceattn.timeline.host_events import HostEvents
from traceattn.timeline.intervals import Intervals, distinct
from traceattn.timeline.launches import find_launches, has_borrowed_launch, launches_without_work
from traceattn.timeline.steps import HostSteps, find_steps
from traceattn.trace.events import Indexes, Ints, Kind, Mask, Nanoseconds, Rows
from traceattn.trace.header import EARLIER_LAUNCH
from traceattn.trace.reader import Trace

# device: kernels are the work. cpu: nothing was launched, so ops are. lost: launches, but no device events.
Mode = Literal["device", "cpu", "lost"]
# Of a capture. Chosen: a kernel that its end cut off is shorter, and a longer silence means that records were lost.
WINDOW_END_SHARE = 0.05


@dataclass(frozen=True)
class Work:
    """Kernels, copies and memsets in the order of their launches. Without a device, the ops' own time."""

    row: Rows
    start_ns: Nanoseconds
    end_ns: Nanoseconds
    launch: Rows  # row of the launching call; the work's own row where the trace has no calls
    launch_ns: Nanoseconds
    place: Ints  # of the launch

    def __len__(self) -> int:
        return len(self.row)

    @property
    def duration_ns(self) -> Nanoseconds:
        return self.end_ns - self.start_ns

    def take(self, which: Ints | Mask) -> "Work":
        return Work(*(getattr(self, column.name)[which] for column in fields(self)))


class SteppedWork(HostEvents):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        events = self.events
        device_rows = np.flatnonzero(events.is_device_work)
        work = self._launched_work(device_rows)
        lost = launches_without_work(events, work.launch)
        self.mode: Mode = "device" if len(device_rows) else "lost" if len(lost) else "cpu"
        self.has_launches = self.mode == "device" and bool(len(self.calls))
        if self.mode == "cpu":
            work = self._op_time()
        seen = work.take(~events.named(work.launch, f"^{EARLIER_LAUNCH}$")) if trace.header.is_nsight else work
        launch_ns = np.sort(events.start_ns[lost]) if self.mode == "lost" else seen.launch_ns
        steps = find_steps(self, launch_ns, seen.row, self._extent_ns(seen))
        self._all_work, self._all_lost = seen, lost
        if trace.header.is_nsight and steps.source == "whole-trace" and self.mode == "device" and len(work):
            steps = self._as_time_window(work, lost)
        self._count(steps)
        self.recorded_step: Indexes = np.arange(len(steps))  # for each step, its place among all that were found

    def _as_time_window(self, work: Work, lost: Rows) -> HostSteps:
        """Nsight Systems captures a stretch of time. Where that holds no steps, the figures are of what ran in it:
        work that was queued before it counts, and work that was still queued at its end is not lost."""
        start_ns, end_ns = self._extent_ns(work)
        ran_to_the_end = end_ns - work.end_ns.max() <= WINDOW_END_SHARE * (end_ns - start_ns)
        self._all_work = work
        self._all_lost = lost[self.events.start_ns[lost] < work.launch_ns[-1]] if ran_to_the_end else lost
        return HostSteps(np.array([start_ns]), np.array([end_ns]), np.array([False]), "whole-trace")

    def _keep(self, is_kept: Mask) -> None:
        self.recorded_step = self.recorded_step[is_kept]
        self._count(self.host_steps.take(is_kept))

    def _count(self, steps: HostSteps) -> None:
        """Make these the steps that are analysed, and their work the only work that counts."""
        events, work, lost = self.events, self._all_work, self._all_lost
        self.host_steps = steps
        step = steps.step_of(work.launch_ns)
        self.work = work.take(step >= 0)
        self.step: Indexes = step[step >= 0]
        self.lost_launches: Rows = lost[steps.step_of(events.start_ns[lost]) >= 0]
        is_uncounted = events.is_device_work
        is_uncounted[self.work.row] = False
        # Queued before the recording, or launched outside the steps.
        self.uncounted_work: Rows = np.flatnonzero(is_uncounted)
        self.step_start_ns, self.step_end_ns = self._step_bounds()
        self.busy = Intervals.union(self.work.start_ns, self.work.end_ns)

    @property
    def steps(self) -> int:
        return len(self.host_steps)

    @property
    def traced_step_ns(self) -> float:
        return float((self.step_end_ns - self.step_start_ns).mean())

    def per_step_ms(self, total_ns: float | np.number) -> float:
        return float(total_ns) / self.steps / 1e6

    def _launched_work(self, rows: Rows) -> Work:
        events = self.events
        launch = find_launches(events, rows) if len(self.calls) else rows
        rows, launch = rows[launch >= 0], launch[launch >= 0]
        launch_ns = events.start_ns[launch]
        order = np.lexsort((events.start_ns[rows], events.correlation[launch], launch_ns))
        rows, launch, launch_ns = rows[order], launch[order], launch_ns[order]
        # The middle of the call: rounding to microseconds can put its start outside the op.
        middle_ns = launch_ns + (events.end_ns[launch] - launch_ns) // 2
        place = self.places.on_lane_of(launch, launch_times_ns(self.captured, rows, middle_ns))
        # A collective that only shares the launch of the kernel before it does not belong to that kernel's op.
        borrowed = has_borrowed_launch(events, rows, launch)
        place[borrowed] = self.places.on_lane_of(rows[borrowed], events.start_ns[rows[borrowed]])
        return Work(rows, events.start_ns[rows], events.end_ns[rows], launch, launch_ns, place)

    def _op_time(self) -> Work:
        """Each stretch during which one op is the innermost on its thread."""
        edges = distinct(np.append(self.ops.start, self.ops.end))
        op = self.ops.innermost(edges[:-1])
        place, length_ns, op = edges[:-1][op >= 0], np.diff(edges)[op >= 0], op[op >= 0]
        rows = self.ops.row[op]
        start_ns = self.events.start_ns[rows] + place - self.ops.start[op]
        return Work(rows, start_ns, start_ns + length_ns, rows, start_ns, place).take(
            np.argsort(start_ns, kind="stable")
        )

    def _extent_ns(self, work: Work) -> tuple[int, int]:
        """From the first op or launch to the last, without the profiler's own setting up and shutting down."""
        events = self.events
        rows = np.concatenate([self.ops.row, work.launch, self.annotations.row])
        if not len(rows):
            rows = np.flatnonzero(events.kind != Kind.OTHER)
        return int(events.start_ns[rows].min()), int(events.end_ns[rows].max())

    def _step_bounds(self) -> tuple[Ints, Ints]:
        host = self.host_steps
        end_ns = host.end_ns.copy()
        np.maximum.at(end_ns, self.step, self.work.end_ns)
        end_ns = np.maximum.accumulate(end_ns)
        start_ns = np.append(
            host.start_ns[0], np.where(host.follows[1:], end_ns[:-1], np.maximum(end_ns[:-1], host.start_ns[1:]))
        )
        for first in np.flatnonzero(~host.follows).tolist():
            start_ns[first] = min(max(start_ns[first], self._end_of_earlier_work(first)), end_ns[first])
        return start_ns, end_ns

    def earlier_work(self, step: int) -> Rows:
        """Rows of the uncounted work that was queued before a step's own."""
        first_own, events = np.searchsorted(self.step, step), self.events
        if first_own == len(self.work):
            return self.uncounted_work[:0]
        earlier = events.correlation[self.uncounted_work] < events.correlation[self.work.row[first_own]]
        # What runs only after the step's own has begun is on a side stream, or merely lacks its launch.
        return self.uncounted_work[
            earlier & (events.start_ns[self.uncounted_work] <= self.work.start_ns[first_own:].min())
        ]

    def _end_of_earlier_work(self, step: int) -> int:
        own_starts_ns = self.work.start_ns[np.searchsorted(self.step, step) :]
        return int(own_starts_ns.min(initial=self.events.end_ns[self.earlier_work(step)].max(initial=0)))
