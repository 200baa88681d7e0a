"""The results of comparing runs. These fields are its JSON, so they are a promise: docs/json.md."""

from typing import Literal

from msgspec import Struct

from traceattn.causes.finding import Finding
from traceattn.replay.prediction import Prediction
from traceattn.report.records import SCHEMA
from traceattn.waits.parts import Bound

RESIDUAL = "run_to_run"  # the part of a true step that the traced parts, which are another run, overshoot or leave

Basis = Literal["true", "traced"]  # which step times are compared


class Difference(Struct, frozen=True, kw_only=True):
    what: str
    base: str
    new: str


class Run(Struct, frozen=True, kw_only=True):
    """One side of a comparison. A job's figures are means over its ranks."""

    source: str
    step_ms: float
    steps: int  # behind `step_ms`
    spread_ms: float | None  # their standard deviation
    attention_ms: float | None
    bound: Bound
    budget_ms: dict[str, float]
    work_ms: float | None = None  # the GPU's own work, without communication; None on a CPU or if events are lost
    complete: bool = True  # no file is cut off or unreadable, and none lacks kernels
    steady: bool = True  # its traced steps are not all cold, or captures of a graph
    peak_memory_mb: float | None = None
    transfer_ms: float | None = None  # of a job's collectives
    waiting_ms: float | None = None  # in them, for other ranks
    true_low_ms: float | None = None  # the step without the profiler lies between these; equal where it was timed
    true_high_ms: float | None = None
    launches: float | None = None


class Noise(Struct, frozen=True, kw_only=True):
    margin_ms: float  # a smaller change of the step means nothing
    measured: bool  # from the steps' own spread, and not only from what such steps usually vary by
    change_low_ms: float | None  # a 95% interval, where there are enough steps
    change_high_ms: float | None
    significant: bool
    steps_needed: int | None  # per run, to tell a change of this size from the spread; None if there are enough
    text: str
    work_margin_ms: float | None = None  # a smaller change of `Run.work_ms` means nothing


class CallPair(Struct, frozen=True, kw_only=True):
    phase: str
    shape: str
    base_backend: str | None
    new_backend: str | None
    base_ms: float
    new_ms: float
    speedup: float | None
    base_tflops: float | None  # both from one count of FLOPs
    new_tflops: float | None
    base_host_us: float | None  # per call, under the profiler
    new_host_us: float | None
    base_device_us: float | None
    new_device_us: float | None


class OpChange(Struct, frozen=True, kw_only=True):
    op: str
    shape: str
    category: str
    base_count: float | None  # None for a saved report that counted kernels, beside one that counts calls
    new_count: float | None
    base_ms: float
    new_ms: float
    change_ms: float


class RankChange(Struct, frozen=True, kw_only=True):
    """One rank of two jobs, per traced step."""

    rank: int
    base_attention_ms: float | None
    new_attention_ms: float | None
    base_exposed_ms: float  # communication that no other work hides
    new_exposed_ms: float


class CollectiveChange(Struct, frozen=True, kw_only=True):
    """All collectives of one name, per traced step and as a mean over the ranks."""

    name: str
    base_transfer_ms: float
    new_transfer_ms: float
    base_waiting_ms: float | None
    new_waiting_ms: float | None


class Reason(Struct, frozen=True, kw_only=True):
    code: str
    text: str


class Rates(Struct, frozen=True, kw_only=True):
    """Of two runs that differ in size, on one rank."""

    unit: Literal["token", "sample"]
    base_per_s: float
    new_per_s: float
    speedup: float


class ComparisonSummary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    basis: Basis
    base: Run
    new: Run
    differences: tuple[Difference, ...]
    step_change_ms: float
    change_ms: dict[str, float]
    attention_speedup: float | None
    expected_step_speedup: float | None  # had the step gained all that attention saved
    step_speedup: float
    noise: Noise
    reasons: tuple[Reason, ...]
    attention: tuple[CallPair, ...]
    ops: tuple[OpChange, ...]
    findings: tuple[Finding, ...]  # the doubts about either run
    next: tuple[Finding, ...]  # the advice for the new one
    what_if: tuple[Prediction, ...] = ()  # what that advice would gain
    ranks: tuple[RankChange, ...] = ()
    collectives: tuple[CollectiveChange, ...] = ()
    peak_memory_change_mb: float | None = None
    throughput: Rates | None = None


class RankedRun(Struct, frozen=True, kw_only=True):
    """One of several runs, against the first that was given."""

    source: str
    position: int  # in the order given, from 0
    place: int | None  # from 1, and shared by runs that tie; None for a run that cannot be ranked
    tied: bool  # within noise of the fastest run of its place
    step_ms: float
    step_change_ms: float
    step_speedup: float
    margin_ms: float | None  # the noise of that change; None for the first run
    significant: bool  # the change is beyond it
    attention_ms: float | None
    work_ms: float | None
    peak_memory_mb: float | None
    reason: str | None  # the code of the main reason; None for the first run
    reason_text: str | None


class SeriesChange(Struct, frozen=True, kw_only=True):
    """A place in the order given at which the step, or the GPU's work, changed beyond noise."""

    base: str
    new: str
    step_change_ms: float
    reason: str
    reason_text: str


class RankingSummary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    basis: Basis
    runs: tuple[RankedRun, ...]  # the fastest first
    changes: tuple[SeriesChange, ...]
    findings: tuple[Finding, ...]  # the doubts about any run
    next: tuple[Finding, ...]  # the advice for the fastest
    what_if: tuple[Prediction, ...]
