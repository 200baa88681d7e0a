"""Whether a change of the step time is more than noise."""

import math
import statistics
from collections.abc import Sequence

from traceattn.comparison.records import Basis, Noise
from traceattn.quantities import counted, ms, signed_ms
from traceattn.waits.step_time import STANDARD_ERRORS

MIN_STEPS_FOR_INTERVAL = 5
# Steps of one run resemble each other more than runs do, so their spread understates the noise. Reruns of one script
# moved device time by under 1%, true waiting by up to 10% and traced waiting by 40%.
BUSY_NOISE = 0.01
WAITING_NOISE: dict[Basis, float] = {"true": 0.1, "traced": 0.5}
# A collective's kernel also waits for the other ranks, so it varies as true waiting does.
COMMUNICATION_NOISE = WAITING_NOISE["true"]
PLANNING_ERRORS = 2.2  # Student's t at the dozen degrees of freedom that a few more steps give
MAX_STEPS_ADVISED = 1000
# Two runs' steps differ by 1.4 times their own scatter if they are independent, so a tenth of it is no chance.
IN_STEP_SHARE = 0.1


def student_t(degrees: float, confidence: float = 0.95) -> float:
    """The two-sided quantile, by Fisher's expansion. At 95% it is within 0.2% from 4 degrees of freedom up."""
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    return (
        z
        + (z**3 + z) / (4 * degrees)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * degrees**3)
    )


def spread_ms(samples_ms: Sequence[float]) -> float | None:
    return statistics.stdev(samples_ms) if len(samples_ms) > 1 else None


def sampling_margin(runs: Sequence[Sequence[float]]) -> float | None:
    """How far two runs' means lie apart by chance: half of Welch's 95% interval. None without two steps of each."""
    if min(map(len, runs)) < 2:
        return None
    errors = [statistics.variance(samples) / len(samples) for samples in runs]
    weights = sum(error**2 / (len(samples) - 1) for error, samples in zip(errors, runs, strict=True))
    return student_t(sum(errors) ** 2 / weights) * math.sqrt(sum(errors)) if weights else 0.0


def luck_share(before_ms: Sequence[float], after_ms: Sequence[float]) -> float:
    """The share by which the means of two runs may differ, if each drew its own inputs for every step."""
    if not (before_ms and after_ms and all(before_ms) and all(after_ms)):
        return 0.0
    before, after = ([step_ms / statistics.fmean(run_ms) for step_ms in run_ms] for run_ms in (before_ms, after_ms))
    # A run of one step borrows the scatter of the other.
    margin = sampling_margin([before if len(before) > 1 else after, after if len(after) > 1 else before])
    if margin is None:
        return 0.0
    if len(before) == len(after):
        apart = statistics.stdev(one - other for one, other in zip(before, after, strict=True))
        if apart < IN_STEP_SHARE * statistics.stdev(before):
            return 0.0  # they rise and fall together, as with one seed
    return margin


def judge_noise(
    change_ms: float, samples_ms: Sequence[Sequence[float]], usual_ms: float, work_margin_ms: float | None
) -> Noise:
    """`usual_ms` is what separate runs of such steps differ by, which the samples of one run do not show."""
    fewest = min(map(len, samples_ms))
    variance = sum(map(statistics.variance, samples_ms)) if fewest > 1 else 0.0
    half_width_ms = sampling_margin(samples_ms) if fewest >= MIN_STEPS_FOR_INTERVAL else None
    # Too few steps for an interval can still show that they scatter.
    scatter_ms = STANDARD_ERRORS * math.sqrt(variance / max(fewest, 1)) if half_width_ms is None else half_width_ms
    margin_ms = max(usual_ms, scatter_ms)
    significant = abs(change_ms) > margin_ms

    needed = math.ceil(variance * (PLANNING_ERRORS / change_ms) ** 2) if abs(change_ms) > usual_ms else 0
    needed = min(max(needed, MIN_STEPS_FOR_INTERVAL), MAX_STEPS_ADVISED)
    text = f"The change of {signed_ms(change_ms)} is {'beyond' if significant else 'within'} the ±{ms(margin_ms)} "
    text += "that such steps vary by between runs." if usual_ms >= scatter_ms else "that these steps scatter by."
    if half_width_ms is not None:
        text += (
            f" Its 95% interval is {signed_ms(change_ms - half_width_ms)} to {signed_ms(change_ms + half_width_ms)}."
        )
    if needed > fewest:
        goal = "an interval" if half_width_ms is None else "telling it from the spread"
        text += f" Time {counted(needed - fewest, 'more step')} per run for {goal}" + (
            ": `traceattn record` does." if not fewest else "."
        )
    return Noise(
        margin_ms=margin_ms,
        measured=half_width_ms is not None,
        change_low_ms=None if half_width_ms is None else change_ms - half_width_ms,
        change_high_ms=None if half_width_ms is None else change_ms + half_width_ms,
        significant=significant,
        steps_needed=needed if needed > fewest else None,
        text=text,
        work_margin_ms=work_margin_ms,
    )
