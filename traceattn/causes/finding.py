"""What a report tells its reader: a doubt, a piece of advice or a note."""

from typing import Literal

from msgspec import Struct

from traceattn.quantities import printable, speedup, speedup_range
from traceattn.replay.prediction import Prediction

# A doubt undermines the verdict, advice is something to change, and a note is neither. They are shown in this order.
FindingKind = Literal["doubt", "advice", "note"]
# A range of gains is wide if it spans this much, and this share of the likeliest gain.
WIDE_RANGE_GAIN, WIDE_RANGE_SHARE = 0.03, 0.6
_SUBJECTS = {"step": "the step", "gpu-work": "the GPU's work", "sample": "each sample", "token": "each token"}
BEST_COMBINATION = "best-combination"  # the code of the note that predicts several fixes together


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    text: str
    kind: FindingKind
    scenario: str | None = None
    gain: float | None = None
    fix: str | None = None  # the name of the fix that it recommends
    title: str | None = None  # advice in one line, for the first screen
    lines: tuple[str, ...] = ()  # code to add
    cost: str | None = None  # what the fix costs, such as precision or memory
    instead_of: str | None = None  # a better fix that does the same job
    # The rows behind it: a DataFrame of the report, and the values that its columns must have.
    table: str | None = None
    where: dict[str, tuple[str | bool, ...]] = {}

    def __repr__(self) -> str:
        lines = [f"{self.fix or self.code} ({self.kind}): {self.text}", *(f"    {line}" for line in self.lines)]
        return "\n".join(map(printable, lines))


def what_speeds_up(prediction: Prediction) -> str:
    return _SUBJECTS[prediction.gain_of]


def predicted_speedup(prediction: Prediction) -> str:
    """The likeliest speed-up, or the range where one figure would claim too much."""
    likeliest, low, high = prediction.gain, prediction.gain_low, prediction.gain_high
    if likeliest is None or low is None or high is None:
        return "an unknown number of times"
    if likeliest < 0:
        is_wide = high > WIDE_RANGE_GAIN  # a likely loss that may also be a real gain
    else:
        is_wide = high - low > max(WIDE_RANGE_GAIN, WIDE_RANGE_SHARE * likeliest)
    return speedup_range(low, high) if is_wide else speedup(likeliest)


def outcome(prediction: Prediction, *, step_is_true: bool) -> str:
    """Such as "would make the step 1.29x as fast". Without a true step, no one figure of the range is likeliest."""
    likeliest, low, high = prediction.gain or 0, prediction.gain_low or 0, prediction.gain_high or 0
    start, whole_range = f"would make {what_speeds_up(prediction)}", speedup_range(low, high)
    if not (step_is_true or prediction.gain_of == "gpu-work"):
        return f"{start} {whole_range} as fast"
    if predicted_speedup(prediction) == speedup(likeliest):
        return f"{start} {speedup(likeliest)} as fast"
    return f"{start} about {speedup(likeliest)} as fast ({whole_range})"
