"""Where the steps begin and end on the host."""

import re
from itertools import compress, pairwise

import numpy as np
from msgspec import Struct

from traceattn.timeline.host_events import HostEvents
from traceattn.timeline.host_names import PROFILER_STEP, SERVING_STEP, serving_phase
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Events, Indexes, Ints, Mask, Nanoseconds, Rows

OPTIMIZER_STEP = r"^Optimizer\.step#"
OPTIMIZER_KERNEL = r"multi_tensor_apply|[Ff]used(Adam|Sgd|SGD|Lamb(?!da)|LAMB|Adagrad)"
STEP_SIZE_TOLERANCE = 0.25  # inferred steps whose launch counts differ by more are not believed
SAME_PASS_SHARE = 0.9  # of their events, by name. Chosen: a GAN's two passes differ by more, and two batches by less
MOST_OPTIMIZERS = 4
SERVER_PAUSE_NS = 100_000_000  # an engine that makes no CUDA call for this long between steps has no requests


class HostSteps(Struct, frozen=True):
    start_ns: Nanoseconds
    end_ns: Nanoseconds
    follows: Mask  # directly after the step before, and not the first of a profiling cycle
    source: str  # markers, serving, optimizer, repetition or whole-trace
    phases: tuple[str, ...] = ()  # of an inference engine's steps: prefill, decode and so on

    def __len__(self) -> int:
        return len(self.start_ns)

    def take(self, is_kept: Mask) -> "HostSteps":
        follows = self.follows & np.append(False, is_kept[:-1])
        phases = tuple(compress(self.phases, is_kept))
        return HostSteps(self.start_ns[is_kept], self.end_ns[is_kept], follows[is_kept], self.source, phases)

    def step_of(self, time_ns: Nanoseconds) -> Indexes:
        """The step during which the host was at each time, or -1."""
        step = np.searchsorted(self.start_ns, time_ns, "right") - 1
        runs_on = np.append(self.follows[1:], False)
        return np.where((step >= 0) & (runs_on[step] | (time_ns <= self.end_ns[step])), step, -1)


def find_steps(timeline: HostEvents, launch_ns: Nanoseconds, work: Rows, extent_ns: tuple[int, int]) -> HostSteps:
    """`launch_ns` is ascending, with one entry for each row of `work` unless all work was lost."""
    annotations, recording = timeline.annotations, timeline.trace.header.recording
    if steps := _from_serving(annotations.named(SERVING_STEP), timeline.calls, launch_ns):
        return steps
    if steps := _from_markers(annotations.named(PROFILER_STEP), launch_ns):
        # The recorder's true step is of a whole marker.
        return steps if recording and recording.step_ms else _cut_at_optimizer(timeline, steps, launch_ns, work)
    if cuts_ns := _optimizer_cuts(annotations.named(OPTIMIZER_STEP).outermost(), launch_ns, work):
        return _between(extent_ns, cuts_ns, "optimizer")
    cuts_ns = _repetition_cuts(timeline.events, launch_ns, work)
    if cuts_ns:
        return _between(extent_ns, cuts_ns, "repetition")
    return _cut_at_optimizer(timeline, _between(extent_ns, [], "whole-trace"), launch_ns, work)


