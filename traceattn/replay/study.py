"""One rank, analysed: its traced steps, and what the replay adds, which is the step without the profiler."""

from functools import cached_property, partial

from traceattn.cost.growth import Growths
from traceattn.cost.passes import Passes, find_passes
from traceattn.replay.job import Job
from traceattn.replay.pacing import omits_waits, prior_pace
from traceattn.replay.plan import Plan, make_plan
from traceattn.replay.prediction import Predictor
from traceattn.replay.settings import Settings
from traceattn.replay.true_budget import budget_at_pace
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.reader import Trace
from traceattn.waits.lasting import Lasting, find_lasting
from traceattn.waits.parts import Bound, Budget, agreed_bound, bound_of
from traceattn.waits.step_time import best_known_step
from traceattn.waits.traced_step import TracedStep

MOST_STEP_MISMATCH = 10  # short of this factor, the trace may show a part of the step and be blind to the rest
MOST_PROFILER_SLOWDOWN = 10  # of a step of tiny ops on the CPU, with stacks


class Study(TracedStep):
    def __init__(self, trace: Trace, settings: Settings) -> None:
        super().__init__(trace, settings.rules, settings.peak_tflops)
        self.settings = settings
        self.job: Job | None = None  # set before anything is summarised, if other ranks were read too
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
    def passes(self) -> Passes:
        return find_passes(self.timeline, self.attention)

    @cached_property
    def updates_between_passes(self) -> bool:
        timeline = self.timeline
        updates = timeline.annotations.named(OPTIMIZER_STEP).row
        return bool((self.passes.at(timeline.events.end_ns[updates]) >= 0).any())

    @cached_property
    def growths(self) -> Growths | None:
        """None where the batch is unknown."""
        return Growths(self.timeline, self.attention, self.passes) if self.passes.batches else None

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
