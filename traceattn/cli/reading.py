"""The commands that read traces: report, compare and share."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from traceattn.cli.output import GATE_FAILED, Output, options, tell, with_output, write_utf8
from traceattn.errors import TraceError

SCHEDULER_TIMEOUT_S = 15
GC_THRESHOLD_OBJECTS = 200_000

_analysis_options = options(
    click.option("--peak-tflops", type=float, help="The GPU's dense peak, if traceattn does not know it."),
    click.option(
        "--attention-kernel",
        "attention_kernels",
        multiple=True,
        metavar="REGEX",
        help="Count kernels with such a name as attention.",
    ),
    click.option(
        "--attention-range",
        "attention_ranges",
        multiple=True,
        metavar="NAME",
        help="Count this record_function range as attention.",
    ),
    click.option(
        "--scheduler", metavar="ADDRESS", help="Analyse a job's ranks on this Dask cluster, which must see the files."
    ),
)


@contextmanager
def _executor(scheduler: str | None) -> Iterator[Any]:
    # Starting a thread pool for BLAS, which the analysis does not use, is a tenth of a small report's time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing and reading make many objects and no cycles, so looking for those every few hundred is wasted.
    gc.set_threshold(GC_THRESHOLD_OBJECTS)
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise TraceError('--scheduler needs Dask: pip install "dask[distributed]" (the `dask` extra).') from error
    try:
        client = Client(scheduler, timeout=SCHEDULER_TIMEOUT_S)
    except (OSError, ValueError) as error:
        raise TraceError(f"{scheduler}: no Dask scheduler answers there ({error}). Check the address.") from error
    with client:
        yield client


@click.command()
@click.argument("traces", metavar="TRACE", nargs=-1)
@click.option("--example", is_flag=True, help="Report on the trace that comes with traceattn.")
@click.option("--step-ms", type=float, metavar="MS", help="The time of one step without the profiler.")
@click.option(
    "--what-if",
    multiple=True,
    metavar="SCENARIO",
    help="Predict the step after a change: attention=2, fused=4, graphs, no-sync, no-data-wait, matmul=1.5. Join "
    "several with commas.",
)
@click.option("--require-backend", multiple=True, metavar="NAME", help="Exit 1 if any other backend ran, or none.")
@_analysis_options
@with_output("-o", "--output")
def report(
    traces: tuple[str, ...],
    example: bool,
    require_backend: tuple[str, ...],
    scheduler: str | None,
    output: Output,
    **settings: Any,
) -> int:
    """Say where the step's time went, and what a faster attention would gain.

    TRACE is a file, plain or compressed; a folder, glob or URL with a trace per rank; or an archive from `share`.
    """
    if bool(traces) == example:
        raise click.UsageError("Give a TRACE, or --example.")
    with _executor(scheduler) as executor:
        from traceattn.analysis.gates import check_backend_names, other_backends
        from traceattn.api.loading import load
        from traceattn.api.locations import EXAMPLE

        check_backend_names(require_backend)
        result = load(traces or EXAMPLE, executor=executor, **settings)
    output.write(result)
    if require_backend and (failure := other_backends(result._summary, require_backend)):
        tell(failure)
        return GATE_FAILED
    return 0


def _pair(base: str, new: str | None) -> list[str]:
    from traceattn.api.loading import is_shared_pair
    from traceattn.api.locations import find_traces

    if new is not None:
        return [base, new]
    if not is_shared_pair(both := find_traces(base)):
        raise click.UsageError("Give two traces, or an archive that `share` made of two.")
    return both


@click.command()
@click.argument("base")
@click.argument("new", required=False)
@click.option("--step-ms", type=float, nargs=2, metavar="MS MS", help="The two steps' times without the profiler.")
@click.option(
    "--fail-if-slower",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit 1 if the new step is this much slower, beyond noise.",
)
@_analysis_options
@with_output("-o", "--output")
def compare(
    base: str, new: str | None, fail_if_slower: float | None, scheduler: str | None, output: Output, **settings: Any
) -> int:
    """Say why the step changed from BASE to NEW, or did not. Each is what `report` takes."""
    with _executor(scheduler) as executor:
        from traceattn.analysis.gates import slowdown
        from traceattn.api import comparison

        result = comparison.compare(*_pair(base, new), executor=executor, **settings)
    output.write(result)
    if fail_if_slower is None:
        return 0
    failed, text = slowdown(result._summary, fail_if_slower)
    tell(text)
    return GATE_FAILED if failed else 0


@click.command()
@click.argument("trace")
@click.argument("trace2", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="bug.zip",
    show_default=True,
    help="The archive to write.",
)
@click.option(
    "--step-ms",
    type=float,
    multiple=True,
    metavar="MS",
    help="The step's time without the profiler; once for each trace.",
)
@click.option("--force", is_flag=True, help="Replace the archive if it exists.")
def share(trace: str, trace2: str | None, output: Path, step_ms: tuple[float, ...], force: bool) -> None:
    """Pack a report (a comparison, for two traces) and a trimmed trace without personal details, for a bug report."""
    from traceattn.api import sharing
    from traceattn.api.loading import load

    traces = [trace] if trace2 is None else [trace, trace2]
    if len(step_ms) not in (0, len(traces)):
        raise click.UsageError("Give --step-ms once for each trace.")
    if output.suffix != ".zip":
        raise TraceError(f"{output}: the archive's name must end in .zip.")
    if output.exists() and not force:
        raise TraceError(f"{output}: already exists. Choose another path, or replace it with --force.")
    reports = [load(one, step_ms=one_ms) for one, one_ms in zip(traces, step_ms or [None] * len(traces), strict=True)]
    write_utf8(sharing.share(reports, output))
    tell(
        f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Op, kernel and range names and tensor shapes are "
        "still in it."
    )
