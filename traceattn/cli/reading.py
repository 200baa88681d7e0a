"""What the commands that read traces have in common."""

import gc
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from traceattn.cli.output import STANDARD_STREAM, options
from traceattn.errors import TraceError
from traceattn.files import scratch_folder

SCHEDULER_TIMEOUT_S = 15
GC_THRESHOLD_OBJECTS = 200_000

analysis_options = options(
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
def reading(traces: Sequence[str], scheduler: str | None) -> Iterator[tuple[list[str], Any]]:
    """The traces to load, and the executor for their ranks. Import the analysis inside, while workers already read."""
    prepare_process()
    from traceattn.trace.parallel import reading_early

    with with_stdin(traces) as named, reading_early(named), rank_executor(scheduler) as executor:
        yield named, executor


@contextmanager
def with_stdin(traces: Sequence[str]) -> Iterator[list[str]]:
    """The same traces, with a temporary copy of stdin in place of `-`: an archive or a job is read more than once."""
    if STANDARD_STREAM not in traces:
        yield list(traces)
        return
    if traces.count(STANDARD_STREAM) > 1:
        raise click.UsageError("Only one trace can come from stdin.")
    if sys.stdin is None or sys.stdin.isatty():
        raise TraceError("- means stdin, but nothing is piped in. Give the trace's path.")
    with scratch_folder() as folder:
        copy = folder / "stdin"
        with copy.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        try:
            yield [str(copy) if one == STANDARD_STREAM else one for one in traces]
        except TraceError as error:
            error.args = (str(error).replace(str(copy), copy.name),)
            raise


def prepare_process() -> None:
    """For a command that only reads traces. Call it before numpy is imported."""
    # Unwinding, as for Ctrl-C, ends the workers and removes temporary files.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Starting a thread pool for BLAS, which the analysis does not use, is a tenth of a small report's time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing and reading make many objects and no cycles, so looking for those every few hundred is wasted.
    gc.set_threshold(GC_THRESHOLD_OBJECTS)


@contextmanager
def rank_executor(scheduler: str | None) -> Iterator[Any]:
    prepare_process()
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
