"""What the host was doing: waiting for the device, loading data, compiling, allocating, waiting for other ranks."""

import re
from functools import cached_property, reduce
from operator import or_

import numpy as np

from traceattn.timeline import host_names
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.model import Timeline
from traceattn.timeline.stacks import parse_frame
from traceattn.trace.events import Mask, Nanoseconds, Rows
from traceattn.waits.blocks import find_blocks, follow_launches
from traceattn.waits.compiling import find_compiling
from traceattn.waits.syncs import Syncs, find_syncs
from traceattn.waits.threads import QUIET_NS, STALL_NS, Threads, between_events, find_long_work

_TORCH_OR_OURS = re.compile(r"\b(torch|traceattn)[/\\]")


class Host:
    """Times here are on the host's clock, also those of device work."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        events, work = timeline.events, timeline.work
        self.threads = threads = Threads(timeline)
        self.calls = threads.calls
        launched = follow_launches(timeline)
        self.work_start_ns, self.work_end_ns = launched.start_ns, launched.end_ns
        self.first_of_launch, self.queue_depth = launched.first_of_launch, launched.queue_depth
        self.is_upload = launched.is_upload
        self.blocks = find_blocks(timeline, threads, launched)
        self.unseen_waits = self._unseen_waits()

        eventless = between_events(timeline, threads)
        quiet = eventless.longer_than(QUIET_NS)
        self.profiler_stalls = timeline.overhead.named(host_names.PROFILER_WORK).intervals()
        self.loading = (
            threads.labelled(host_names.LOADER_RANGE) | threads.frames.named(host_names.LOADER_FRAME).intervals()
        )
        uploads = self.is_upload & threads.drive(work.launch)
        self.staging = Intervals.union(work.launch_ns[uploads], events.end_ns[work.launch[uploads]])
        silences = quiet - self.calls.intervals() - self.profiler_stalls
        self.compiling_by_kind = find_compiling(timeline, threads, silences)
        self.compiling: Intervals = reduce(or_, self.compiling_by_kind.values())
        self.allocating = self.calls.named(host_names.ALLOCATOR_CALL).intervals()
        self.collectives = (
            timeline.annotations.named(host_names.HOST_COLLECTIVE).intervals()
            | timeline.ops.named(host_names.HOST_COLLECTIVE).intervals()
        )
        self.communicating = self.collectives & quiet
        # Long host work that has no other explanation.
        self.stalls = (find_long_work(timeline, threads, eventless) - self._explained()).longer_than(STALL_NS)

    @property
    def launch_delay_ns(self) -> Nanoseconds:
        """From the launch of each piece of work to its start."""
        return np.maximum(self.work_start_ns - self._timeline.work.launch_ns, 0)

    @cached_property
    def syncs(self) -> Syncs:
        return find_syncs(self._timeline, self.blocks)

    def _explained(self) -> Intervals:
        events, rows = self._timeline.events, self.blocks.row
        blocked = Intervals.union(events.start_ns[rows], events.end_ns[rows])
        causes = (self.loading, self.staging, self.communicating, self.compiling, self.allocating, self.profiler_stalls)
        return reduce(or_, causes, blocked)

    def _unseen_waits(self) -> Intervals:
        """Where a sync went on long after all traced work had ended, so that it waited for work that is not shown."""
        blocks, events = self.blocks, self._timeline.events
        is_wait = events.named(blocks.row, "Synchronize")
        since_ns = np.where(blocks.target >= 0, blocks.free_ns, blocks.start_ns)
        return Intervals.union(since_ns[is_wait], events.end_ns[blocks.row[is_wait]]).longer_than(STALL_NS)

    def sync_frames(self) -> Rows:
        """For each sync, the innermost Python frame outside torch, or -1."""
        frames = self._timeline.frames
        return frames.take(frames.events.map_names(frames.row, _is_outside_torch, bool)).row_at(self.syncs.place)


def _is_outside_torch(name: str) -> bool:
    frame = parse_frame(name)
    return frame is not None and frame.has_source and not _TORCH_OR_OURS.search(frame.file)


def is_held_up(handed_over_ns: Nanoseconds, start_ns: Nanoseconds, idle_before_ns: Nanoseconds) -> Mask:
    """Whether work that was launched onto an idle device still lay there for most of the idle time, and for long."""
    return start_ns - np.maximum(STALL_NS, idle_before_ns // 2) > handed_over_ns
