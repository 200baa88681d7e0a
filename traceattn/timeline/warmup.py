"""Finding the steps that say nothing about steady training: cold ones, and those that capture a CUDA graph."""

from typing import Literal

import numpy as np
from msgspec import Struct

from traceattn.timeline import host_names
from traceattn.timeline.intervals import NOTHING, Intervals
from traceattn.timeline.stepped_work import SteppedWork
from traceattn.trace.events import Indexes, Kind, Mask, Nanoseconds

# Chosen, not measured, but for the first: warm launches take 3 to 50 µs, and cold ones took 2 to 350 ms on an A100.
SLOW_FIRST_CALL_NS = 2_000_000
SLOW_FIRST_CALLS = 4  # in one step. A new length alone made three, in cuDNN's attention
VERY_SLOW_CALL_NS = 50_000_000  # one such first call is enough, if later steps have no call that slow
LIBRARY_START_NS = 1_000_000  # warm steps make some of the same calls, which then return at once
COLD_SHARE = 0.2  # of a step
# A process's second step still grows the allocator's pool and rebuilds DDP's buckets, so alone it proves nothing.
STEPS_TO_SETTLE = 2
CAPTURE_SHARE = 0.05  # of a step
# Warm host-bound steps of one trace differed by up to 2.0 times on an H200.
ODD_FIRST_STEP_RATIO = 3
ODD_FIRST_STEP_NS = 10_000_000  # the least excess; a shorter one may be the profiler's own start

ColdSign = Literal["first-calls", "compilation", "slow-first-step"]


class Warmup(Struct, frozen=True):
    """Counts are of all the steps that were recorded, but for those of validation."""

    recorded_steps: int
    cold_steps: int = 0
    cold_sign: ColdSign | None = None
    cold_ns: int = 0  # the time that the sign accounts for
    capture_steps: int = 0
    are_left_out: bool = False  # the cold steps and the captures; they are not, if no other step has work
    is_typical: bool = True  # the steps that are analysed are those of steady training
    first_calls: Intervals = NOTHING  # where the device stood idle for a kernel's first call


def find_warmup(timeline: SteppedWork) -> tuple[Warmup, Mask]:
    """What is not steady in a timeline that still has all its steps, and which steps are."""
    if not timeline.has_launches or not len(timeline.work):
        return Warmup(timeline.steps), np.ones(timeline.steps, bool)
    first_calls = _slow_first_calls(timeline)
    sign, cold_ns = _cold_time_ns(timeline, first_calls)
    is_cold = cold_ns > 0
    is_capture = _time_in_steps_ns(timeline, _captures(timeline)) > CAPTURE_SHARE * _step_ns(timeline)
    is_steady = ~is_cold & ~is_capture
    if not is_cold[0]:
        # Every kernel is new to a trace's first step, so a slow launch there is no proof of a first call.
        first_calls -= Intervals(timeline.step_start_ns[:1], timeline.step_end_ns[:1])
    has_others = bool(is_steady[timeline.step].any())
    warmup = Warmup(
        recorded_steps=timeline.steps,
        cold_steps=int(is_cold.sum()),
        cold_sign=sign,
        cold_ns=int(cold_ns.sum()),
        capture_steps=int(is_capture.sum()),
        are_left_out=has_others and not is_steady.all(),
        is_typical=has_others and (not is_cold.any() or int(is_steady.sum()) >= STEPS_TO_SETTLE),
        first_calls=first_calls,
    )
    return warmup, is_steady


def _cold_time_ns(timeline: SteppedWork, first_calls: Intervals) -> tuple[ColdSign | None, Nanoseconds]:
    """The first sign of a cold start that is found, and the time that it takes in each cold step."""
    compiling = _labelled(timeline, host_names.COMPILATION)
    compiling_ns = _if_only_at_the_start(_where_large(timeline, compiling))
    starting_ns = _starting_ns(timeline, first_calls)
    if starting_ns.any() or compiling_ns.any():
        sign: ColdSign = "compilation" if compiling_ns.sum() > starting_ns.sum() else "first-calls"
        return sign, np.maximum(starting_ns, compiling_ns)
    excess_ns = _first_step_excess_ns(timeline)
    return "slow-first-step" if excess_ns.any() else None, excess_ns


