"""What the figures plot: the timeline's lanes, and the few series that a summary does not hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from traceattn.attention.kernel_names import short_name
from traceattn.causes.advisor import Advisor
from traceattn.errors import TraceError
from traceattn.replay.prediction import Prediction
from traceattn.replay.scenarios import Scenario
from traceattn.replay.study import Study
from traceattn.report.records import Call
from traceattn.timeline.categories import PHASES, Category
from traceattn.timeline.grouping import label_with_most, number_alike
from traceattn.timeline.intervals import NOTHING, Intervals, pick, total_by
from traceattn.timeline.modules import Where
from traceattn.trace.events import Indexes, Ints, Mask, Nanoseconds
from traceattn.waits.parts import WAIT_PARTS, Wait
from traceattn.waits.stalls import idle_culprits

SPEEDUPS = (1, 1.25, 1.5, 2, 3, 4, 6, 8)
HOST_PARTS = ("attention", "host op", "host op, backward")
EARLIER_WORK = "work of earlier steps"
LEAST_SEEN_SHARE = 0.001  # of a step: about one pixel


class Description(NamedTuple):
    """What a bar stands for."""

    part: str  # a budget part, one of HOST_PARTS, or EARLIER_WORK
    name: str | None  # of the kernel or op; a wait has none
    facts: tuple[tuple[str, str], ...]  # as in ("phase", "forward"), without those that are unknown


@dataclass(frozen=True)
class Lane:
    """One row of the timeline. Each array has an entry for each bar, in order of start."""

    title: str
    start_ns: Nanoseconds  # since the host began the step
    duration_ns: Nanoseconds
    count: Ints  # of the events in the bar, which is more than 1 only in a pooled lane
    described_by: Indexes  # into `descriptions`
    descriptions: list[Description]
    is_marks: bool = False  # it shows that something ran, however briefly, and so is not to scale

    @property
    def start_ms(self) -> list[float]:
        return (self.start_ns / 1e6).tolist()

    @property
    def duration_ms(self) -> list[float]:
        return (self.duration_ns / 1e6).tolist()

    @property
    def since_previous_ns(self) -> list[int]:
        """The starts, in fewer digits."""
        return np.diff(self.start_ns, prepend=0).tolist()

    def after(self, earlier: Intervals, description: Description) -> "Lane":
        """With more bars in front, which share one description."""
        if not len(earlier):
            return self
        return replace(
            self,
            start_ns=np.append(earlier.start_ns, self.start_ns),
            duration_ns=np.append(earlier.end_ns - earlier.start_ns, self.duration_ns),
            count=np.append(np.ones(len(earlier), np.int64), self.count),
            described_by=np.append(np.full(len(earlier), len(self.descriptions)), self.described_by),
            descriptions=[*self.descriptions, description],
        )

    def pooled(self, most_bars: int) -> "Lane":
        """If there are too many bars, the short ones of one part in one slice of time become one.

        That bar is as long as they are together, and is described as the longest of them. A slice's pooled bars are
        laid end to end, so that none hides another.
        """
        if len(self.count) <= most_bars:
            return self
        parts, part_of_description = np.unique([one.part for one in self.descriptions], return_inverse=True)
        extent_ns = int((self.start_ns + self.duration_ns).max() - self.start_ns[0])
        # A slice holds at most one bar for each part, and the start of one long bar.
        slice_ns = extent_ns * (len(parts) + 1) // most_bars + 1
        in_slice, is_long = (self.start_ns - self.start_ns[0]) // slice_ns, self.duration_ns >= slice_ns
        first, pool = number_alike(in_slice, is_long.astype(int), part_of_description[self.described_by])
        duration_ns = total_by(pool, self.duration_ns, len(first)).astype(np.int64)
        before_ns = np.cumsum(duration_ns) - duration_ns
        before_in_slice_ns = before_ns - before_ns[np.searchsorted(in_slice[first], in_slice[first])]
        end_to_end_ns = self.start_ns[np.searchsorted(in_slice, in_slice[first])] + before_in_slice_ns
        start_ns = np.where(is_long[first], self.start_ns[first], end_to_end_ns)
        longest = label_with_most(pool, np.arange(len(pool)), self.duration_ns, len(first))
        order = np.argsort(start_ns, kind="stable")
        used, described_by = np.unique(self.described_by[longest[order]], return_inverse=True)
        return replace(
            self,
            start_ns=start_ns[order],
            duration_ns=duration_ns[order],
            count=total_by(pool, self.count, len(first))[order].astype(np.int64),
            described_by=described_by,
            descriptions=[self.descriptions[at] for at in used.tolist()],
        )


class _Labels(NamedTuple):
    """A label for each event of a lane."""

    names: list[str] | tuple[str, ...]
    of_each: Indexes  # -1 for none

    def at(self, event: int) -> str | None:
        return self.names[self.of_each[event]] if self.of_each[event] >= 0 else None


@dataclass(frozen=True)
class _Events:
    """Those of one step, from which one lane or several are taken."""

    start_ns: Nanoseconds
    duration_ns: Nanoseconds
    part: _Labels
    name: _Labels
    facts: dict[str, _Labels]

    def lane(self, title: str, which: Mask | None = None, *, is_marks: bool = False) -> Lane:
        chosen = np.arange(len(self.start_ns)) if which is None else np.flatnonzero(which)
        chosen = chosen[np.argsort(self.start_ns[chosen], kind="stable")]
        first, described_by = number_alike(
            *(one.of_each[chosen] for one in (self.part, self.name, *self.facts.values()))
        )
        descriptions = [self._describe(event) for event in chosen[first].tolist()]
        count = np.ones(len(chosen), np.int64)
        return Lane(title, self.start_ns[chosen], self.duration_ns[chosen], count, described_by, descriptions, is_marks)

    def _describe(self, event: int) -> Description:
        facts = tuple((fact, label) for fact, labels in self.facts.items() if (label := labels.at(event)))
        return Description(self.part.names[self.part.of_each[event]], self.name.at(event), facts)


def speedup_curve(advisor: Advisor) -> list[tuple[float, Prediction]]:
    curve = [(speedup, advisor.predict(Scenario({"attention": speedup}))) for speedup in SPEEDUPS]
    return curve if advisor.study.attention.kinds and curve[0][1].step_ms is not None else []


def tflops_spans(calls: Sequence[Call]) -> list[float | None]:
    """How far each call's rate may lie above its least."""
    return [
        None if call.tflops_low is None or call.tflops_high is None else call.tflops_high - call.tflops_low
        for call in calls
    ]


