"""`traceattn try`."""

from pathlib import Path
from typing import Any

import click

from traceattn.cli.output import UNUSABLE_INPUT, Output, tell, to_stderr, with_output
from traceattn.cli.recording import STOPPED_EXIT_CODES, allow_writes_option, schedule_options
from traceattn.errors import TraceError
from traceattn.trace.formats.trial import DEFAULT_MINUTES


@click.command("try", context_settings={"allow_interspersed_args": False})
@click.option(
    "--fix",
    multiple=True,
    metavar="NAME,...",
    help="The fixes to try; by default those that the report advises. bf16+cudnn tries two together.",
)
@click.option(
    "-o",
    "--output",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="trials",
    show_default=True,
    help="The folder for fix.patch, and for each run's traces and output.",
)
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module's name, as for `python -m`.")
@click.option("--minutes", default=DEFAULT_MINUTES, show_default=True, help="The most that all runs may take together.")
@click.option(
    "--hang-after",
    "hang_after_s",
    type=float,
    metavar="SECONDS",
    help="Stop a run that finishes no step for so long; by default this follows the baseline.",
)
@allow_writes_option
@schedule_options
@with_output("--report")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def try_fixes(
    script: str,
    args: tuple[str, ...],
    fix: tuple[str, ...],
    folder: Path,
    output: Output,
    **settings: Any,
) -> int:
    """Measure fixes on a training script, and write those that gain as a patch. Your files stay as they are.

    Everything after SCRIPT is the script's own. SCRIPT may be a launcher: traceattn try -- torchrun ... train.py
    """
    from traceattn.api.trial import trial
    from traceattn.api.trial_runs import ScriptError, Terminated

    try:
        result = trial(script, args, fix=fix or None, path=folder, progress=tell, **settings)
    except Terminated:
        tell("terminated.")
        return STOPPED_EXIT_CODES["terminated"]
    except ScriptError as error:
        with to_stderr():
            click.echo(error.output, err=True, nl=False)
        tell(str(error))
        return error.exit_code or UNUSABLE_INPUT
    tell(f"the traces are in {folder}")
    try:
        output.write(result)
    except TraceError:
        if output.path:  # The runs took minutes, so their result must not be lost to a wrong path.
            Output(output.format, None, output.details).write(result)
        raise
    return STOPPED_EXIT_CODES.get(result.stopped, 0)
