"""Finding the steps that are of another kind than the usual training step: evaluations, and steps that tune kernels."""

from typing import Literal

import numpy as np
from msgspec import Struct

from traceattn.timeline.collective_names import COLLECTIVE_KERNEL
from traceattn.timeline.intervals import total_by
from traceattn.timeline.stepped_work import SteppedWork
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Floats, Ints, Kind, Mask, Rows

# The thresholds are chosen, not measured.
LEAST_FORWARD_SHARE = 0.1  # of a training step's work. A forward pass is about a third of it
# An evaluation at least doubles the launches and the time of a step's forward work, and leaves its backward as it was.
EXTRA_FORWARD_RATIO = 1.9
SAME_BACKWARD_RATIO = 1.25
TIMED_REPEATS = 10  # Triton runs each candidate for 100 ms, after five runs to estimate its time
TUNING_SYNCS = 2  # a tuner waits for its timers once for each candidate, and has at least two

_BACKWARD_KERNEL = r"(?i)^[^(]*(bwd|backward|bprop|[dw]grad|fmha_cutlassB)"
_TIMER_SYNC = r"^(cu|cuda|hip)(Device|Event|Ctx)Synchronize"
_TIMER = r"^(cu|cuda|hip)EventRecord"
_TUNING_RANGE = r"^CachingAutotuner\.(benchmark_all_configs|coordinate_descent_tuning)"  # Inductor's
_CONVOLUTION = r"^aten::\w*convolution"

StepKind = Literal["no-backward", "no-grad", "tuning"]


class Unusual(Struct, frozen=True):
    """The steps of one kind that were left out."""

    kind: StepKind
    steps: int
    mean_ns: float


def without_backward(timeline: SteppedWork) -> Mask:
    """The steps that do not train, such as validation steps, in a trace whose other steps do."""
    events, work = timeline.events, timeline.work
    none = np.zeros(timeline.steps, bool)
    if timeline.steps < 2 or timeline.host_steps.phases:
        return none
    if len(engine := timeline.autograd.engine):
        has_backward = _count_by_step(timeline, engine.row) > 0
    else:
        has_backward = _count_by_step(timeline, work.launch[events.named(work.row, _BACKWARD_KERNEL)]) > 0
    if has_backward.all() or not has_backward.any():
        return none
    # A loop may mark its forward and its backward pass as two steps.
    forward_ns = _time_by_step_ns(timeline, _is_forward(timeline))[has_backward].sum()
    if forward_ns < LEAST_FORWARD_SHARE * work.duration_ns[has_backward[timeline.step]].sum():
        return none
    trains = has_backward | _has_optimizer(timeline)
    if not len(engine):
        trains |= _count_by_step(timeline, timeline.lost_launches) > 0  # those may have been its backward kernels
    # A graph's replay hides the backward pass that the steps before it showed.
    replays = _count_by_step(timeline, timeline.calls.named("GraphLaunch").row) > 0
    return ~trains if replays[has_backward].any() else ~trains & ~replays


