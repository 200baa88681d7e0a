"""The part of a trace that its first steps' figures rest on, without what could name its owner."""

import re
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from traceattn.attention.linear import LINEAR_FRAME
from traceattn.quantities import counted
from traceattn.replay.study import Study
from traceattn.sharing.anonymous import anonymised
from traceattn.sharing.names import Names
from traceattn.timeline.host_names import LOADER_FRAME, PROFILER_STEP
from traceattn.timeline.stacks import MODULE_PREFIX, Owner, read_frame
from traceattn.trace.events import Events, Kind, Mask, Rows
from traceattn.trace.formats.recording import FORMAT_VERSION, Recorded
from traceattn.trace.header import KEPT_KEYS
from traceattn.trace.reader import Trace
from traceattn.trace.writer import Mark
from traceattn.waits.culprits import find_culprits
from traceattn.waits.threads import QUIET_NS

# The last tells which frames were open before the profile began.
_ALWAYS = rf"^{re.escape(MODULE_PREFIX)}|{LOADER_FRAME}|{LINEAR_FRAME}|^torch/.*profiler\.py\(\d+\): _?start_trace$"


def needed_frames(study: Study) -> Rows:
    timeline, host = study.timeline, study.host
    events, frames, skew_ns = timeline.events, timeline.frames, timeline.clock_skew_ns
    if not len(frames):
        return frames.row
    rows = [frames.named(_ALWAYS).row, _frames_that_break_silences(study)]
    places = [timeline.ops.start, timeline.calls.start, timeline.work.place]
    if timeline.has_launches:
        rows.append(host.sync_frames())
    stretches = (
        (host.stalls.start_ns, host.stalls.end_ns),
        (study.idle.start_ns + skew_ns, study.idle.end_ns + skew_ns),
    )
    for start_ns, end_ns in stretches:
        culprits = find_culprits(timeline, host.threads, start_ns, end_ns)
        rows += [culprits.function, culprits.caller, culprits.innermost_frame]
        places.append(culprits.place)
    # A place has its source line from the innermost frame of each owner.
    owner = events.map_names(frames.row, lambda name: read_frame(name)[0])
    rows += [
        frames.take(owner == one).row_at(np.concatenate(places)) for one in (Owner.USER, Owner.LIBRARY, Owner.TORCH)
    ]
    found = np.unique(np.concatenate(rows)).astype(np.int64)
    return found[(found >= 0) & (events.kind[found] == Kind.FRAME)]


def _frames_that_break_silences(study: Study) -> Rows:
    """In long host work, time without any event counts as real, and the rest may be the profiler's doing.

    The first and the last edge of a frame in each slice of `QUIET_NS` leave just the same silences.
    """
    host, events, frames = study.host, study.timeline.events, study.host.threads.frames.row
    edge_ns, frame = np.append(events.start_ns[frames], events.end_ns[frames]), np.tile(frames, 2)
    long_work = host.loading | host.stalls | host.compiling
    near = np.flatnonzero(long_work.overlap(edge_ns - QUIET_NS, edge_ns + QUIET_NS) > 0)
    near = near[np.argsort(edge_ns[near], kind="stable")]
    in_slice = edge_ns[near] // QUIET_NS
    is_first, is_last = np.diff(in_slice, prepend=-1) != 0, np.diff(in_slice, append=-1) != 0
    return frame[near[is_first | is_last]]


@dataclass(frozen=True)
class Excerpt:
    trace: Trace
    marks: list[Mark]
    removed: list[str]  # kinds and counts, never the values