def step_lanes(study: Study, step: int) -> list[Lane]:
    """From top to bottom, without those that are empty."""
    timeline = study.timeline
    if not -timeline.steps <= step < timeline.steps:
        raise TraceError(f"there is no step {step}: the trace has steps 0 to {timeline.steps - 1}.")
    step %= timeline.steps
    host = [] if timeline.mode == "cpu" else [_host_ops(study, step).lane("host")]
    lanes = [*host, *_work_lanes(study, step), _waits(study, step).lane("waits")]
    return [lane for lane in lanes if len(lane.count)]


def _work_lanes(study: Study, step: int) -> list[Lane]:
    work = _work(study, step)
    category = work.part.of_each
    is_communication, is_copy = category == Category.COMMUNICATION, category == Category.COPIES

    def running(which: Mask) -> Intervals:
        return Intervals.union(work.start_ns[which], work.start_ns[which] + work.duration_ns[which])

    hidden_ns = (running(is_copy) & running(~is_copy & ~is_communication)).total_ns
    copies_apart = is_copy & (hidden_ns > LEAST_SEEN_SHARE * study.timeline.traced_step_ns)
    main = work.lane("device" if study.timeline.mode == "device" else "ops", ~is_communication & ~copies_apart)
    return [
        main.after(_earlier_work(study, step), Description(EARLIER_WORK, None, ())),
        work.lane("attention", category == Category.ATTENTION, is_marks=True),
        work.lane("copies", copies_apart),
        work.lane("communication", is_communication),
    ]