def with_extra_forward(timeline: SteppedWork) -> Mask:
    """The training steps that also hold an evaluation, or other work without gradients."""
    if timeline.steps < 2 or not len(timeline.autograd.engine):
        return np.zeros(timeline.steps, bool)
    is_forward = _is_forward(timeline)
    launches = total_by(timeline.step[is_forward], None, timeline.steps)
    time_ns = _time_by_step_ns(timeline, is_forward)
    nodes = _count_by_step(timeline, timeline.autograd.engine.row)
    # The median, or the lighter of the two in the middle.
    usual = np.argsort(launches, kind="stable")[(timeline.steps - 1) // 2]
    # Where kernels were lost, the usual step only seems light.
    lost = _count_by_step(timeline, timeline.lost_launches)[usual]
    # With gradient accumulation, the step that updates the weights has more to do after that, too.
    has_optimizer = _has_optimizer(timeline)
    return (
        (has_optimizer == has_optimizer[usual])
        & (launches > EXTRA_FORWARD_RATIO * (launches[usual] + lost))
        & (time_ns > EXTRA_FORWARD_RATIO * time_ns[usual])
        & (nodes <= SAME_BACKWARD_RATIO * nodes[usual])
        & (nodes > 0)
    )


def with_tuning(timeline: SteppedWork) -> Mask:
    """The steps in which Triton, Inductor or cuDNN times kernels to pick the fastest."""
    events = timeline.events
    labelled = np.append(timeline.annotations.named(_TUNING_RANGE).row, timeline.ops.named(_TUNING_RANGE).row)
    is_tuning = _count_by_step(timeline, labelled) > 0
    syncs = timeline.calls.named(_TIMER_SYNC)
    has_syncs = _count_by_step(timeline, syncs.row) >= TUNING_SYNCS
    if not has_syncs.any():
        return is_tuning
    in_convolution = syncs.row[timeline.ops.named(_CONVOLUTION).encloses(syncs.start)]
    is_tuning |= _count_by_step(timeline, in_convolution) >= TUNING_SYNCS
    kernels = np.flatnonzero(events.kind[timeline.work.row] == Kind.KERNEL)
    return is_tuning | (has_syncs & (_count_by_step(timeline, _timed_repeats(timeline, kernels)) > 0))


def _timed_repeats(timeline: SteppedWork, kernels: Ints) -> Rows:
    """The first launches of runs in which one kernel is repeated with a timer on either side.

    Triton clears the cache before each repeat, so every second kernel is the same one:

        clear  [ kernel ]  clear  [ kernel ]  clear  [ kernel ]
    """
    events, work = timeline.events, timeline.work
    name, launch_ns = events.name[work.row[kernels]], work.launch_ns[kernels]
    timers_ns = np.sort(events.start_ns[timeline.calls.named(_TIMER).row])
    timers_before = np.searchsorted(timers_ns, launch_ns)
    is_repeat = (name[2:] == name[:-2]) & (timers_before[2:] - timers_before[:-2] >= 2)
    # Streams are ordered by the same events that timers use, and collectives need many.
    is_repeat &= ~events.named(work.row[kernels[2:]], COLLECTIVE_KERNEL)
    run_start, run_end = np.flatnonzero(np.diff(is_repeat, prepend=False, append=False)).reshape(-1, 2).T
    return work.launch[kernels[run_start[run_end - run_start >= 2 * TIMED_REPEATS] + 2]]


def _has_optimizer(timeline: SteppedWork) -> Mask:
    return _count_by_step(timeline, timeline.annotations.named(OPTIMIZER_STEP).row) > 0


def _is_forward(timeline: SteppedWork) -> Mask:
    is_collective = timeline.events.named(timeline.work.row, COLLECTIVE_KERNEL)
    return ~timeline.autograd.is_backward(timeline.work.place) & ~is_collective & ~_updates_weights(timeline)


def _updates_weights(timeline: SteppedWork) -> Mask:
    """The work between a step's last backward op and the end of its last optimizer, which includes clipping.

    The optimizer's own range will not do, as Lightning runs both passes inside it.
    """
    backward_end_ns = _last_end_by_step_ns(timeline, timeline.autograd.engine.row)[timeline.step]
    optimizer_end_ns = _last_end_by_step_ns(timeline, timeline.annotations.named(OPTIMIZER_STEP).row)[timeline.step]
    launch_ns = timeline.work.launch_ns
    return (launch_ns > backward_end_ns) & (launch_ns < optimizer_end_ns) & bool(len(timeline.autograd.engine))


def _last_end_by_step_ns(timeline: SteppedWork, rows: Rows) -> Ints:
    """The step's start, where it has none of the rows."""
    step = timeline.host_steps.step_of(timeline.events.start_ns[rows])
    end_ns = timeline.host_steps.start_ns.copy()
    np.maximum.at(end_ns, step[step >= 0], timeline.events.end_ns[rows[step >= 0]])
    return end_ns


def _count_by_step(timeline: SteppedWork, rows: Rows) -> Ints:
    step = timeline.host_steps.step_of(timeline.events.start_ns[rows])
    return np.bincount(step[step >= 0], minlength=timeline.steps)


def _time_by_step_ns(timeline: SteppedWork, which: Mask) -> Floats:
    return total_by(timeline.step[which], timeline.work.duration_ns[which], timeline.steps)
