"""One start of the script that left a whole recording, and what a trial reads from it."""

from dataclasses import dataclass
from typing import Any

from traceattn.causes.advisor import Advisor
from traceattn.causes.cause import Absent
from traceattn.causes.pricing.compiling import COMPILED_REGION
from traceattn.cost.families import PRODUCTS
from traceattn.quantities import share_of
from traceattn.report.records import Summary
from traceattn.trace.formats.recording import FORMAT_VERSION, Recorded
from traceattn.trace.formats.trial import Observed
from traceattn.trials.timings import DEVICE_BOUND_SCATTER, HOST_BOUND_SCATTER, Sample
from traceattn.waits.step_time import STANDARD_ERRORS, StepTime


@dataclass(frozen=True)
class Run:
    summary: Summary
    advisor: Advisor
    ranks: tuple[Observed, ...]  # what each observed
    trace: str

    @property
    def observed(self) -> Observed:
        return self.ranks[0]

    @property
    def recording(self) -> Recorded:
        return self.advisor.study.timeline.trace.header.recording or Recorded(FORMAT_VERSION)

    @property
    def on_gpu(self) -> bool:
        return self.advisor.study.timeline.mode != "cpu"

    @property
    def step_ms(self) -> float:
        return self.summary.step.ms

    @property
    def sample(self) -> Sample:
        return self.sample_of(self.summary.step, self.observed)

    def sample_of(self, step: StepTime, observed: Observed) -> Sample:
        """For this run, or for a repeat of it that was only timed."""
        queued_share = None if self.on_gpu else observed.queued_share  # a GPU works on during such a wait
        between_runs = DEVICE_BOUND_SCATTER if self.summary.bound == "device" else HOST_BOUND_SCATTER
        within_run = share_of(step.noise_ms or 0, STANDARD_ERRORS * step.ms)
        return Sample(step.ms, step.ms * (1 - (queued_share or 0)), max(between_runs, within_run))

    @property
    def settling_s(self) -> float | None:
        """How much longer the first steps took than as many later ones."""
        first_s = self.observed.first_steps_s
        return None if first_s is None else first_s - self.observed.first_steps * self.step_ms / 1e3

    @property
    def is_compiled(self) -> bool:
        timeline = self.advisor.study.timeline
        return any(len(spans.named(COMPILED_REGION)) for spans in (timeline.ops, timeline.annotations))

    @property
    def product_dtypes(self) -> set[str | None]:
        """Of its matmuls and convolutions. cuDNN runs fp32 convolutions in TF32 unless it is told not to."""
        kinds = [kind for kind in self.advisor.study.roofline.kinds if kind.family in PRODUCTS]
        uses_tf32 = any(kind.tf32 or (self.on_gpu and kind.family == "convolution") for kind in kinds)
        return {kind.dtype for kind in kinds} | ({"tf32"} if uses_tf32 else set())

    def matches(self, fix: str) -> list[Any]:
        found = self.advisor.detect(fix)
        return [] if isinstance(found, Absent) else found