def _starting_ns(timeline: SteppedWork, first_calls: Intervals) -> Nanoseconds:
    """The time of libraries' start-up and kernels' first calls, in the leading steps of which it is a large part."""
    libraries = _library_starts(timeline)
    starts_a_library = _time_in_steps_ns(timeline, libraries) > LIBRARY_START_NS
    slow_calls = np.diff(np.searchsorted(first_calls.start_ns, [timeline.step_start_ns, timeline.step_end_ns]), axis=0)
    is_starting = starts_a_library | (slow_calls[0] >= SLOW_FIRST_CALLS)
    is_starting[0] |= _has_very_slow_first_call(timeline, first_calls)
    return _leading(np.where(is_starting, _where_large(timeline, first_calls | libraries), 0))


def _has_very_slow_first_call(timeline: SteppedWork, first_calls: Intervals) -> bool:
    """In the first step. One call can load a whole library, as the first convolution loads cuDNN."""
    first_end_ns = timeline.step_end_ns[0]
    very_slow = first_calls.longer_than(VERY_SLOW_CALL_NS)
    # The recorder warms up by itself.
    if not (very_slow.start_ns < first_end_ns).any() or timeline.trace.header.recording:
        return False
    # What comes back is no start: cuDNN plans each new shape, and a busy driver holds up any launch.
    slow_calls = _idle_in(timeline, _leading_up(timeline, np.flatnonzero(_is_kernel(timeline))))
    comes_back = slow_calls.longer_than(VERY_SLOW_CALL_NS) - first_calls
    return comes_back.total_ns < VERY_SLOW_CALL_NS


def _library_starts(timeline: SteppedWork) -> Intervals:
    return (
        timeline.calls.named(host_names.LIBRARY_START).intervals()
        | timeline.overhead.named(host_names.LIBRARY_START).intervals()
    )


def _slow_first_calls(timeline: SteppedWork) -> Intervals:
    """Where the device stands idle for long while the host leads up to a kernel that the trace has not yet seen."""
    first = np.unique(timeline.events.name[timeline.work.row], return_index=True)[1]
    return _idle_in(timeline, _leading_up(timeline, first[_is_kernel(timeline)[first]]))


def _is_kernel(timeline: SteppedWork) -> Mask:
    return timeline.events.kind[timeline.work.row] == Kind.KERNEL


def _leading_up(timeline: SteppedWork, kernels: Indexes) -> Intervals:
    """Where the host may be loading these kernels: in the launch, or before it in torch's own op."""
    events, work = timeline.events, timeline.work
    op = timeline.ops.row_at(work.place[kernels])
    in_torch_op = (op >= 0) & events.named(op, "^aten::")  # other ops may hold any Python code
    start_ns = np.where(in_torch_op, events.start_ns[op], work.launch_ns[kernels])
    if not len(timeline.ops) and len(_library_starts(timeline)):
        # Without ops, all since the launch before may be loading. Only a library's start makes that likely.
        every = np.flatnonzero(_is_kernel(timeline))
        before = every[np.maximum(np.searchsorted(every, kernels) - 1, 0)]
        start_ns = np.minimum(start_ns, events.end_ns[work.launch[before]])
    return Intervals.union(start_ns, events.end_ns[work.launch[kernels]])


def _idle_in(timeline: SteppedWork, calls: Intervals) -> Intervals:
    """Only long stretches. A launch is also slow behind a full queue, and when the profiler asks for a buffer."""
    if not len(calls := calls.longer_than(SLOW_FIRST_CALL_NS)):
        return NOTHING
    return (calls - _device_busy(timeline) - _profilers(timeline)).longer_than(SLOW_FIRST_CALL_NS)


