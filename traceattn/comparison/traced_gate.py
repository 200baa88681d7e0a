"""Whether a run is slower than another when only traced steps are known.

The profiler slows the host, and by another factor each time, so a traced step only bounds the true one. The GPU's work
and the number of launches repeat. A verdict needs the bounds to lie apart, or those two to settle it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from traceattn.comparison.culprits import FEWER_LAUNCHES_SHARE
from traceattn.comparison.noise import WAITING_NOISE
from traceattn.comparison.records import Run
from traceattn.quantities import ms, share_of, signed_ms
from traceattn.replay.constants import LEAST_DISPATCH_SHARE, LEAST_QUIET_SHARE, PRIOR_SPREAD, USUAL_DISPATCH_SHARE
from traceattn.waits.step_time import STANDARD_ERRORS

# Of the host's traced time in ops and launches, the most that is usually left without the profiler.
MOST_DISPATCH_SHARE = USUAL_DISPATCH_SHARE + STANDARD_ERRORS * PRIOR_SPREAD


class Judgement(NamedTuple):
    outcome: Literal["slower", "no-slower", "unknown"]
    text: str


@dataclass(frozen=True)
class _Step:
    """What a trace says of the step without the profiler."""

    traced_ms: float
    work_ms: float
    low_ms: float
    high_ms: float
    loading_ms: float
    launches: float | None

    @property
    def sure_waiting_ms(self) -> float:
        """The waiting that is not the profiler's. It includes exposed communication."""
        return max(self.low_ms - self.work_ms, 0)

    @property
    def usual_high_ms(self) -> float:
        """Under a profiler that slows the host at least as it usually does, and loading and stalls not at all."""
        position = (MOST_DISPATCH_SHARE - LEAST_DISPATCH_SHARE) / (1 - LEAST_DISPATCH_SHARE)
        by_dispatch_ms = self.low_ms + position * (self.high_ms - self.low_ms)
        return min(max(by_dispatch_ms, self.work_ms + self.sure_waiting_ms / LEAST_QUIET_SHARE), self.high_ms)

    @property
    def most_host_ms(self) -> float:
        """What the host's launching usually takes at most, had it filled the whole traced step."""
        return MOST_DISPATCH_SHARE * self.high_ms

    @property
    def bounds(self) -> str:
        low, high = ms(self.low_ms), ms(self.high_ms)
        return high if low == high else f"{low.removesuffix(' ms')} to {high}"


def _step_of(run: Run, work_ms: float) -> _Step:
    high_ms = run.step_ms if run.true_high_ms is None else run.true_high_ms
    low_ms = max(work_ms, LEAST_DISPATCH_SHARE * high_ms) if run.true_low_ms is None else run.true_low_ms
    return _Step(run.step_ms, work_ms, min(low_ms, high_ms), high_ms, run.budget_ms["wait_data"], run.launches)


def judge_traced(base: Run, new: Run, percent: float, work_margin_ms: float) -> Judgement:
    """Both runs have GPU work."""
    assert base.work_ms is not None
    assert new.work_ms is not None
    return _Pair(_step_of(base, base.work_ms), _step_of(new, new.work_ms), percent, work_margin_ms).judge()


