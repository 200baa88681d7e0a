"""Predictions for a job whose joint replay is shorter than its traces, though it has all ranks.

That happens when the members of a collective do not finish it together, as when they share a GPU. The shortest duration
is then less than the transfer. Only the time that the replay lacks is in doubt, and not all time in collectives.
"""

import msgspec

from traceattn.replay.costs import Edits, busy_ms
from traceattn.replay.joint.replaying import NO_STRAGGLER
from traceattn.replay.pacing import Prior
from traceattn.replay.plan import Plan
from traceattn.replay.prediction import Outcome, Predictor, Replay, make_prediction
from traceattn.replay.scenarios import UNCHANGED, Scenario
from traceattn.results.advice import Prediction
from traceattn.results.step_time import StepTime


class ShortfallPredictor(Predictor):
    """The time that the replay lacks may stay, or shrink with the transfers and by as much as the GPU's work does."""

    def __init__(self, plan: Plan, prior: Prior, step: StepTime, replay: Replay, shortfall_ms: float) -> None:
        super().__init__(plan, prior, step, replay)
        self._shortfall_ms = shortfall_ms

    def predict(self, scenario: Scenario, edits: Edits | None = None) -> Prediction:
        pace, edit = self.paces.likeliest, edits.likeliest if edits else None
        saved_ms = busy_ms(self.plan, UNCHANGED) - busy_ms(self.plan, scenario, edit)
        least_left_ms = max(self._shortfall_ms * scenario.remaining("communication") - saved_ms, 0)
        if NO_STRAGGLER in scenario.switches:
            least_left_ms = 0  # all of it may be waiting for the straggler
        before_ms, after_ms = self.unchanged_ms(pace) + self._shortfall_ms, self.replay(scenario, pace, edit)
        outcomes = [
            Outcome(self.step.ms, (after_ms + left_ms) / before_ms) for left_ms in (self._shortfall_ms, least_left_ms)
        ]
        return _widened(super().predict(scenario, edits), make_prediction(scenario, self.step, outcomes))


def _widened(prediction: Prediction, other: Prediction) -> Prediction:
    """With a range that holds the other's too."""
    ends = {"step_low_ms": min, "step_high_ms": max, "gain_low": min, "gain_high": max}
    return msgspec.structs.replace(
        prediction, **{end: outer(getattr(prediction, end), getattr(other, end)) for end, outer in ends.items()}
    )
