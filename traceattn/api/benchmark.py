"""`traceattn.bench`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar

from traceattn.api.loading import load
from traceattn.api.progress import progress_bar
from traceattn.api.report import Report, study_of
from traceattn.api.result import Result, data_frame, summary_of
from traceattn.benchmark.rating import problems_like, summarise_bench
from traceattn.benchmark.records import BenchRow, BenchSummary
from traceattn.errors import TraceError
from traceattn.recorder.bench import run_bench
from traceattn.recorder.requirements import require_torch
from traceattn.render.benchmark import bench_document
from traceattn.render.document import Document
from traceattn.replay.settings import Settings
from traceattn.report.tables import struct_table
from traceattn.trace.formats.benchmark import Problem

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")
Sizes = int | Sequence[int] | None


class Benchmark(Result):
    """Get one from `traceattn.bench`."""

    def __init__(self, summary: BenchSummary) -> None:
        self._summary: BenchSummary = summary

    @cached_property
    def results(self) -> "pd.DataFrame":
        """A row for each backend, problem and phase."""
        return data_frame(struct_table(self._summary.rows, BenchRow))

    def plot(self) -> Any:
        """TFLOP/s over length, or by backend where there is one length, as a plotly figure."""
        from traceattn.render.figures.benchmark import bench_figure

        return bench_figure(self._summary)

    def _document(self) -> Document:
        return bench_document(self._summary)

    def _figures(self) -> list[Any]:
        return [self.plot()] if self._summary.rows else []


def _sweep(value: Value | Sequence[Value] | None, default: Value) -> Sequence[Value]:
    if value is None:
        return [default]
    return value if isinstance(value, Sequence) and not isinstance(value, str) else [value]  # type: ignore[list-item]


def bench(
    *,
    batch: Sizes = None,
    heads: Sizes = None,
    kv_heads: Sizes = None,
    length: Sizes = None,
    kv_length: Sizes = None,
    head_dim: Sizes = None,
    dtype: str | Sequence[str] | None = None,
    lengths: Sequence[int] = (),
    causal: bool = False,
    mask: bool = False,
    like: Any = None,
    step_ms: float | None = None,
    backends: str | Sequence[str] | None = None,
    custom: Mapping[str, Callable[..., Any]] | None = None,
    backward: bool = True,
    repeats: int = 5,
    peak_tflops: float | None = None,
) -> Benchmark:
    """Run attention alone under each backend.

    Args:
        batch, heads, kv_heads, length, kv_length, head_dim, dtype: Each one value, or several to sweep. By default
            4, 16, as `heads`, 1024, as `length`, 64 and bf16.
        lengths: One batch of these mixed lengths, in place of `batch` and `length`.
        causal, mask: Whether it is causal, and whether the mask is passed as a tensor.
        like: A trace or report to take the shapes from. Its step is then predicted under each backend.
        step_ms: That trace's step time without the profiler.
        backends: By default all that suit the problem and this machine.
        custom: Functions of (q, k, v), in batch, heads, length, head dim, by name.
    """
    Settings(step_ms, peak_tflops)
    sizes = (batch, heads, kv_heads, length, kv_length, head_dim, dtype)
    if like is not None and (lengths or causal or mask or any(size is not None for size in sizes)):
        raise TraceError("the shapes come either from a trace or from the options. Leave out one of the two.")
    if lengths and any(size is not None for size in (batch, length, kv_length)):
        raise TraceError("mixed lengths take the place of the batch and the length. Leave those out.")
    if step_ms is not None and (like is None or isinstance(like, Report)):
        raise TraceError("the step time belongs to a trace to imitate. Give one, or leave it out.")
    require_torch()
    report = None if like is None else like if isinstance(like, Report) else load(like, step_ms=step_ms)
    if report:
        problems = problems_like(summary_of(report))
        backward = backward and bool(summary_of(report).attention.backward_ms)
    else:
        sweeps = (
            _sweep(dtype, "bf16"),
            _sweep(head_dim, 64),
            _sweep(heads, 16),
            _sweep(kv_heads, None),
            _sweep(batch, len(lengths) or 4),
            _sweep(length, max(lengths, default=1024)),
            _sweep(kv_length, None),
        )
        problems = [
            Problem(
                b, h, h if kv_h is None else kv_h, s, s if kv_s is None else kv_s, d, kind, causal, mask, tuple(lengths)
            )
            for kind, d, h, kv_h, b, s, kv_s in product(*sweeps)
        ]
    imitated = (study_of(report), summary_of(report)) if report else None
    with progress_bar() as progress:
        run = run_bench(
            problems,
            [backends] if isinstance(backends, str) else backends,
            custom or {},
            backward=backward,
            repeats=repeats,
            progress=progress,
        )
    return Benchmark(summarise_bench(run, peak_tflops, imitated))
