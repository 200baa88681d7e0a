"""The host threads that drive the step, and their long stretches of work that issue nothing to the device."""

from functools import cached_property

import numpy as np

from traceattn.timeline.host_names import PROFILER_STEP, SERVING_STEP
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Indexes, Mask, Nanoseconds, Rows

DRIVING_LAUNCH_SHARE = 0.1  # a thread with fewer launches, and no steps or backward, works in the background


class Threads:
    """What was recorded on the driving threads. They take turns, so together they are "the host"."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._is_driving = _driving_lanes(timeline)
        self.calls = self.keep(timeline.calls)
        self.ops = self.keep(timeline.ops)
        self.ranges = self.keep(timeline.annotations)

    @property
    def lanes(self) -> Indexes:
        return np.flatnonzero(self._is_driving)

    @cached_property
    def frames(self) -> Spans:
        return self.keep(self._timeline.frames)

    def drive(self, rows: Rows) -> Mask:
        """Whether each event lies on a driving thread."""
        return self._is_driving[self._timeline.events.lane[rows]]

    def keep(self, spans: Spans) -> Spans:
        on_them = self.drive(spans.row)
        return spans if on_them.all() else spans.take(on_them)

    def labelled(self, pattern: str) -> Intervals:
        """The time in ranges or ops of such a name. Early versions of torch file ranges as ops."""
        return self.ranges.named(pattern).intervals() | self.ops.named(pattern).intervals()


def _driving_lanes(timeline: Timeline) -> Mask:
    events = timeline.events
    launches = np.bincount(events.lane[timeline.work.launch], minlength=len(events.lanes))
    driving = launches >= DRIVING_LAUNCH_SHARE * max(launches.sum(), 1)
    driving[events.lane[timeline.autograd.engine.row]] = True
    driving[events.lane[timeline.annotations.named(f"{PROFILER_STEP}|{SERVING_STEP}").row]] = True
    return driving


# The profiler costs some microseconds for each event, so it cannot explain a long time without one.
COMPUTING_NS = 50_000  # an op that takes this long without calling another is computing, not dispatching
QUIET_NS = 200_000  # this long without an op or call, the host is waiting or in Python
STALL_NS = 2_000_000  # this long, and it is a stall
# However many small ops fill it. In warm steps on H100 and H200, the optimizer's set-up was the longest, at 7 ms.
LONGEST_SETUP_NS = 30_000_000


def between_events(timeline: Timeline, threads: Threads) -> Intervals:
    """The stretches, of `COMPUTING_NS` or more, in which no op or call begins or ends. They may touch."""
    events = timeline.events
    rows = np.append(threads.ops.row, threads.calls.row)
    return _between(timeline, events.start_ns[rows], events.end_ns[rows]).longer_than(COMPUTING_NS)


def find_long_work(timeline: Timeline, threads: Threads, eventless: Intervals) -> Intervals:
    """One long silence, or a long run of ops between two launches that is more than setting up the next."""
    silences = eventless.longer_than(STALL_NS)
    if not timeline.has_launches:
        return silences
    events, work = timeline.events, timeline.work
    launches = work.launch[threads.drive(work.launch)]
    runs = _between(timeline, events.start_ns[launches], events.end_ns[launches]).longer_than(STALL_NS)
    if not len(runs):
        return silences
    length_ns = runs.end_ns - runs.start_ns
    computing = (eventless & threads.ops.outermost().intervals()) - threads.calls.intervals()
    computing_ns = computing.overlap(runs.start_ns, runs.end_ns)
    not_silent_ns = length_ns - silences.overlap(runs.start_ns, runs.end_ns)
    is_work = (2 * computing_ns > length_ns) | (not_silent_ns > LONGEST_SETUP_NS)
    return silences | Intervals(runs.start_ns[is_work], runs.end_ns[is_work])


def _between(timeline: Timeline, start_ns: Nanoseconds, end_ns: Nanoseconds) -> Intervals:
    steps = timeline.host_steps
    edges_ns = np.sort(np.concatenate([start_ns, end_ns, steps.start_ns[:1], steps.end_ns[-1:]]))
    return Intervals(edges_ns[:-1], edges_ns[1:])
