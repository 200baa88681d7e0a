"""The result of a benchmark. These fields are its JSON, so they are a promise: docs/json.md."""

from msgspec import Struct

from traceattn.causes.finding import Finding
from traceattn.replay.prediction import Prediction
from traceattn.report.records import SCHEMA


class BenchRow(Struct, frozen=True, kw_only=True):
    """One phase of one backend on one problem. Times are medians over the repeats."""

    backend: str
    phase: str
    shape: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str
    causal: bool
    masked: bool
    device_ms: float
    spread_ms: float  # the longest repeat less the shortest
    host_ms: float | None
    event_ms: float | None
    tflops: float | None
    model_tflops: float | None
    share_of_peak: float | None
    peak_memory_mb: float | None
    relative_error: float | None
    correct: bool | None
    launches: int
    kernel: str | None


class Skipped(Struct, frozen=True, kw_only=True):
    backend: str
    shape: str
    reason: str


class BackendPrediction(Struct, frozen=True, kw_only=True):
    backend: str
    attention_ms: float
    prediction: Prediction


class BenchSummary(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    device: str
    repeats: int
    peak_source: str | None
    rows: tuple[BenchRow, ...]
    skipped: tuple[Skipped, ...]
    step_ms: float | None  # of the trace that the shapes came from
    predictions: tuple[BackendPrediction, ...]
    findings: tuple[Finding, ...]
    versions: dict[str, str]
