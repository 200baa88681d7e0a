"""One process and its devices, linked."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np

from traceattn.kineto.events import Indexes, Ints, Kind, Mask, Nanoseconds, Rows
from traceattn.kineto.header import Device
from traceattn.kineto.reader import Trace
from traceattn.timeline.autograd import ENGINE_PREFIX, Autograd, link_autograd
from traceattn.timeline.graphs import add_captured_ops, launch_times_ns
from traceattn.timeline.intervals import Intervals, distinct, pick
from traceattn.timeline.launches import find_launches, has_borrowed_launch, launches_without_work
from traceattn.timeline.partition import MINOR_DEVICE_SHARE
from traceattn.timeline.spans import Places, Spans
from traceattn.timeline.steps import HostSteps, find_steps
from traceattn.timeline.unusual import StepKind, Unusual, with_extra_forward, with_tuning, without_backward
from traceattn.timeline.warmup import find_warmup

# device: kernels are the work. cpu: nothing was launched, so ops are. lost: launches, but no device events.
Mode = Literal["device", "cpu", "lost"]

# Of the sum of the GPUs' busy times to the time for which any is busy. Chosen: they still update their weights at once.
TAKING_TURNS_RATIO = 1.2

# Ops that only wrap other ops, and so make a poor name for what ran.
_WRAPPER = (
    rf"^{ENGINE_PREFIX}|Backward\d*$|^Compiled|Torch-Compiled|TorchDynamo|^Checkpoint|^torch::autograd::[A-Z]"
    r"|_layer_fwd$|_multi_head_attention$"
)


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


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        recording = trace.header.recording
        events, self.captured = add_captured_ops(trace.events, recording.graphs if recording else ())
        self.events = events
        self.places = Places(events)
        self.ops = self._spans_of(Kind.OP)
        self.annotations = self._spans_of(Kind.ANNOTATION)
        self.calls = self._spans_of(Kind.RUNTIME)
        self.overhead = self._spans_of(Kind.OVERHEAD)  # the driver's and the profiler's own work, on no thread

        device_rows = np.flatnonzero(events.is_device_work)
        work = self._launched_work(device_rows)
        lost = launches_without_work(events, work.launch)
        self.mode: Mode = "device" if len(device_rows) else "lost" if len(lost) else "cpu"
        self.has_launches = self.mode == "device" and bool(len(self.calls))
        if self.mode == "cpu":
            work = self._op_time()
        launch_ns = np.sort(events.start_ns[lost]) if self.mode == "lost" else work.launch_ns
        steps = find_steps(self, launch_ns, work.row, self._extent_ns(work))
        self._count(steps, work, lost)
        self.recorded_step: Indexes = np.arange(len(steps))  # for each step, its place among all that were found
        self.left_out: list[Unusual] = []

        # Validation goes first, or a training step would seem cold beside it.
        self._leave_out("no-backward", without_backward(self), work, lost)
        self.warmup, is_steady = find_warmup(self)
        if self.warmup.are_left_out:
            self._keep(is_steady, work, lost)
        is_tuning = with_tuning(self)
        self.always_tunes = bool(is_tuning.all())
        self._leave_out("tuning", is_tuning, work, lost)
        self._leave_out("no-grad", with_extra_forward(self), work, lost)

    def _leave_out(self, kind: StepKind, is_of_kind: Mask, work: Work, lost: Rows) -> None:
        """Unless no work would remain."""
        if is_of_kind.any() and not is_of_kind[self.step].all():
            step_ns = self.step_end_ns - self.step_start_ns
            self.left_out.append(Unusual(kind, int(is_of_kind.sum()), float(step_ns[is_of_kind].mean())))
            self._keep(~is_of_kind, work, lost)

    def _keep(self, is_kept: Mask, work: Work, lost: Rows) -> None:
        self.recorded_step = self.recorded_step[is_kept]
        self._count(self.host_steps.take(is_kept), work, lost)

    def _count(self, steps: HostSteps, work: Work, lost: Rows) -> None:
        """Make these the steps that are analysed, and their work the only work that counts."""
        events = self.events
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

    @cached_property
    def frames(self) -> Spans:
        return self._spans_of(Kind.FRAME)

    @cached_property
    def autograd(self) -> Autograd:
        return link_autograd(self.ops)

    @cached_property
    def top_ops(self) -> Spans:
        """The ops that the model or an autograd node called, without the ops that those call in turn."""
        return self.ops.take(~self.events.named(self.ops.row, _WRAPPER)).outermost()

    @cached_property
    def work_op(self) -> Rows:
        """Row of the top op that launched each piece of work, or -1."""
        op = self.top_ops.row_at(self.work.place)
        bare = np.flatnonzero(op < 0)
        wrappers = self.ops.named(_WRAPPER)
        op[bare] = wrappers.row_at(self.work.place[bare])
        return op

    @cached_property
    def lost_places(self) -> Ints:
        """Of the launches whose kernel is missing, in order."""
        start_ns, end_ns = self.events.start_ns[self.lost_launches], self.events.end_ns[self.lost_launches]
        return np.sort(self.places.on_lane_of(self.lost_launches, start_ns + (end_ns - start_ns) // 2))

    @cached_property
    def device(self) -> Device:
        devices = self.trace.header.devices
        if self.mode == "cpu":
            return Device("CPU")
        used = self.events.lanes[self.events.lane[self.work.row[0]]][0] if len(self.work) else ""
        return devices.get(used) or next(iter(devices.values()), Device())

    @cached_property
    def busy_by_gpu(self) -> dict[str, Intervals]:
        """For each GPU that has a part in the steps, by its id in the trace."""
        if self.mode != "device":
            return {}
        work = self.work
        ids, gpu_of_lane = np.unique([process for process, _ in self.events.lanes], return_inverse=True)
        gpu = gpu_of_lane[self.events.lane[work.row]]
        pieces = np.bincount(gpu)
        return {
            str(ids[one]): Intervals.union(work.start_ns[gpu == one], work.end_ns[gpu == one])
            for one in np.flatnonzero(pieces > MINOR_DEVICE_SHARE * pieces.max(initial=0))
        }

    @property
    def gpus_take_turns(self) -> bool:
        """As in a model that is split by layers."""
        each_ns = [busy.total_ns for busy in self.busy_by_gpu.values()]
        return len(each_ns) > 1 and sum(each_ns) < TAKING_TURNS_RATIO * self.busy.total_ns

    @cached_property
    def work_queue(self) -> Ints:
        """Work with the same number runs in order: that of one stream, or of the main streams of GPUs that take turns.

        Each such GPU needs the result of the one before, which the trace does not show where a sync came between.
        """
        lane, lanes = self.events.lane[self.work.row], self.events.lanes
        if not self.gpus_take_turns:
            return lane
        least_used_first = np.argsort(np.bincount(lane), kind="stable").tolist()
        main_lane = {lanes[one][0]: one for one in least_used_first}
        main_lanes = [main_lane[gpu] for gpu in self.busy_by_gpu]
        return np.where(np.isin(lane, main_lanes), main_lanes[0], lane)

    @cached_property
    def clock_skew_ns(self) -> int:
        """How far the device's clock lags the host's, seen from work that seems to start before its launch."""
        early_ns = self.work.launch_ns - self.work.start_ns
        return int(np.percentile(early_ns[early_ns > 0], 95)) if (early_ns > 0).any() else 0

    def _spans_of(self, kind: Kind) -> Spans:
        return self.places.spans(np.flatnonzero(self.events.kind == kind))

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

    def name_of(self, rows: Rows) -> list[str | None]:
        names = self.events.names
        return [names[name] if name >= 0 else None for name in pick(self.events.name, rows).tolist()]
