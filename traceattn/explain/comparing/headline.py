"""The sentences that open a comparison."""

from traceattn.explain.comparing.evidence import Evidence
from traceattn.results.comparison import Reason
from traceattn.results.wording import ms, percent, times

PERCENT_UP_TO_RATIO = 1.2  # a larger change reads better as a factor


def headline(evidence: Evidence, main: Reason) -> str:
    """What attention did, what the step did, and why. Whichever of the two changed comes first."""
    if main.code == "different-workload":
        return main.text
    step = changed(evidence.before.step_ms, evidence.after.step_ms, level=not evidence.noise.significant)
    which = "step" if evidence.basis == "true" else "traced step"
    if not evidence.attention_ms or not all(evidence.attention_ms):
        return f"The {which} {step}. {main.text}"
    attention = changed(*evidence.attention_ms, level=evidence.attention_is_level)
    if evidence.attention_is_level and evidence.noise.significant:
        return f"The {which} {step}, though attention {attention}. {main.text}"
    return f"Attention {attention}, and the {which} {step}. {main.text}"


def changed(before_ms: float, after_ms: float, *, level: bool) -> str:
    figures = f"({ms(before_ms)} to {ms(after_ms)})"
    if level or not (before_ms and after_ms):
        return f"did not change beyond noise {figures}"
    return f"got {faster_or_slower(before_ms, after_ms)} {figures}"


def faster_or_slower(before_ms: float, after_ms: float) -> str:
    ratio = max(before_ms, after_ms) / min(before_ms, after_ms)
    amount = percent(ratio - 1) if ratio < PERCENT_UP_TO_RATIO else times(ratio)
    return f"{amount} {'faster' if after_ms < before_ms else 'slower'}"
