"""What a report tells its reader: a doubt, a piece of advice or a note."""

from typing import Literal

from msgspec import Struct

from traceattn.quantities import gain, gain_range, percent
from traceattn.replay.prediction import Prediction

# A doubt undermines the verdict, advice is something to change, and a note is neither. They are shown in this order.
FindingKind = Literal["doubt", "advice", "note"]
# A range of gains is wide if it spans this much, and this share of the likeliest gain.
WIDE_RANGE_GAIN, WIDE_RANGE_SHARE = 0.03, 0.6
LEAST_SHOWN_SHARE = 0.0005
_GAIN_OF = {"gpu-work": " in GPU time", "sample": " per sample", "token": " per token"}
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
        """As a person would read it. The text can hold a trace's names, whose control codes could drive a terminal."""
        lines = [f"{self.fix or self.code} ({self.kind}): {self.text}", *(f"    {line}" for line in self.lines)]
        return "\n".join("".join(char if char.isprintable() else "\ufffd" for char in line) for line in lines)


def predicted_gain(prediction: Prediction) -> str:
    """The likeliest gain, or the range where one figure would claim too much."""
    return _gain_or_range(prediction) + _GAIN_OF.get(prediction.gain_of, "")


def _gain_or_range(prediction: Prediction) -> str:
    likeliest, low, high = prediction.gain, prediction.gain_low, prediction.gain_high
    if likeliest is None or low is None or high is None:
        return "an unknown amount"
    if likeliest < -LEAST_SHOWN_SHARE:
        # A likely loss that may also be a real gain is not stated as if certain.
        return f"{percent(low)} to {percent(high)}" if high > WIDE_RANGE_GAIN else percent(likeliest)
    is_wide = high - low > max(WIDE_RANGE_GAIN, WIDE_RANGE_SHARE * likeliest)
    return gain_range(low, high) if is_wide else gain(likeliest)