def take_excerpt(study: Study, steps: int, names: Names) -> Excerpt:
    timeline, trace = study.timeline, study.timeline.trace
    end_ns = _host_end_ns(study, steps)
    keep = _kept_events(study, steps, end_ns)
    allocations = trace.events.allocations
    events = replace(trace.events.take(keep), allocations=allocations[allocations["time_ns"] <= end_ns])
    header = replace(trace.header, recording=_recording(study, steps, events))
    excerpt = anonymised(replace(trace, events=events, header=header), names)

    dropped_frames = int(((trace.events.kind == Kind.FRAME) & ~keep).sum())
    foreign_keys = sum(key not in KEPT_KEYS for key in header.keys)
    removed = names.scrubber.take_notes()
    if steps < timeline.steps:
        removed.insert(0, f"{counted(timeline.steps - steps, 'step')} of {timeline.steps}")
    if dropped_frames:
        removed.append(f"{counted(dropped_frames, 'Python frame')} that no figure rests on")
    if foreign_keys:
        removed.append(f"{counted(foreign_keys, 'metadata key')} that traceattn does not need")
    if header.is_nsight:
        removed.append("the command, its output and the environment, which Nsight Systems captures")
    removed.append("any names of processes and threads, and any events and arguments that traceattn does not read")
    return Excerpt(excerpt, _marks(study, steps), removed)


def _host_end_ns(study: Study, steps: int) -> int:
    timeline, host = study.timeline, study.timeline.host_steps
    is_followed = steps < timeline.steps and host.follows[steps]
    return int(host.start_ns[steps] - 1 if is_followed else host.end_ns[steps - 1])


def _kept_events(study: Study, steps: int, host_end_ns: int) -> Mask:
    timeline, events = study.timeline, study.timeline.events
    keep = ~events.is_device_work & (events.kind != Kind.OTHER) & (events.kind != Kind.FRAME)
    keep[needed_frames(study)] = True
    keep &= events.start_ns <= host_end_ns
    if timeline.host_steps.source == "optimizer":
        keep[timeline.annotations.named(PROFILER_STEP).row] = False  # `_marks` writes one for each step in their place
    if timeline.mode == "device":
        keep[timeline.work.row[timeline.step < steps]] = True
        keep[timeline.uncounted_work] = events.start_ns[timeline.uncounted_work] <= timeline.step_end_ns[steps - 1]
    # The timeline's further rows are the ops of CUDA graphs, which it makes anew from the recording.
    return keep[: len(timeline.trace.events)]


def _recording(study: Study, steps: int, kept: Events) -> Recorded | None:
    recording = study.timeline.trace.header.recording
    if study.settings.given_step_ms:
        given = (study.settings.given_step_ms,)
        recording = msgspec.structs.replace(recording or Recorded(FORMAT_VERSION), step_ms=given)
    if recording and recording.profiler_op_ns and _ops_and_frames(kept):
        # The profiler spent this on each dropped frame too, so the events that remain carry that cost.
        before = _ops_and_frames(study.timeline.trace.events) * steps / study.timeline.steps
        op_ns = recording.profiler_op_ns * (before / _ops_and_frames(kept))
        recording = msgspec.structs.replace(recording, profiler_op_ns=op_ns)
    return recording


def _ops_and_frames(events: Events) -> int:
    return int(np.isin(events.kind, (Kind.OP, Kind.FRAME)).sum())


def _marks(study: Study, steps: int) -> list[Mark]:
    timeline, attention, work = study.timeline, study.attention, study.timeline.work
    inside = np.flatnonzero(attention.work_call >= 0)
    start_ns, end_ns = (
        np.full(len(attention.call_kind), np.iinfo(np.int64).max),
        np.zeros(len(attention.call_kind), np.int64),
    )
    np.minimum.at(start_ns, attention.work_call[inside], work.start_ns[inside])
    np.maximum.at(end_ns, attention.work_call[inside], work.end_ns[inside])
    marks = []
    for call in np.flatnonzero((attention.call_step < steps) & (attention.call_main >= 0)).tolist():
        kind = attention.kinds[attention.call_kind[call]]
        lane = int(timeline.events.lane[work.row[attention.call_main[call]]])
        marks.append(Mark("attention", f"{kind.backend} {kind.phase}", lane, int(start_ns[call]), int(end_ns[call])))
    if timeline.host_steps.source != "markers" and timeline.steps > 1:
        # Inferring steps again from fewer of them could give others.
        lane, host = int(timeline.events.lane[work.launch[0]]), timeline.host_steps
        marks += [
            Mark(
                "step",
                f"ProfilerStep#{step}",
                lane,
                int(host.start_ns[step]),
                int(host.end_ns[step]) - (steps == step + 1 < timeline.steps),
            )
            for step in range(steps)
        ]
    return marks
