"""A finding that comes with a predicted gain."""

from traceattn.analysis.results import Finding
from traceattn.analysis.study import Study
from traceattn.analysis.wording import gain, gain_range

WORTHWHILE_GAIN = 0.02

Where = dict[str, tuple[str | bool, ...]]


def advise(study: Study, code: str, text: str, *, scenario: str, change: str, table: str, where: Where) -> Finding:
    """`change` is the subject of "... would gain". What gains too little to bother with is only a note."""
    prediction = study.predict(scenario)
    if prediction.gain is None or prediction.gain_low is None or prediction.gain_high is None:
        return Finding(code=code, text=text, kind="note", table=table, where=where)
    how_much = gain(prediction.gain) if study.true_ms else gain_range(prediction.gain_low, prediction.gain_high)
    kind = "advice" if prediction.gain >= WORTHWHILE_GAIN else "note"
    text = f"{text} {change} would gain {how_much}."
    return Finding(code=code, text=text, kind=kind, scenario=scenario, gain=prediction.gain, table=table, where=where)