def _cut_at_optimizer(timeline: HostEvents, spans: HostSteps, launch_ns: Nanoseconds, work: Rows) -> HostSteps:
    """Cut up each span that holds several training steps, such as a marker around an epoch."""
    events, optimizer = timeline.events, timeline.annotations.named(OPTIMIZER_STEP).outermost()
    if len(optimizer) <= 1 or np.bincount(spans.step_of(events.start_ns[optimizer.row]) + 1)[1:].max(initial=0) <= 1:
        return spans
    # An optimizer that steps inside the backward pass does so for each parameter.
    engine = timeline.autograd.engine
    optimizer_ends_ns = np.sort(events.end_ns[optimizer.row[~engine.encloses(optimizer.start)]])
    # The backward pass is the same whatever else a step does. A CUDA graph hides it, and leaves only the kernels.
    nodes = engine.row[np.argsort(events.start_ns[engine.row], kind="stable")]
    time_ns, names = (events.start_ns[nodes], events.name[nodes]) if len(nodes) else (launch_ns, events.name[work])

    start_ns: list[int] = []
    end_ns: list[int] = []
    follows: list[bool] = []
    was_cut_short = False
    for first_ns, last_ns, span_follows in zip(spans.start_ns, spans.end_ns, spans.follows, strict=True):
        inside = slice(*np.searchsorted(optimizer_ends_ns, [first_ns, last_ns], "right"))
        edges_ns = _edges_of_like_passes(first_ns, optimizer_ends_ns[inside], time_ns, names)
        if not edges_ns:
            edges_ns = [first_ns, last_ns]
        elif not _launches_much(launch_ns, edges_ns, last_ns):
            edges_ns[-1] = last_ns
        elif len(nodes) and not np.diff(np.searchsorted(time_ns, [edges_ns[-1], last_ns])).any():
            edges_ns.append(last_ns)  # an evaluation. Anything else is half a step, and is not counted
        follows += [span_follows and not was_cut_short, *[True] * (len(edges_ns) - 2)]
        was_cut_short = edges_ns[-1] < last_ns
        start_ns += edges_ns[:-1]
        end_ns += edges_ns[1:]
    if len(start_ns) == len(spans):
        return spans
    return HostSteps(np.array(start_ns), np.array(end_ns), np.array(follows, bool), "optimizer")


def _edges_of_like_passes(
    first_ns: int, optimizer_ends_ns: Nanoseconds, time_ns: Nanoseconds, names: Ints
) -> list[int]:
    """After every nth optimizer step, for the smallest n that leaves the same events between each two; or none."""
    for optimizers in range(1, MOST_OPTIMIZERS + 1):
        edges_ns = [first_ns, *optimizer_ends_ns[optimizers - 1 :: optimizers].tolist()]
        if len(edges_ns) < 3 or len(optimizer_ends_ns) % optimizers:
            continue
        passes = [names[first:stop] for first, stop in pairwise(np.searchsorted(time_ns, edges_ns))]
        if all(_are_the_same(one, passes[-1]) for one in passes[:-1]):
            return edges_ns
    return []


def _are_the_same(names: Ints, other_names: Ints) -> bool:
    if not len(names) or not len(other_names):
        return False
    size = max(names.max(), other_names.max()) + 1
    shared = np.minimum(np.bincount(names, minlength=size), np.bincount(other_names, minlength=size)).sum()
    return bool(shared >= SAME_PASS_SHARE * max(len(names), len(other_names)))


def _launches_much(launch_ns: Nanoseconds, edges_ns: list[int], last_ns: int) -> bool:
    """Whether what follows the last step is more than its logging."""
    *in_steps, afterwards = np.diff(np.searchsorted(launch_ns, [*edges_ns, last_ns]))
    return bool(afterwards > STEP_SIZE_TOLERANCE * min(in_steps))


def _between(extent_ns: tuple[int, int], cuts_ns: list[int], source: str) -> HostSteps:
    edges_ns = np.array([extent_ns[0], *cuts_ns, extent_ns[1]])
    return HostSteps(edges_ns[:-1], edges_ns[1:], np.arange(len(cuts_ns) + 1) > 0, source)


def _outermost_on_main_thread(markers: Spans) -> Rows:
    lanes = markers.events.lane[markers.row]
    return markers.take(lanes == np.bincount(lanes).argmax()).outermost().row


