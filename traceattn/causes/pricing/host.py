"""Taking work out of a step together with the host's time for it, and the long host work that has a known cause."""

import numpy as np

from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import DISPATCH_PARTS
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.intervals import Intervals, pick
from traceattn.timeline.model import Timeline
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Floats, Mask
from traceattn.trace.formats.recording import GC_RANGE

_COLLECT_FRAME = r"^<built-in function collect>$"


def drop_work(step: EditableStep, which: Mask) -> None:
    """The kernels go, with the host's time that leads up to them and the syncs that wait for them."""
    step.remove(which)
    step.scale_host(which, 0)
    step.drop_syncs(syncs_after(step.work, which))


def syncs_after(work: StepWork, which: Mask) -> Mask:
    """For each of the host's syncs, whether it follows straight on a piece of this work."""
    return pick(in_whole_timeline(work, which), work.study.host.syncs.last_work, False)


def in_whole_timeline(work: StepWork, which: Mask) -> Mask:
    """The same pieces, as a mask over all of `timeline.work`."""
    whole = np.zeros(len(work.timeline.work), bool)
    whole[work.window] = which
    return whole


def dispatch_before_ns(work: StepWork) -> Floats:
    """For each piece of work, the host's time in ops and launches since the launch before. Zero on the CPU."""
    if (plan := work.study.plan) is None:
        return np.zeros(len(work))
    return np.diff(plan.work.host_elapsed_ns[list(DISPATCH_PARTS)].sum(axis=0), prepend=0)


def remove_host_time(step: EditableStep, stretches: Intervals) -> None:
    """These stretches launch nothing. A long one is a stall, and a short one counts as dispatch."""
    work, stalls = step.work, step.study.host.stalls
    if step.study.plan is None:
        step.remove_pauses(stretches - step.timeline.busy)
        step.remove(stretches.overlap(work.work.start_ns, work.work.start_ns + 1) > 0)
        return
    step.remove_pauses(stretches & stalls)
    launch_ns, dispatch_ns = work.work.launch_ns, dispatch_before_ns(work)
    since_ns = np.append(step.timeline.host_steps.start_ns[step.study.plan.first_step], launch_ns[:-1])
    short_ns = (stretches - stalls).overlap(since_ns, launch_ns)
    step.host_share *= 1 - np.minimum(short_ns / np.maximum(dispatch_ns, 1), 1)


def collections(timeline: Timeline) -> Spans:
    """The calls of gc.collect(), which show only in a recording or with stacks."""
    marked = timeline.annotations.named(f"^{GC_RANGE}$")
    return marked if len(marked) else timeline.frames.named(_COLLECT_FRAME)


def stalls_after(study: Study, which: Mask) -> Intervals:
    """The long host work between each such piece of `timeline.work` and the next launch."""
    timeline = study.timeline
    until_ns = np.append(timeline.work.launch_ns[1:], timeline.host_steps.end_ns[-1])
    between = Intervals.union(timeline.work.launch_ns[which], until_ns[which])
    return (study.host.stalls & between) - collections(timeline).intervals()
