"""`traceattn report`."""

from typing import Any

import click

from traceattn.cli.output import GATE_FAILED, Output, tell, with_output
from traceattn.cli.reading import analysis_options, reading


@click.command()
@click.argument("traces", metavar="TRACE", nargs=-1)
@click.option("--example", is_flag=True, help="Report on the trace that comes with traceattn.")
@click.option("--step-ms", type=float, metavar="MS", help="The time of one step without the profiler.")
@click.option(
    "--what-if",
    multiple=True,
    metavar="SCENARIO",
    help="Predict the step after a change: a fix such as bf16, compile or no-sync; a speed-up such as "
    "attention=2; a size such as batch=2x or length=8192; or a GPU, as in gpu=A100. Join several with commas.",
)
@click.option(
    "--require-backend",
    multiple=True,
    metavar="NAME",
    help="Exit 1 if any other backend ran, or none; exit 2 if that cannot be judged.",
)
@analysis_options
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

    TRACE is a file, plain or compressed; a folder, glob or URL with a trace per rank; the folder of a watched
    run; an archive from `share`; or - for stdin.
    """
    if bool(traces) == example:
        raise click.UsageError("Give a TRACE, or --example.")
    with reading(traces, scheduler) as (named, executor):
        from traceattn.api.loading import EXAMPLE, load

        if require_backend:
            from traceattn.comparison.gates import GateFailedError, check_backend_names

            check_backend_names(require_backend)
        result = load(named or EXAMPLE, executor=executor, **settings)
    output.write(result)
    if require_backend:
        try:
            result.require_backend(*require_backend)
        except GateFailedError as failure:
            tell(str(failure))
            return GATE_FAILED
    return 0