def _from_serving(markers: Spans, calls: Spans, launch_ns: Nanoseconds) -> HostSteps | None:
    """An engine marks only the model's run. The sampling that follows is the step's too, up to a pause."""
    events = markers.events
    if not len(markers):
        return None
    rows = _outermost_on_main_thread(markers)
    start_ns = events.start_ns[rows]
    active = np.append(rows, calls.row[events.lane[calls.row] == events.lane[rows[0]]])
    bursts = Intervals.union(events.start_ns[active], events.end_ns[active] + SERVER_PAUSE_NS)
    burst = np.searchsorted(bursts.start_ns, start_ns, "right") - 1
    next_start_ns = np.append(start_ns[1:], np.iinfo(np.int64).max)
    end_ns = np.minimum(bursts.end_ns[burst] - SERVER_PAUSE_NS, next_start_ns)
    phases = tuple(serving_phase(events.name_of(row)) for row in rows.tolist())
    steps = HostSteps(start_ns, end_ns, np.append(False, np.diff(burst) == 0), "serving", phases)
    launched_in = steps.step_of(launch_ns)
    # An engine without requests may go on stepping, and launch nothing.
    has_work = np.bincount(launched_in[launched_in >= 0], minlength=len(steps)) > 0
    return steps.take(has_work) if has_work.any() else None


def _from_markers(markers: Spans, launch_ns: Nanoseconds) -> HostSteps | None:
    events = markers.events
    if not len(markers):
        return None
    rows = _outermost_on_main_thread(markers)
    start_ns, end_ns = events.start_ns[rows], events.end_ns[rows]
    number = np.array([int(re.sub(r"\D", "", events.name_of(row))) for row in rows])
    follows = np.append(False, np.diff(number) == 1)
    # Stopping the profiler just after its last step() leaves a marker around nothing.
    launched = np.searchsorted(launch_ns, end_ns, "right") - np.searchsorted(launch_ns, start_ns)
    is_stub = (launched == 0) & ~np.append(follows[1:], False) if len(launch_ns) else np.zeros(len(rows), bool)
    is_stub &= end_ns - start_ns < np.max(end_ns - start_ns) / 2
    if len(launch_ns) and not launched.any():
        return None
    return HostSteps(start_ns[~is_stub], end_ns[~is_stub], follows[~is_stub], "markers")


def _optimizer_cuts(optimizer_steps: Spans, launch_ns: Nanoseconds, work: Rows) -> list[int]:
    """After every nth optimizer step, for the smallest n (the number of optimizers) that gives steps of one size."""
    ends_ns = np.sort(optimizer_steps.events.end_ns[optimizer_steps.row])
    for optimizers in range(1, MOST_OPTIMIZERS + 1):
        cuts_ns = ends_ns[optimizers - 1 :: optimizers][:-1]
        if not len(cuts_ns) or len(ends_ns) % optimizers:
            continue
        firsts = np.searchsorted(launch_ns, cuts_ns)
        sizes = np.diff([0, *firsts, len(launch_ns)])
        if _are_alike(sizes):
            return cuts_ns.tolist()
        # A process's first step also creates the optimizer's state: more launches, but of much the same kernels.
        names = optimizer_steps.events.name[work]
        if sizes[0] > sizes[1] and _are_alike(sizes[1:]) and _run_the_same(names[: firsts[0]], names[firsts[0] :]):
            return cuts_ns.tolist()
    return []


def _are_alike(sizes: Ints) -> bool:
    return bool(np.ptp(sizes) <= STEP_SIZE_TOLERANCE * sizes.max())


def _run_the_same(first: Ints, later: Ints) -> bool:
    """Whether most of the distinct kernels of the first step come again."""
    return len(first) > 0 and bool(np.isin(np.unique(first), later).mean() >= 1 - STEP_SIZE_TOLERANCE)


def _repetition_cuts(events: Events, launch_ns: Nanoseconds, work: Ints) -> list[int]:
    """A trace of the device alone has no annotations, but training launches the same kernels in every step."""
    if not events.named(work, OPTIMIZER_KERNEL).any():
        return []
    names = events.name[work]
    counts = np.bincount(names)
    most = int(np.gcd.reduce(counts[counts > 0]))
    for steps in range(most, 1, -1):
        size = len(names) // steps
        if most % steps == 0 and np.array_equal(names[size:], names[:-size]):
            cuts_ns = launch_ns[size::size]
            return cuts_ns.tolist() if (cuts_ns > launch_ns[size - 1 : -1 : size]).all() else []
    return []
