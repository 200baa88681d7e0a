"""The commands for a training that is under way: watch and snap."""

from pathlib import Path

import click

from traceattn.cli.output import tell, write_utf8
from traceattn.files import home_expanded
from traceattn.quantities import counted
from traceattn.recorder.options import Options
from traceattn.recorder.watch.asking import TIMEOUT_S, take_snap


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    metavar="DIR",
    help="The folder for the log and the traces.",
)
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def watch(script: str, args: tuple[str, ...], folder: Path, module: bool) -> int:
    """Run your real training to its end, and log the time of each step. Its writes are its own.

    Everything after SCRIPT is the script's own. SCRIPT may be a launcher: traceattn watch -o DIR -- torchrun ...
    """
    from traceattn.recorder.script.commands import script_command
    from traceattn.recorder.watch.launching import become_watched

    return become_watched(script_command(script, args, module=module), folder, tell)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--active", "steps", type=click.IntRange(min=1), default=Options.active, show_default=True, metavar="N",
    help="Steps in the trace.",
)  # fmt: skip
@click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(min=0),
    default=TIMEOUT_S,
    show_default=True,
    metavar="SECONDS",
    help="Give up if the job takes no step for so long.",
)
@click.option("--detach", is_flag=True, help="Undo the profiler's lasting slowdown. See docs/watching.md for the risk.")
def snap(folder: Path, steps: int, timeout_s: float, detach: bool) -> None:
    """Take a trace of the job that DIR watches, on every rank, and print the folder that it is in."""
    taken = take_snap(home_expanded(folder), steps=steps, timeout_s=timeout_s, detach=detach, progress=tell)
    tell(f"wrote {counted(taken.ranks, 'trace')}. See `traceattn report {folder}`.")
    if taken.slows_host:
        tell(
            "The profiler leaves the job's host slower from now on, which costs a host-bound step 15 to 30%. The "
            "report shows what it has cost this one, and a snap with --detach undoes it."
        )
    write_utf8(f"{taken.folder}\n")