@dataclass(frozen=True)
class _Pair:
    base: _Step
    new: _Step
    limit_percent: float
    work_margin_ms: float

    def judge(self) -> Judgement:
        base, new, limit = self.base, self.new, f"the limit of {self.limit_percent:g}%"
        work_percent, traced_percent = _percent(base.work_ms, new.work_ms), _percent(base.traced_ms, new.traced_ms)
        bounds = f"without the profiler the step took {base.bounds}, and now takes {new.bounds}"
        if self._work_slows_step():
            return Judgement("slower", f"the device time is {work_percent:.1f}% slower, above {limit}.")
        if self._bounds_lie_apart():
            return Judgement("slower", f"the step is slower by more than {limit}: {bounds}.")
        changes = f"the device time changed by {work_percent:+.1f}% and the traced step by {traced_percent:+.1f}%"
        allowed = f"{limit} or the noise of ±{ms(self.work_margin_ms)}"
        if self._nothing_grew():
            return Judgement("no-slower", f"{changes}, within {allowed}.")
        if not self._exceeds(base.low_ms, new.usual_high_ms):
            usual = f"the step took at least {ms(base.low_ms)}, and should now take at most {ms(new.usual_high_ms)}"
            return Judgement("no-slower", f"{changes}. Without the profiler {usual}, which is within {allowed}.")
        waiting_ms = (new.traced_ms - new.work_ms) - (base.traced_ms - base.work_ms)
        return Judgement(
            "unknown",
            f"{changes.capitalize()}. The waiting, which changed by {signed_ms(waiting_ms)}, may be the profiler's: "
            f"{bounds}. Pass --step-ms for both runs, or use `traceattn record`.",
        )

    def _exceeds(self, before_ms: float, after_ms: float) -> bool:
        return after_ms - before_ms > max(self.limit_percent / 100 * before_ms, self.work_margin_ms)

    def _matters(self, change_ms: float) -> bool:
        """Whether so much is beyond the limit of the shortest step that the base run can have had."""
        return self._exceeds(self.base.low_ms, self.base.low_ms + change_ms)

    @property
    def _launch_growth(self) -> float:
        """As a share; 0 where it is small or unknown."""
        if self.base.launches is None or self.new.launches is None:
            return 0.0
        growth = share_of(self.new.launches - self.base.launches, self.base.launches)
        return growth if abs(growth) > FEWER_LAUNCHES_SHARE else 0.0

    def _bounds_lie_apart(self) -> bool:
        base, new = self.base, self.new
        noise_ms = self.work_margin_ms + WAITING_NOISE["true"] * new.sure_waiting_ms
        # More launches are evidence of their own, so the usual bound is then enough.
        most_ms = base.usual_high_ms if self._launch_growth > 0 else base.high_ms
        return self._exceeds(most_ms, new.low_ms) and new.low_ms - most_ms > noise_ms

    def _work_slows_step(self) -> bool:
        """More GPU work costs nothing while the GPU waits for the host, unless the host has more to do as well."""
        base, new = self.base, self.new
        if not (self._exceeds(base.work_ms, new.work_ms) and self._exceeds(base.low_ms, new.low_ms)):
            return False
        # Waiting that went was longer than its lower bound, and makes up for that much of the work.
        spared_ms = max(base.sure_waiting_ms - new.sure_waiting_ms, 0) * MOST_DISPATCH_SHARE / LEAST_DISPATCH_SHARE
        added_ms = new.work_ms - base.work_ms - spared_ms
        outlasts_host = new.low_ms > (base.most_host_ms if self._launch_growth >= 0 else base.usual_high_ms)
        if outlasts_host and self._matters(added_ms):
            return True
        least_growth = min(self._launch_growth, share_of(new.work_ms - base.work_ms, base.work_ms))
        return 100 * least_growth * (1 - share_of(base.loading_ms, base.traced_ms)) > self.limit_percent

    def _nothing_grew(self) -> bool:
        base, new = self.base, self.new
        if self._exceeds(base.traced_ms, new.traced_ms) or self._exceeds(base.low_ms, new.low_ms):
            return False
        if self._matters(new.work_ms - base.work_ms + max(new.loading_ms - base.loading_ms, 0)):
            return False
        if not self._exceeds(new.low_ms, new.most_host_ms):
            return True  # the host keeps up
        if self._launch_growth:
            return 100 * self._launch_growth <= self.limit_percent
        # The same launches in less time show that the profiler's toll changed, which can hide a slower host.
        return self._matters(base.work_ms - new.work_ms) or not self._exceeds(new.traced_ms, base.traced_ms)


def _percent(before_ms: float, after_ms: float) -> float:
    return 100 * share_of(after_ms - before_ms, before_ms)
