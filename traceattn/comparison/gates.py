"""Checks for a user's CI.

A gate that passes returns a sentence, one that fails raises `GateFailedError`, and one that cannot be judged raises
`TraceError`. None passes on a guess.
"""

import math
from collections.abc import Sequence

from traceattn.attention.implementations import IMPLEMENTATIONS
from traceattn.causes.finding import Finding
from traceattn.comparison.records import ComparisonSummary
from traceattn.comparison.sides import LOSS_CODES, UNSTEADY_CODES, backends_of, is_complete
from traceattn.comparison.traced_gate import Judgement, judge_traced
from traceattn.errors import TraceError
from traceattn.quantities import ms, share_of
from traceattn.report.records import Summary

BACKENDS = (*dict.fromkeys(row.backend for row in IMPLEMENTATIONS), "hand-written", "custom")


class GateFailedError(AssertionError):
    """An `AssertionError`, so that a test runner counts it as a failed test and not as a broken one."""


def check_backend_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in BACKENDS]:
        raise TraceError(f"the backend {unknown[0]!r} is not known. Use one of: {', '.join(sorted(BACKENDS))}.")


def require_backend(summary: Summary, required: Sequence[str]) -> str:
    """Passes if attention ran, and with no other backend than these on any rank."""
    if not required:
        raise TraceError("name at least one backend to require.")
    check_backend_names(required)
    if not is_complete(summary):
        raise _cannot_judge(_loss(summary.findings))
    ran, wanted = backends_of(summary), " or ".join(required)
    if others := sorted(ran - set(required)):
        raise GateFailedError(f"{', '.join(others)} ran, and {wanted} was required.")
    if unresolved := _first(summary.findings, ("attention-unresolved",)):
        raise _cannot_judge(unresolved.text)
    if any(rank.attention_ms is None for rank in summary.ranks):
        raise _cannot_judge("On some ranks attention could not be identified.")
    if not ran:
        raise GateFailedError(f"no attention ran, and {wanted} was required.")
    return f"only {' and '.join(sorted(ran))} ran."


def fail_if_slower(comparison: ComparisonSummary, percent: float) -> str:
    """Passes unless the new run is more than `percent` slower, and that is beyond noise."""
    _check_limit(percent)
    _refuse_unless_comparable(comparison)
    base, new, work_margin_ms = comparison.base, comparison.new, comparison.noise.work_margin_ms
    if comparison.basis == "traced" and work_margin_ms is not None:
        outcome, text = judge_traced(base, new, percent, work_margin_ms)
    else:
        outcome, text = _judge_step(comparison, percent)
    if outcome == "slower":
        raise GateFailedError(text)
    if outcome == "unknown":
        raise _cannot_judge(text)
    return text


def fail_if_any_slower(comparisons: Sequence[ComparisonSummary], percent: float) -> str:
    """That gate for several runs against one base. A sure failure counts even if another run cannot be judged."""
    _check_limit(percent)
    failures, refusals = [], []
    for comparison in comparisons:
        try:
            fail_if_slower(comparison, percent)
        except GateFailedError as failure:
            failures.append(f"{comparison.new.source}: {failure}")
        except TraceError as refusal:
            refusals.append(f"{comparison.new.source}: {refusal}")
    if failures:
        raise GateFailedError(" ".join(failures + refusals))
    if refusals:
        raise TraceError(" ".join(refusals))
    return f"no run is slower than {comparisons[0].base.source} by more than {percent:g}% and its noise."


def _check_limit(percent: float) -> None:
    if not isinstance(percent, int | float) or not math.isfinite(percent) or percent < 0:
        raise TraceError(f"the limit must be a percentage of 0 or more, not {percent!r}.")


def _judge_step(comparison: ComparisonSummary, limit_percent: float) -> Judgement:
    """By the step alone: a true one, or a traced one on the CPU."""
    subject = "the step" if comparison.basis == "true" else "the traced step"
    percent, limit = 100 * share_of(comparison.step_change_ms, comparison.base.step_ms), f"{limit_percent:g}%"
    if percent <= limit_percent:
        return Judgement("no-slower", f"{subject} changed by {percent:+.1f}%, within the limit of {limit}.")
    slower, margin_ms = f"{subject} is {percent:.1f}% slower", comparison.noise.margin_ms
    if comparison.step_change_ms > margin_ms:
        return Judgement("slower", f"{slower}, above the limit of {limit}.")
    if comparison.basis == "true":
        return Judgement("no-slower", f"{slower}, but that is within its noise of ±{ms(margin_ms)}.")
    remedy = "Pass --step-ms for both runs, or use `traceattn record`."
    return Judgement("unknown", f"{slower.capitalize()}, which may be the profiler's doing. {remedy}")


def _refuse_unless_comparable(comparison: ComparisonSummary) -> None:
    base, new = comparison.base, comparison.new
    if not (base.complete and new.complete):
        raise _cannot_judge(_loss(comparison.findings))
    if comparison.reasons[0].code == "different-workload":
        raise _cannot_judge(comparison.reasons[0].text)
    if unverified := _first(comparison.findings, ("sizes-unknown",)):
        raise _cannot_judge(unverified.text)
    if not (base.step_ms and new.step_ms):
        raise _cannot_judge("A step of no length cannot be compared.")
    if comparison.basis == "true":
        return
    if set_aside := _first(comparison.findings, ("step-time-mismatch",)):
        raise _cannot_judge(set_aside.text)
    if (base.work_ms is None) != (new.work_ms is None):
        raise _cannot_judge("Only one of the traces has GPU work. Record both with the same activities.")
    if not (base.steady and new.steady) and (unsteady := _first(comparison.findings, UNSTEADY_CODES)):
        raise _cannot_judge(unsteady.text)


def _first(findings: Sequence[Finding], codes: Sequence[str]) -> Finding | None:
    return next((finding for finding in findings if finding.code in codes), None)


def _loss(findings: Sequence[Finding]) -> str:
    doubt = _first(findings, (*LOSS_CODES, "no-device-events"))
    return doubt.text if doubt else "A trace has no work to measure."


def _cannot_judge(why: str) -> TraceError:
    return TraceError(f"the gate cannot be judged. {why}")
