"""`traceattn share` and `traceattn repro`."""

from pathlib import Path

import click

from traceattn.cli.output import STANDARD_STREAM, force_option, tell, write_stdout, write_utf8
from traceattn.cli.reading import prepare_process, with_stdin
from traceattn.files import scratch_folder


@click.command()
@click.argument("trace")
@click.argument("trace2", required=False)
@click.option("-o", "--output", metavar="FILE", help="Write the script to this file, and not to stdout.")
@click.option("--op", metavar="NAME", help="Repeat this op, such as aten::mm, in place of attention.")
@force_option
def repro(trace: str, trace2: str | None, output: str | None, op: str | None, overwrite: bool) -> None:
    """Write a short script that runs and times the attention calls of a trace alone, or of two traces."""
    prepare_process()
    from traceattn.api.sharing import reproducer, save_reproducer

    with with_stdin([trace] if trace2 is None else [trace, trace2]) as traces:
        if output is None or output == STANDARD_STREAM:
            write_utf8(reproducer(traces, op))
        else:
            tell(f"wrote {save_reproducer(traces, op, output, overwrite=overwrite)}")


@click.command()
@click.argument("trace")
@click.argument("trace2", required=False)
@click.option("-o", "--output", metavar="FILE", default="bug.zip", show_default=True, help="The archive to write.")
@click.option(
    "--step-ms",
    type=float,
    multiple=True,
    metavar="MS",
    help="The step's time without the profiler; once for each trace.",
)
@click.option("--neutral-names", is_flag=True, help="Replace the names of your ranges, classes, files and functions.")
@click.option("--force", is_flag=True, help="Replace the archive if it exists.")
def share(
    trace: str, trace2: str | None, output: str, step_ms: tuple[float, ...], neutral_names: bool, force: bool
) -> None:
    """Pack a report (for two traces, a comparison), a reproducer and a trace without personal details."""
    prepare_process()
    from traceattn.api import sharing

    def pack(to: str) -> Path:
        with with_stdin([trace] if trace2 is None else [trace, trace2]) as traces:
            return sharing.share(
                *traces, output=to, step_ms=step_ms or None, neutral_names=neutral_names, overwrite=force
            )

    if output == STANDARD_STREAM:
        with scratch_folder() as folder:
            archive = pack(str(folder))
            content, removed = archive.read_bytes(), sharing.removed_from(archive)
        write_stdout(content)
        for line in removed.splitlines():
            tell(line)
    else:
        archive = pack(output)
        write_utf8(sharing.removed_from(archive))
        tell(f"wrote {archive} ({archive.stat().st_size / 1e6:.1f} MB). Read its report.md before you post it.")
