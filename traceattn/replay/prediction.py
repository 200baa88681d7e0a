"""Predicting the step after a change, with a range."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

from msgspec import Struct

from traceattn.quantities import megabytes, ms, printable, share_of, speedup, speedup_range
from traceattn.replay.constants import HOST_STEP_NOISE, MODEL_ERROR, REPLAY_ERROR, USUAL_DISPATCH_SHARE
from traceattn.replay.costs import NO_HOST, Pace, busy_ms
from traceattn.replay.edits import UNCHANGED, Edit, Edits
from traceattn.replay.pacing import Prior, fit_paces, step_noise_ms
from traceattn.replay.plan import DISPATCH_PARTS, HostPart, Plan
from traceattn.replay.simulation import simulate
from traceattn.waits.parts import Budget
from traceattn.waits.step_time import StepTime

LEAST_RATIO = 1e-6  # keeps the gain of a step that vanishes finite
USUAL_PACE = Pace(USUAL_DISPATCH_SHARE)
_PER = {"step": "", "gpu-work": " in the GPU's work", "sample": " per sample", "token": " per token"}
_FITS = {True: ", which fits", False: ", which does not fit", None: ""}

Replay = Callable[[Edit, Pace], float]  # one step's time in milliseconds, by the predictor's own plan


class Prediction(Struct, frozen=True, kw_only=True):
    """What a step would take after a change. `gain` is the speed-up minus one."""

    scenario: str
    step_ms: float | None
    step_low_ms: float | None
    step_high_ms: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    note: str | None = None
    # A cold trace shows the GPU's work, but not how long a step takes. Other sizes are compared per sample or token.
    gain_of: Literal["step", "gpu-work", "sample", "token"] = "step"
    peak_memory_mb: float | None = None
    fits: bool | None = None  # in the GPU's memory; None where it is close, or unknown

    def __repr__(self) -> str:
        parts = [] if self.step_ms is None else [ms(self.step_ms)]
        if self.gain is not None and self.gain_low is not None and self.gain_high is not None:
            whole_range = speedup_range(self.gain_low, self.gain_high)
            parts.append(f"{speedup(self.gain)} as fast{_PER[self.gain_of]} ({whole_range})")
        if self.peak_memory_mb is not None:
            parts.append(f"a peak of {megabytes(self.peak_memory_mb)}{_FITS[self.fits]}")
        note = f" [{self.note}]" if self.note else ""
        return printable(f"{self.scenario}: {', '.join(parts) or 'unknown'}{note}")


class Outcome(NamedTuple):
    """One way in which a change may turn out."""

    before_ms: float
    ratio: float  # the new step over the old one


class Predictor:
    """Predicts relative to the true step, or to the traced one where that is unknown.

    By default it replays its plan alone. A job passes a `replay` that runs the plan along with the other ranks'.
    """

    def __init__(
        self, plan: Plan, prior: Prior, step: StepTime, replay: Replay | None = None, *, lacks_ranks: bool = False
    ) -> None:
        self.lacks_ranks = lacks_ranks  # its collectives wait for ranks that the replay does not have
        self.plan, self.step = plan, step
        self.replay: Replay = replay or partial(simulate, plan)
        self.unchanged_ms = cache(lambda pace: self.replay(UNCHANGED, pace))
        self._busy_ms = busy_ms(plan, UNCHANGED)
        self.noise_ms = step_noise_ms(self.unchanged_ms, step)
        self.paces = fit_paces(self.unchanged_ms, prior, step, self.noise_ms)

    @property
    def dispatch_ms(self) -> float:
        """The host's time per step in ops and launches, without the profiler."""
        return self.plan.host_ms(*DISPATCH_PARTS) * self.paces.likeliest.dispatch

    @cached_property
    def _own_work_ms(self) -> float:
        return self.replay(UNCHANGED.without_collectives(), self.paces.likeliest)

    def step_ms_at(self, pace: Pace) -> float:
        step_ms = share_of(self.step.ms * self.unchanged_ms(pace), self.unchanged_ms(self.paces.likeliest))
        # A replay that is too long is scaled down, but the time that the GPU needs does not shrink with it.
        return max(step_ms, min(max(self._busy_ms, self.unchanged_ms(NO_HOST)), self.step.ms))

    def predict(self, scenario: str, edits: Edits) -> Prediction:
        paces, edit = self.paces, edits.likeliest
        outcomes = [
            self._outcome(edit, paces.likeliest, 0),
            self._outcome(edit, paces.fastest, -self.noise_ms),
            self._outcome(edit, paces.slowest, self.noise_ms),
        ]
        if not self.step.is_true:
            outcomes.append(self._outcome(edit, USUAL_PACE, 0))  # advice is ranked by this one
        if self.lacks_ranks:
            before_ms, ratio = outcomes[0]
            outcomes += [Outcome(before_ms, other) for other in self._ratios_with_unseen_ranks(edit, ratio)]
        if edit.pieces is None:
            # Where the work changes, so that its new time is in doubt too, the range has no such limit.
            least_ms = 0 if edit.changes_work else self._least_ms(edit)
            return make_prediction(scenario, self.step, outcomes, least_ms=least_ms)
        # The edits carry their own doubt. That all of it falls together with the host's is too unlikely to count.
        host_paces = [paces.likeliest] if self.step.is_true else [paces.fastest, paces.slowest]
        for pace in host_paces:
            outcomes.append(self._outcome(edits.best, pace, -self.noise_ms))
            outcomes.append(self._outcome(edits.worst, pace, self.noise_ms))
        return make_prediction(scenario, self.step, outcomes, model_error=0)

    def rough_ratio(self, edit: Edit) -> float:
        """The new step over the old one from a single replay, for ranking changes.

        Without a true step the host is taken at its usual pace, or what the profiler added would count as a gain.
        """
        pace = self.paces.likeliest if self.step.is_true else USUAL_PACE
        return self._outcome(edit, pace, 0).ratio

    def rough_ms(self, edit: Edit) -> tuple[float, float]:
        """The step before and after, from the same single replay."""
        before_ms, ratio = self._outcome(edit, self.paces.likeliest if self.step.is_true else USUAL_PACE, 0)
        return before_ms, before_ms * ratio

    def _outcome(self, edit: Edit, pace: Pace, noise_ms: float) -> Outcome:
        before_ms = self.step.ms + noise_ms if self.step.is_true else self.step_ms_at(pace)
        unchanged_ms = self.unchanged_ms(pace)
        # What the true step has beyond all that the trace can explain does not shrink with the rest.
        beyond_ms = max(self.step.ms - self._most_explained_ms, 0) if self.step.is_true else 0
        ratio = _ratio(self.replay(edit, pace) + beyond_ms, unchanged_ms + beyond_ms)
        # A replay that is longer than the true step has waiting to lose which that step does not have.
        least_ratio = _ratio(self._least_ms(edit), max(before_ms, min(self._busy_ms, self.step.ms)))
        return Outcome(before_ms, max(ratio, least_ratio))

    def _least_ms(self, edit: Edit) -> float:
        """The GPU's work after the change. A true step that is shorter than the traced work scales it down."""
        if edit.evens_ranks:
            return 0.0  # this rank may be the one whose work shrinks
        return busy_ms(self.plan, edit) * min(_ratio(self.step.ms, self._busy_ms), 1)

    def _ratios_with_unseen_ranks(self, edit: Edit, ratio: float) -> tuple[float, ...]:
        """Other values that `ratio`, the new step over the old, may take.

        The replay keeps the time in collectives fixed, but some of that is waiting for the ranks that it lacks. Those
        may gain from the change as this one does, as the stages of a pipeline do, and then the waiting shrinks with
        the rest. Or they may gain less, and then the waiting grows. It is taken to double at most.
        """
        pace = self.paces.likeliest
        exposed_share = 1 - share_of(self._own_work_ms, self.unchanged_ms(pace))
        if not self._own_work_ms or exposed_share <= 0:
            return ()
        shrinking = self.replay(edit.without_collectives(), pace) / self._own_work_ms
        return shrinking, min(ratio + exposed_share, max(ratio, 1.0))

    @cached_property
    def _most_explained_ms(self) -> float:
        return self.unchanged_ms(self.paces.slowest) * (1 + 2 * REPLAY_ERROR)