def _earlier_work(study: Study, step: int) -> Intervals:
    """A host that runs ahead begins a step while the device is still busy. Left blank, that would look idle."""
    timeline, events = study.timeline, study.timeline.events
    origin_ns = timeline.host_steps.start_ns[step]
    until_ns = timeline.work.start_ns[timeline.step == step].min(initial=timeline.step_start_ns[step])
    if until_ns <= origin_ns:
        return NOTHING
    rows = np.flatnonzero(events.is_device_work)
    start_ns, end_ns = (np.clip(edge_ns[rows], origin_ns, until_ns) for edge_ns in (events.start_ns, events.end_ns))
    busy = Intervals.union(start_ns - origin_ns, end_ns - origin_ns)
    # The gaps between its kernels belong to another step, and would only break it into thousands of bars.
    idle = busy.gaps(0, int(until_ns - origin_ns)).longer_than(int(LEAST_SEEN_SHARE * timeline.traced_step_ns))
    return idle.gaps(0, int(until_ns - origin_ns))


def _work(study: Study, step: int) -> _Events:
    timeline, events = study.timeline, study.timeline.events
    own = timeline.step == step
    work = timeline.work.take(own)
    name, op = events.name[work.row], pick(events.name, timeline.work_op[own])
    return _Events(
        work.start_ns - timeline.host_steps.start_ns[step],
        work.duration_ns,
        _Labels([category.label for category in Category], study.category[own]),
        _short_names(study, name),
        {
            "op": _Labels(events.names, np.where(op == name, -1, op)),
            "phase": _Labels(PHASES, study.work_phase[own]),
            **_whereabouts(study, study.modules.work.take(own)),
        },
    )


def _waits(study: Study, step: int) -> _Events:
    """A stretch with several causes has a bar for each, laid end to end."""
    timeline, idle, syncs = study.timeline, study.idle, study.host.syncs
    own = np.flatnonzero(idle.step == step)
    wait_ns = idle.wait_ns[:, own]
    cause, column = np.nonzero(wait_ns)
    before_ns = (np.cumsum(wait_ns, axis=0) - wait_ns)[cause, column]
    stretch, culprits = own[column], idle_culprits(study)
    sync = np.where(cause == Wait.SYNC, pick(syncs.of_block, idle.after_sync[stretch]), -1)
    next_op = pick(timeline.work_op, idle.next_work[stretch])
    return _Events(
        idle.start_ns[stretch] + before_ns - timeline.host_steps.start_ns[step],
        wait_ns[cause, column],
        _Labels(WAIT_PARTS, cause),
        _Labels((), np.full(len(cause), -1)),
        {
            "after": _Labels(syncs.names, sync),
            "host in": _Labels(culprits.names, culprits.name[stretch]),
            "next op": _Labels(timeline.events.names, pick(timeline.events.name, next_op)),
            **_whereabouts(study, culprits.where.take(stretch)),
        },
    )


def _host_ops(study: Study, step: int) -> _Events:
    timeline, events = study.timeline, study.timeline.events
    ops = timeline.top_ops if len(timeline.ops) else study.host.calls
    ops = ops.take(timeline.host_steps.step_of(events.start_ns[ops.row]) == step)
    in_attention = timeline.places.spans(study.attention.host_rows).encloses(ops.start)
    return _Events(
        events.start_ns[ops.row] - timeline.host_steps.start_ns[step],
        ops.end - ops.start,
        _Labels(HOST_PARTS, np.where(in_attention, 0, 1 + timeline.autograd.is_backward(ops.start))),
        _short_names(study, events.name[ops.row]),
        _whereabouts(study, study.modules.at(ops.start)),
    )


def _short_names(study: Study, name: Indexes) -> _Labels:
    used, of_each = np.unique(name, return_inverse=True)
    return _Labels([short_name(study.timeline.events.names[at]) for at in used.tolist()], of_each)


def _whereabouts(study: Study, where: Where) -> dict[str, _Labels]:
    modules = study.modules
    return {
        "module": _Labels(modules.paths, where.module),
        "class": _Labels(modules.types, where.type),
        "line": _Labels(modules.sources, where.source),
        "library": _Labels(modules.sources, where.library_source),
    }
