"""`traceattn repro`."""

import click

from traceattn.cli.output import STANDARD_STREAM, force_option, tell, write_utf8
from traceattn.cli.reading import prepare_process, with_stdin


@click.command()
@click.argument("trace")
@click.argument("trace2", required=False)
@click.option("-o", "--output", metavar="FILE", help="Write the script to this file, and not to stdout.")
@click.option("--op", metavar="NAME", help="Repeat this op, such as aten::mm, in place of attention.")
@force_option
def repro(trace: str, trace2: str | None, output: str | None, op: str | None, overwrite: bool) -> None:
    """Write a short script that runs and times the attention calls of a trace alone, or of two traces."""
    prepare_process()
    from traceattn.api.repro import reproducer, save_reproducer

    with with_stdin([trace] if trace2 is None else [trace, trace2]) as traces:
        if output is None or output == STANDARD_STREAM:
            write_utf8(reproducer(traces, op))
        else:
            tell(f"wrote {save_reproducer(traces, op, output, overwrite=overwrite)}")