def _ratio(new_ms: float, old_ms: float) -> float:
    """A step of no length stays as it is."""
    return new_ms / old_ms if old_ms else 1.0


def gain_of(ratio: float) -> float:
    return 1 / max(ratio, LEAST_RATIO) - 1


def make_prediction(
    scenario: str,
    step: StepTime,
    outcomes: Sequence[Outcome],
    model_error: float = MODEL_ERROR,
    least_ms: float = 0,
) -> Prediction:
    """From the plausible outcomes, the likeliest first. The range does not reach below `least_ms`."""
    likeliest = outcomes[0]
    widened = [likeliest]
    for before_ms, ratio in outcomes:
        before_ms, error = max(before_ms, least_ms), model_error * min(abs(1 - ratio), ratio)
        widened += [Outcome(before_ms, max(ratio + sign * error, share_of(least_ms, before_ms))) for sign in (-1, 1)]
    steps_ms = [outcome.before_ms * outcome.ratio for outcome in widened]
    return Prediction(
        scenario=scenario,
        step_ms=likeliest.before_ms * likeliest.ratio,
        step_low_ms=min(steps_ms),
        step_high_ms=max(steps_ms),
        gain=gain_of(likeliest.ratio),
        gain_low=gain_of(max(outcome.ratio for outcome in widened)),
        gain_high=gain_of(min(outcome.ratio for outcome in widened)),
        note=None if step.is_true else "relative to the traced step, as the true one is unknown",
    )


