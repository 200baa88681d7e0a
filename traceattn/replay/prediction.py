"""Predicting the step after a change, with a range."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from traceattn.replay.constants import MODEL_ERROR, REPLAY_ERROR, USUAL_DISPATCH_SHARE
from traceattn.replay.costs import NO_HOST, Edit, Edits, Pace, busy_ms
from traceattn.replay.pacing import Prior, fit_paces, step_noise_ms
from traceattn.replay.plan import DISPATCH_PARTS, Plan
from traceattn.replay.scenarios import UNCHANGED, Scenario
from traceattn.replay.simulation import simulate
from traceattn.replay.unseen_ranks import ratios_with_unseen_ranks, without_collectives
from traceattn.results.advice import Prediction
from traceattn.results.step_time import StepTime
from traceattn.results.units import share_of

LEAST_RATIO = 1e-6  # keeps the gain of a step that vanishes finite
USUAL_PACE = Pace(USUAL_DISPATCH_SHARE)

# One step's time in milliseconds. The pace and the edit are those of the predictor's own plan.
Replay = Callable[[Scenario, Pace, Edit | None], float]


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
        self.unchanged_ms = cache(lambda pace: self.replay(UNCHANGED, pace, None))
        self._busy_ms = busy_ms(plan, UNCHANGED)
        self.noise_ms = step_noise_ms(self.unchanged_ms, step)
        self.paces = fit_paces(self.unchanged_ms, prior, step, self.noise_ms)

    @property
    def dispatch_ms(self) -> float:
        """The host's time per step in ops and launches, without the profiler."""
        return self.plan.host_ms(*DISPATCH_PARTS) * self.paces.likeliest.dispatch

    @cached_property
    def _own_work_ms(self) -> float:
        return self.replay(without_collectives(UNCHANGED), self.paces.likeliest, None)

    def step_ms_at(self, pace: Pace) -> float:
        step_ms = share_of(self.step.ms * self.unchanged_ms(pace), self.unchanged_ms(self.paces.likeliest))
        # A replay that is too long is scaled down, but the time that the GPU needs does not shrink with it.
        return max(step_ms, min(max(self._busy_ms, self.unchanged_ms(NO_HOST)), self.step.ms))

    def predict(self, scenario: Scenario, edits: Edits | None = None) -> Prediction:
        likeliest_edit, best_edit, worst_edit = edits or (None, None, None)
        paces = self.paces
        outcomes = [
            self._outcome(scenario, paces.likeliest, likeliest_edit, 0),
            self._outcome(scenario, paces.fastest, likeliest_edit, -self.noise_ms),
            self._outcome(scenario, paces.slowest, likeliest_edit, self.noise_ms),
        ]
        if not self.step.is_true:
            outcomes.append(self._outcome(scenario, USUAL_PACE, likeliest_edit, 0))  # advice is ranked by this one
        if self.lacks_ranks:
            before_ms, ratio = outcomes[0]
            ratios = ratios_with_unseen_ranks(
                lambda changed: self.replay(changed, paces.likeliest, likeliest_edit),
                scenario,
                ratio,
                self.unchanged_ms(paces.likeliest),
                self._own_work_ms,
            )
            outcomes += [Outcome(before_ms, other) for other in ratios]
        if edits is None:
            # Where the work changes, so that its new time is in doubt too, the range has no such limit.
            least_ms = 0 if scenario.changes_work else self._least_ms(scenario, None)
            return make_prediction(scenario, self.step, outcomes, least_ms=least_ms)
        # The edits carry their own doubt. That all of it falls together with the host's is too unlikely to count.
        host_paces = [paces.likeliest] if self.step.is_true else [paces.fastest, paces.slowest]
        for pace in host_paces:
            outcomes.append(self._outcome(scenario, pace, best_edit, -self.noise_ms))
            outcomes.append(self._outcome(scenario, pace, worst_edit, self.noise_ms))
        return make_prediction(scenario, self.step, outcomes, model_error=0)

    def rough_ratio(self, scenario: Scenario, edit: Edit | None) -> float:
        """The new step over the old one from a single replay, for ranking scenarios.

        Without a true step the host is taken at its usual pace, or what the profiler added would count as a gain.
        """
        pace = self.paces.likeliest if self.step.is_true else USUAL_PACE
        return self._outcome(scenario, pace, edit, 0).ratio

    def _outcome(self, scenario: Scenario, pace: Pace, edit: Edit | None, noise_ms: float) -> Outcome:
        before_ms = self.step.ms + noise_ms if self.step.is_true else self.step_ms_at(pace)
        unchanged_ms = self.unchanged_ms(pace)
        # What the true step has beyond all that the trace can explain does not shrink with the rest.
        beyond_ms = max(self.step.ms - self._most_explained_ms, 0) if self.step.is_true else 0
        ratio = _ratio(self.replay(scenario, pace, edit) + beyond_ms, unchanged_ms + beyond_ms)
        # A replay that is longer than the true step has waiting to lose which that step does not have.
        least_ratio = _ratio(self._least_ms(scenario, edit), max(before_ms, min(self._busy_ms, self.step.ms)))
        return Outcome(before_ms, max(ratio, least_ratio))

    def _least_ms(self, scenario: Scenario, edit: Edit | None) -> float:
        """The GPU's work after the change. A true step that is shorter than the traced work scales it down."""
        if "no-straggler" in scenario.switches:
            return 0.0  # this rank may be the one whose work shrinks
        return busy_ms(self.plan, scenario, edit) * min(_ratio(self.step.ms, self._busy_ms), 1)

    @cached_property
    def _most_explained_ms(self) -> float:
        return self.unchanged_ms(self.paces.slowest) * (1 + 2 * REPLAY_ERROR)


def _ratio(new_ms: float, old_ms: float) -> float:
    """A step of no length stays as it is."""
    return new_ms / old_ms if old_ms else 1.0


def gain_of(ratio: float) -> float:
    return 1 / max(ratio, LEAST_RATIO) - 1


def make_prediction(
    scenario: Scenario,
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
        scenario=scenario.text,
        step_ms=likeliest.before_ms * likeliest.ratio,
        step_low_ms=min(steps_ms),
        step_high_ms=max(steps_ms),
        gain=gain_of(likeliest.ratio),
        gain_low=gain_of(max(outcome.ratio for outcome in widened)),
        gain_high=gain_of(min(outcome.ratio for outcome in widened)),
        note=None if step.is_true else "relative to the traced step, as the true one is unknown",
    )


def no_prediction(scenario: Scenario, why: str) -> Prediction:
    return Prediction(
        scenario=scenario.text,
        step_ms=None,
        step_low_ms=None,
        step_high_ms=None,
        gain=None,
        gain_low=None,
        gain_high=None,
        note=why,
    )