def _first_step_excess_ns(timeline: SteppedWork) -> Nanoseconds:
    """For the first step, by how much it is longer than any like it, if it is far longer and the device idle."""
    excess_ns, phases = np.zeros(timeline.steps, np.int64), timeline.host_steps.phases
    alike = [step for step in range(1, timeline.steps) if not phases or phases[step] == phases[0]]
    # The recorder warms up by itself, and its true step includes whatever happens now and then.
    if not alike or timeline.trace.header.recording:
        return excess_ns
    # A loader with several workers delivers in bursts, so its one long wait is typical.
    loading = _labelled(timeline, host_names.LOADER_RANGE)
    excused_ns = _time_in_steps_ns(timeline, _device_busy(timeline) | _profilers(timeline) | loading)
    longest_ns = _step_ns(timeline)[alike].max()
    idle_ns = _step_ns(timeline) - excused_ns
    extra_idle_ns = idle_ns[0] - idle_ns[alike].max()
    # Work that lay queued all that time waited for work from before the recording.
    was_held_back = timeline.work.start_ns.min() - timeline.events.end_ns[timeline.work.launch[0]] > extra_idle_ns / 2
    if extra_idle_ns > max((ODD_FIRST_STEP_RATIO - 1) * longest_ns, ODD_FIRST_STEP_NS) and not was_held_back:
        excess_ns[0] = extra_idle_ns
    return excess_ns


def _captures(timeline: SteppedWork) -> Intervals:
    """A capture whose end is not in the trace goes on to the end of the steps."""
    events, calls = timeline.events, timeline.calls
    begun_ns = np.sort(events.start_ns[calls.named("StreamBeginCapture").row])
    ended_ns = np.sort(events.end_ns[calls.named("StreamEndCapture").row])
    following_end_ns = np.append(ended_ns, timeline.step_end_ns[-1])[np.searchsorted(ended_ns, begun_ns)]
    return Intervals.union(begun_ns, following_end_ns)


def _labelled(timeline: SteppedWork, pattern: str) -> Intervals:
    return timeline.annotations.named(pattern).intervals() | timeline.ops.named(pattern).intervals()


def _device_busy(timeline: SteppedWork) -> Intervals:
    events, rows = timeline.events, timeline.uncounted_work
    return timeline.busy | Intervals.union(events.start_ns[rows], events.end_ns[rows])


def _profilers(timeline: SteppedWork) -> Intervals:
    return timeline.overhead.named(host_names.PROFILER_WORK).intervals()


def _step_ns(timeline: SteppedWork) -> Nanoseconds:
    return timeline.step_end_ns - timeline.step_start_ns


def _time_in_steps_ns(timeline: SteppedWork, intervals: Intervals) -> Nanoseconds:
    return intervals.overlap(timeline.step_start_ns, timeline.step_end_ns)


def _where_large(timeline: SteppedWork, intervals: Intervals) -> Nanoseconds:
    """The time in each step, or 0 where it is a small part of it."""
    time_ns = _time_in_steps_ns(timeline, intervals)
    return np.where(time_ns > COLD_SHARE * _step_ns(timeline), time_ns, 0)


def _leading(time_ns: Nanoseconds) -> Nanoseconds:
    """Zero from the first zero on."""
    return np.where(np.logical_and.accumulate(time_ns > 0), time_ns, 0)


def _if_only_at_the_start(time_ns: Nanoseconds) -> Nanoseconds:
    """What comes back later, or never stops, is recompilation: a wait of steady training."""
    comes_back = (_leading(time_ns) != time_ns).any()
    never_stops = len(time_ns) > 1 and time_ns.all()
    return np.zeros_like(time_ns) if comes_back or never_stops else time_ns
