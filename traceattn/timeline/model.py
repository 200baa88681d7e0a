"""One process and its devices, linked, with only the usual training steps."""

from functools import cached_property

import numpy as np

from traceattn.timeline.intervals import Intervals
from traceattn.timeline.partition import MINOR_DEVICE_SHARE
from traceattn.timeline.spans import Spans
from traceattn.timeline.stepped_work import SteppedWork
from traceattn.timeline.unusual import StepKind, Unusual, with_extra_forward, with_tuning, without_backward
from traceattn.timeline.warmup import find_warmup
from traceattn.trace.events import ENGINE_PREFIX, Ints, Mask, Rows
from traceattn.trace.header import Device
from traceattn.trace.reader import Trace

# Of the sum of the GPUs' busy times to the time for which any is busy. Chosen: they still update their weights at once.
TAKING_TURNS_RATIO = 1.2

# Ops that only wrap other ops, and so make a poor name for what ran.
_WRAPPER = (
    rf"^{ENGINE_PREFIX}|Backward\d*$|^Compiled|Torch-Compiled|TorchDynamo|^Checkpoint|^torch::autograd::[A-Z]"
    r"|_layer_fwd$|_multi_head_attention$"
)


class Timeline(SteppedWork):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.left_out: list[Unusual] = []

        # Validation goes first, or a training step would seem cold beside it.
        self._leave_out("no-backward", without_backward(self))
        self.warmup, is_steady = find_warmup(self)
        if self.warmup.are_left_out:
            self._keep(is_steady)
        is_tuning = with_tuning(self)
        self.always_tunes = bool(is_tuning.all())
        self._leave_out("tuning", is_tuning)
        self._leave_out("no-grad", with_extra_forward(self))

    def _leave_out(self, kind: StepKind, is_of_kind: Mask) -> None:
        """Unless no work would remain."""
        if is_of_kind.any() and not is_of_kind[self.step].all():
            step_ns = self.step_end_ns - self.step_start_ns
            self.left_out.append(Unusual(kind, int(is_of_kind.sum()), float(step_ns[is_of_kind].mean())))
            self._keep(~is_of_kind)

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
