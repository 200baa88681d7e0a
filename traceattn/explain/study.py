"""One rank, analysed. A study only wires the analyses together, and keeps their results for those who draw on them."""

from functools import cached_property, partial

import numpy as np

from traceattn.attention.finder import find_attention
from traceattn.attention.signs import unresolved_work
from traceattn.budget.bound import agreed_bound, bound_of
from traceattn.budget.host import Host
from traceattn.budget.idle import blame_idle
from traceattn.budget.lasting import Lasting, find_lasting
from traceattn.budget.loss import weigh_loss
from traceattn.budget.memory import Allocations, read_allocations
from traceattn.budget.split import split_steps
from traceattn.budget.transfers import exposed_transfers
from traceattn.explain.fixes import Fixing
from traceattn.explain.fixes.work import StepWork
from traceattn.explain.job import Job
from traceattn.explain.predicting import predict
from traceattn.explain.settings import Settings
from traceattn.hardware.peaks import peak_of
from traceattn.kineto.events import Indexes
from traceattn.kineto.reader import Trace
from traceattn.replay.least_step import omits_waits
from traceattn.replay.pacing import prior_pace
from traceattn.replay.plan import Plan, make_plan
from traceattn.replay.prediction import Predictor
from traceattn.replay.scenarios import Scenario
from traceattn.replay.true_budget import budget_at_pace
from traceattn.results.advice import Prediction
from traceattn.results.privacy import showable_trace
from traceattn.results.step_time import StepTime, best_known_step
from traceattn.results.terms import PARTS, Bound, Budget
from traceattn.roofline.rating import Roofline, rate_work
from traceattn.timeline.categories import Category, categorise
from traceattn.timeline.model import Timeline
from traceattn.timeline.modules import Modules
from traceattn.timeline.phases import work_phases

MOST_STEP_MISMATCH = 10  # short of this factor, the trace may show a part of the step and be blind to the rest
MOST_PROFILER_SLOWDOWN = 10  # of a step of tiny ops on the CPU, with stacks


class Study:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        self.settings = settings
        self.job: Job | None = None  # set before anything is summarised, if other ranks were read too
        self._predictions: dict[str, Prediction] = {}
        self.timeline = timeline = Timeline(showable_trace(trace))
        self.own_category = categorise(timeline)  # what each kernel does, inside attention too
        self.attention = find_attention(timeline, self.own_category, settings.rules)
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
        self.peak = peak_of(timeline.device.name, settings.peak_tflops)
        self.busy_ms = timeline.per_step_ms(timeline.busy.total_ns)
        self.exposed_transfers = exposed_transfers(timeline, self.category)
        self.exposed_transfer_ms = timeline.per_step_ms(self.exposed_transfers.total_ns)
        traced_samples_ms = tuple(((timeline.step_end_ns - timeline.step_start_ns) / 1e6).tolist())
        self.traced = StepTime(timeline.traced_step_ns / 1e6, "traced", traced_samples_ms)
        recording = trace.header.recording
        given_ms = settings.given_step_ms
        # Such a time is not that of the whole step, so it is set aside.
        self.given_step_omits_waits = given_ms is not None and omits_waits(given_ms, self.lasting, self.plan)
        self.step = best_known_step(
            None if self.given_step_omits_waits else given_ms, recording.step_ms if recording else (), self.traced
        )

    @property
    def step_fits_trace(self) -> bool:
        """False for a given time in the wrong unit, or of a whole epoch. Nothing can be predicted from that."""
        least_ms = self.busy_ms if self.timeline.mode == "device" else self.traced.ms / MOST_PROFILER_SLOWDOWN
        fits = least_ms / MOST_STEP_MISMATCH <= self.step.ms <= self.traced.ms * MOST_STEP_MISMATCH
        return fits or self.step.source != "given"

    @cached_property
    def roofline(self) -> Roofline:
        return rate_work(self.timeline, self.category, self.peak)

    @cached_property
    def plan(self) -> Plan | None:
        if self.is_incomplete or not self.timeline.has_launches or not self.timeline.warmup.is_typical:
            return None
        return make_plan(self.timeline, self.host, self.category, self.attention)

    @cached_property
    def lasting(self) -> Lasting:
        """Nothing is known to last in a trace that is cold or incomplete."""
        if self.plan is not None:
            return self.plan.lasting
        is_of_cpu = self.timeline.mode == "cpu" and not self.is_incomplete
        return find_lasting(self.timeline, self.host) if is_of_cpu else Lasting()

    @cached_property
    def predictor(self) -> Predictor | None:
        """A job sets its own before anything is predicted, so that the other ranks are replayed too."""
        if self.plan is None:
            return None
        world_size = self.timeline.trace.header.world_size
        lacks_ranks = (self.job is not None and len(self.job.ranks) > 1) or (world_size is not None and world_size > 1)
        return Predictor(self.plan, prior_pace(self.timeline, self.plan), self.step, lacks_ranks=lacks_ranks)

    @cached_property
    def work_phase(self) -> Indexes:
        """For each piece of work, an index into PHASES."""
        in_attention_backward = self.attention.work_where(lambda kind: kind.phase == "backward")
        return work_phases(self.timeline, self.category, in_attention_backward)

    @cached_property
    def fixing(self) -> Fixing:
        return Fixing(StepWork(self))

    @cached_property
    def modules(self) -> Modules:
        return Modules(self.timeline)

    @cached_property
    def allocations(self) -> Allocations | None:
        return read_allocations(self.timeline)

    def predict(self, scenario: Scenario) -> Prediction:
        if scenario.text not in self._predictions:
            self._predictions[scenario.text] = predict(self, scenario)
        return self._predictions[scenario.text]

    def predicted(self, scenario_text: str) -> Prediction:
        """A prediction that was made earlier, such as the one behind a finding."""
        return self._predictions[scenario_text]

    @cached_property
    def true_budget_ms(self) -> Budget | None:
        if not self.step.is_true or self.predictor is None:
            return None
        return budget_at_pace(self.predictor, self.predictor.paces.likeliest, self.budget_ms, self.timeline, self.idle)

    @cached_property
    def least_budget_ms(self) -> Budget | None:
        """Where the true step is unknown: the budget if the profiler slowed the host as much as it plausibly can."""
        if self.step.is_true or self.predictor is None:
            return None
        return budget_at_pace(self.predictor, self.predictor.paces.fastest, self.budget_ms, self.timeline, self.idle)

    @cached_property
    def bound(self) -> Bound:
        if self.is_incomplete or self.timeline.mode != "device" or not self.timeline.warmup.is_typical:
            return "unknown"
        bound_at = partial(bound_of, self.busy_ms, exposed_transfer_ms=self.exposed_transfer_ms)
        if self.step.is_true:
            return bound_at(self.step.ms, self.true_budget_ms or self.budget_ms)
        least_ms = self.least_budget_ms
        with_fastest_host = bound_at(sum(least_ms.values()), least_ms) if least_ms else None
        return agreed_bound(bound_at(self.step.ms, self.budget_ms), with_fastest_host)
