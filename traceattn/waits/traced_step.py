"""One rank's steps as they were traced. It only wires the analyses together, and keeps their results."""

from functools import cached_property

import numpy as np

from traceattn.attention.finder import UserRules, find_attention
from traceattn.attention.obstacles import Platform
from traceattn.attention.unresolved import unresolved_work
from traceattn.cost.gpus import peak_of
from traceattn.cost.rating import Roofline, rate_work
from traceattn.timeline.categories import Category, categorise, work_phases
from traceattn.timeline.model import Timeline
from traceattn.timeline.modules import Modules
from traceattn.trace.events import Indexes
from traceattn.trace.privacy import showable_trace
from traceattn.trace.reader import Trace
from traceattn.waits.host import Host
from traceattn.waits.idle import blame_idle, split_steps
from traceattn.waits.lost_work import weigh_loss
from traceattn.waits.memory import Allocations, read_allocations
from traceattn.waits.parts import PARTS, Budget
from traceattn.waits.step_time import StepTime
from traceattn.waits.transfers import exposed_transfers


class TracedStep:
    def __init__(self, trace: Trace, rules: UserRules, peak_tflops: float | None) -> None:
        self.timeline = timeline = Timeline(showable_trace(trace))
        self.own_category = categorise(timeline)  # what each kernel does, inside attention too
        self.attention = find_attention(timeline, self.own_category, rules)
        self.category = np.where(self.attention.work_call >= 0, np.int8(Category.ATTENTION), self.own_category)
        self.unresolved = unresolved_work(timeline, self.category)
        self.host = Host(timeline)
        self.idle = blame_idle(timeline, self.host)
        self.loss = weigh_loss(timeline, self.idle)
        self.is_incomplete = self.loss.is_too_large
        self.budget_ns = split_steps(timeline, self.category, self.idle)
        self.budget_ms: Budget = {
            part: timeline.per_step_ms(row.sum()) for part, row in zip(PARTS, self.budget_ns, strict=True)
        }
        self.peak = peak_of(timeline.device.name, peak_tflops)
        self.busy_ms = timeline.per_step_ms(timeline.busy.total_ns)
        self.exposed_transfers = exposed_transfers(timeline, self.category)
        self.exposed_transfer_ms = timeline.per_step_ms(self.exposed_transfers.total_ns)
        traced_samples_ms = tuple(((timeline.step_end_ns - timeline.step_start_ns) / 1e6).tolist())
        self.traced = StepTime(timeline.traced_step_ns / 1e6, "traced", traced_samples_ms)

    @cached_property
    def attention_platform(self) -> Platform:
        training = any(kind.phase == "backward" for kind in self.attention.kinds)
        return Platform.of(self.timeline.device, self.timeline.trace.header.versions, training=training)

    @cached_property
    def roofline(self) -> Roofline:
        return rate_work(self.timeline, self.category, self.peak)

    @cached_property
    def work_phase(self) -> Indexes:
        """For each piece of work, an index into PHASES."""
        in_attention_backward = self.attention.work_where(lambda kind: kind.phase == "backward")
        return work_phases(self.timeline, self.category, in_attention_backward)

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.timeline)

    @cached_property
    def allocations(self) -> Allocations | None:
        return read_allocations(self.timeline)
