"""The commands that record: record and demo."""

import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from traceattn import recorder as capture
from traceattn.cli.output import UNUSABLE_INPUT, Output, options, tell, with_output
from traceattn.errors import INTERRUPTED, TraceError
from traceattn.recorder.options import DEMO_BACKENDS, Options
from traceattn.recorder.script.plan import OPTIMIZER_WAIT_S, Plan

STOPPED_EXIT_CODES: dict[str | None, int] = {"interrupted": INTERRUPTED, "terminated": 128 + signal.SIGTERM}
_SCHEDULE = {
    "skip": "Steps before anything is measured.",
    "timed": "Steps timed without the profiler.",
    "wait": "Steps before each profiling cycle.",
    "warmup": "Steps with the profiler on, but not kept.",
    "active": "Steps in the trace.",
    "repeat": "Profiling cycles.",
}
schedule_options = options(
    *(
        click.option(f"--{name}", default=getattr(Options, name), show_default=True, metavar="N", help=text)
        for name, text in _SCHEDULE.items()
    ),
    click.option("--stacks", is_flag=True, help="Record Python stacks, for layers and source lines."),
    click.option("--memory", is_flag=True, help="Record allocations."),
    click.option("--force", "overwrite", is_flag=True, help="Replace an earlier recording, or any --report file."),
)
allow_writes_option = click.option(
    "--allow-writes", is_flag=True, help="Let the script change files and reach trackers. By default that is held back."
)


def _progress(text: str) -> None:
    if capture.rank() == 0:
        tell(text)


def _traces(own: list[Path]) -> list[Path] | Path:
    """Every rank's, as far as this machine sees them."""
    return own[0].parent if capture.world_size() > 1 else own


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="traces",
    show_default=True,
    help="The folder for the traces.",
)
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@click.option("--keep-running", is_flag=True, help="Make this your real run: it goes on to its end, and may write.")
@allow_writes_option
@click.option(
    "--optimizer-wait",
    "optimizer_wait_s",
    type=click.FloatRange(min=0),
    default=OPTIMIZER_WAIT_S,
    show_default=True,
    metavar="SECONDS",
    help="How long a training script may only evaluate, before calls of its model are taken as steps.",
)
@schedule_options
@with_output("--report")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def record(
    script: str,
    args: tuple[str, ...],
    folder: Path,
    module: bool,
    keep_running: bool,
    allow_writes: bool,
    optimizer_wait_s: float,
    output: Output,
    **schedule: Any,
) -> int:
    """Run a training script unedited, record a few of its steps and print the report.

    Everything after SCRIPT is the script's own. SCRIPT may be a launcher: traceattn record -- torchrun ... train.py
    """
    from traceattn.api.recording import require_torch
    from traceattn.recorder.script.commands import script_command
    from traceattn.recorder.script.runner import run_recorded

    require_torch()
    # What the script prints would spoil a result that another program reads.
    owns_stdout = output.format not in (None, "text") and not output.path
    plan = Plan(
        folder,
        Options(**schedule),
        keep_running=keep_running,
        allow_writes=allow_writes or keep_running,  # Holding back a whole training would lose it.
        optimizer_wait_s=optimizer_wait_s,
    )
    outcome = run_recorded(
        script_command(script, args, module=module),
        plan,
        stdout=sys.stderr if owns_stdout else None,
        progress=tell,
    )
    exit_code = outcome.exit_code or STOPPED_EXIT_CODES.get(outcome.stopped, 0)
    if outcome.held_back:
        tell(outcome.held_back.sentence())
    if outcome.problem:
        tell(outcome.problem)
    if not outcome.paths:
        return exit_code or UNUSABLE_INPUT
    # Each machine of a job has a traceattn of its own. The one with rank 0 reports on all that it can see.
    recorders = [status for status in outcome.statuses if status.paths]
    if recorders[0].rank == 0:
        tell(f"the traces are in {folder}")
        if outcome.stopped != "terminated":
            from traceattn.api.loading import load

            try:
                output.write(load(outcome.paths[0].parent if recorders[0].world_size > 1 else outcome.paths))
            except TraceError as error:
                tell(str(error))
                return exit_code or UNUSABLE_INPUT
    return exit_code


@click.command()
@click.option("--backend", type=click.Choice(DEMO_BACKENDS), help="The attention backend; by default SDPA chooses.")
@click.option(
    "--compare",
    "pair",
    type=click.Choice(DEMO_BACKENDS),
    nargs=2,
    metavar="BASE NEW",
    help="Record two backends and compare them.",
)
@click.option("--batch", type=int, help="By default 512, or less to fit the device.")
@click.option(
    "-o", "--output", "folder", type=click.Path(file_okay=False, path_type=Path), help="Keep the traces in this folder."
)
@schedule_options
@with_output("--report")
def demo(
    backend: str | None,
    pair: tuple[str, str] | None,
    batch: int | None,
    folder: Path | None,
    output: Output,
    **schedule: Any,
) -> None:
    """Train ViT-S/16 on synthetic images, record it and print the report. Without a GPU, a small model on the CPU."""
    from traceattn.api.recording import require_torch

    if backend and pair:
        raise click.UsageError("Give --backend or --compare, not both.")
    require_torch()
    from traceattn.api.comparison import compare
    from traceattn.api.loading import load
    from traceattn.recorder.demo.training import run_demo

    with ExitStack() as stack:
        if folder is None:
            # The ranks of a job must agree on a folder.
            folder = (
                Path("traces")
                if capture.world_size() > 1
                else Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="traceattn-")))
            )
        recorded = run_demo(pair or [backend or "default"], batch, folder, Options(**schedule), _progress)
        if capture.rank() == 0:
            traces = [_traces(own) for own in recorded.values()]
            output.write(compare(*traces) if pair else load(traces[0]))
