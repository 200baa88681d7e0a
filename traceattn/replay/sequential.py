"""Predictions in which each piece of work saves just its own time: on the CPU, and of the GPU's work alone."""

from collections.abc import Sequence

from traceattn.replay.constants import HOST_STEP_NOISE, MODEL_ERROR
from traceattn.replay.prediction import Outcome, gain_of, make_prediction
from traceattn.replay.scenarios import Scenario
from traceattn.results.advice import Prediction
from traceattn.results.step_time import StepTime
from traceattn.results.terms import Budget
from traceattn.results.units import share_of


def predict_on_cpu(
    scenario: Scenario, step: StepTime, budget_ms: Budget, unfused_ms: float, saved_by_fixes_ms: Sequence[float]
) -> Prediction:
    """`saved_by_fixes_ms` has the plausible savings, the likeliest first."""
    left_ms = {part: part_ms * scenario.remaining(part) for part, part_ms in budget_ms.items()}
    left_ms["attention"] -= unfused_ms * scenario.remaining("attention") * (1 - scenario.remaining("fused"))
    left_ms["wait_data"] *= scenario.kept_unless("no-data-wait")
    whole_ms = sum(budget_ms.values())
    ratios = [share_of(max(sum(left_ms.values()) - saved_ms, 0), whole_ms) for saved_ms in saved_by_fixes_ms]
    return around_step(scenario, step, ratios)


def around_step(scenario: Scenario, step: StepTime, ratios: Sequence[float]) -> Prediction:
    """From the plausible ratios of the new step to the old, with the noise of a step that is all the host's work."""
    noise_ms = HOST_STEP_NOISE * step.ms
    if step.noise_ms is not None:
        noise_ms = min(max(noise_ms, step.noise_ms), step.ms / 2)
    outcomes = [Outcome(step.ms + sign * noise_ms, ratio) for ratio in ratios for sign in (0, -1, 1)]
    return make_prediction(scenario, step, outcomes)


def predict_gpu_work(scenario: Scenario, ratios: Sequence[float]) -> Prediction:
    """From the plausible ratios of the GPU's new work to its old, the likeliest first. It claims no step time."""
    likeliest = ratios[0]
    error = MODEL_ERROR * min(abs(1 - likeliest), likeliest)
    return Prediction(
        scenario=scenario.text,
        step_ms=None,
        step_low_ms=None,
        step_high_ms=None,
        gain=gain_of(likeliest),
        gain_low=gain_of(max(*ratios, likeliest + error)),
        gain_high=gain_of(min(*ratios, likeliest - error)),
        note="of the GPU's work alone, as the trace is cold; the step gains less if the GPU waits",
        gain_of="gpu-work",
    )