def no_prediction(scenario: str, why: str) -> Prediction:
    return Prediction(
        scenario=scenario,
        step_ms=None,
        step_low_ms=None,
        step_high_ms=None,
        gain=None,
        gain_low=None,
        gain_high=None,
        note=why,
    )


def predict_on_cpu(
    scenario: str, edit: Edit, step: StepTime, budget_ms: Budget, unfused_ms: float, saved_by_fixes_ms: Sequence[float]
) -> Prediction:
    """There each piece of work saves just its own time. `saved_by_fixes_ms` has the likeliest saving first."""
    left_ms = {part: part_ms * edit.remaining(part) for part, part_ms in budget_ms.items()}
    left_ms["attention"] -= unfused_ms * edit.remaining("attention") * (1 - edit.remaining("fused"))
    left_ms["wait_data"] *= edit.remaining_host(HostPart.DATA)
    whole_ms = sum(budget_ms.values())
    ratios = [share_of(max(sum(left_ms.values()) - saved_ms, 0), whole_ms) for saved_ms in saved_by_fixes_ms]
    return around_step(scenario, step, ratios)


def around_step(scenario: str, step: StepTime, ratios: Sequence[float]) -> Prediction:
    """From the plausible ratios of the new step to the old, with the noise of a step that is all the host's work."""
    noise_ms = HOST_STEP_NOISE * step.ms
    if step.noise_ms is not None:
        noise_ms = min(max(noise_ms, step.noise_ms), step.ms / 2)
    outcomes = [Outcome(step.ms + sign * noise_ms, ratio) for ratio in ratios for sign in (0, -1, 1)]
    return make_prediction(scenario, step, outcomes)


def predict_gpu_work(scenario: str, ratios: Sequence[float]) -> Prediction:
    """From the plausible ratios of the GPU's new work to its old, the likeliest first. It claims no step time."""
    likeliest = ratios[0]
    error = MODEL_ERROR * min(abs(1 - likeliest), likeliest)
    return Prediction(
        scenario=scenario,
        step_ms=None,
        step_low_ms=None,
        step_high_ms=None,
        gain=gain_of(likeliest),
        gain_low=gain_of(max(*ratios, likeliest + error)),
        gain_high=gain_of(min(*ratios, likeliest - error)),
        note="of the GPU's work alone, as the trace is cold; the step gains less if the GPU waits",
        gain_of="gpu-work",
    )
