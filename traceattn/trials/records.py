"""The result of trying fixes on a script. These fields are its JSON, so they are a promise: docs/json.md."""

from typing import Literal

from msgspec import Struct

from traceattn.causes.finding import Finding
from traceattn.quantities import percent
from traceattn.report.records import SCHEMA

TrialStatus = Literal["faster", "same", "slower", "changes-loss", "not-applicable", "failed"]
LossCheck = Literal["agree", "differ", "unknown"]
StopCause = Literal["interrupted", "terminated", "out-of-time"]

JOINER = "+"  # between the names of fixes that are tried together


def small_percent(share: float) -> str:
    """A drift of the losses, which matters far below 1%."""
    if share >= 0.01 or not share:
        return percent(share)
    return f"{share:.2%}" if share >= 1e-4 else f"{share:.3%}" if share >= 1e-5 else "<0.001%"


class BaselineRun(Struct, frozen=True, kw_only=True):
    """The script as it is."""

    step_ms: float
    noise_ms: float | None
    peak_memory_mb: float | None
    loss_drift: float | None  # of the rerun, from the baseline
    losses: tuple[float | None, ...]
    trace: str


class TrialRow(Struct, frozen=True, kw_only=True):
    """One fix, or several together. A fix that failed or took no effect has no measured figures."""

    fix: str
    status: TrialStatus
    predicted_ms: float | None = None
    step_ms: float | None = None
    noise_ms: float | None = None  # how far the mean of as many other steps of this run might lie
    speedup: float | None = None
    peak_memory_mb: float | None = None
    one_off_s: float | None = None  # how much longer its first steps took to settle than the baseline's
    loss_check: LossCheck | None = None
    loss_drift: float | None = None  # the largest difference from the baseline's losses, as a share of them
    loss_tolerance: float | None = None
    reason: str | None = None
    needs_edit: bool = False  # no patch can make the change, but `lines` may still help
    lines: tuple[str, ...] = ()
    losses: tuple[float | None, ...] = ()
    trace: str | None = None
    batch_check: LossCheck | None = None  # for a fix to the loader; `agree` only if seen across an epoch's border
    against: str | None = None  # the row that its status compares it with; None for the baseline
    runs: int = 0  # of the script with these fixes, whose mean is `step_ms`
    patch: str | None = None  # the unified diff that was measured
    command: str | None = None  # that was measured, if it is not the user's own
    settled: bool = True  # False where the status is `same` only because its runs were too few or too uneven


class Part(Struct, frozen=True, kw_only=True):
    """What one fix of the patch gained on top of those before it."""

    fix: str
    before_ms: float
    step_ms: float
    speedup: float


class Proof(Struct, frozen=True, kw_only=True):
    """The patched script against the user's own. The interval holds the true speed-up 19 times in 20."""

    pairs: int  # of runs in alternation, made after the patch was chosen; 0 if the figures are those of the search
    baseline_ms: float
    step_ms: float
    speedup: float
    speedup_low: float
    speedup_high: float
    peak_memory_mb: float | None
    one_off_s: float | None
    payback_steps: int | None  # after which the one-off cost is paid back


class Untried(Struct, frozen=True, kw_only=True):
    fix: str
    predicted_ms: float | None


class TrialSummary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    script: str
    device: str
    best: str | None  # the `fix` of the row that became the patch
    lines: tuple[str, ...]  # that the patch adds
    baseline: BaselineRun
    rerun: BaselineRun | None
    trials: tuple[TrialRow, ...]
    untried: tuple[Untried, ...]
    stopped: StopCause | None  # why those were not tried
    starts: int  # of the script
    findings: tuple[Finding, ...]
    patch: str | None = None
    command: str | None = None  # to run in place of the user's own, where a setting comes from there
    apply: str | None = None  # the command that applies the patch, if it was written
    parts: tuple[Part, ...] = ()
    proof: Proof | None = None
