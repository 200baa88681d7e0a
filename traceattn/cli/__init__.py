"""The `traceattn` command. Results go to stdout; progress and errors to stderr."""

import gc
import os
import sys
from importlib import import_module
from pathlib import Path

import click

from traceattn.cli.output import UNUSABLE_INPUT, settle_streams, tell, to_stderr
from traceattn.errors import INTERRUPTED, TraceError
from traceattn.version import __version__

# Each command's module and function. Only the one that runs is imported.
_COMMANDS = {
    "bench": ("benchmark", "bench"),
    "compare": ("compare", "compare"),
    "demo": ("recording", "demo"),
    "record": ("recording", "record"),
    "report": ("report", "report"),
    "repro": ("share", "repro"),
    "share": ("share", "share"),
    "snap": ("watching", "snap"),
    "try": ("trial", "try_fixes"),
    "watch": ("watching", "watch"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            # click suggests the nearest name from among those that it has.
            self.commands = {name: click.Command(name) for name in _COMMANDS}
            return None
        module, function = _COMMANDS[cmd_name]
        return getattr(import_module(f"traceattn.cli.{module}"), function)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="traceattn")
def program() -> None:
    """Say why a faster attention did not make training faster, from a torch.profiler trace.

    Try `traceattn report --example`. Exit 0: done. 1: a gate that you asked for failed. 2: unusable input.
    """


def main() -> None:
    try:
        status = _run()
    finally:
        settle_streams()
    gc.freeze()  # or Python would search all objects for cycles on its way out, which is a twentieth of a report
    sys.exit(status)


def _run() -> int | None:
    """The exit status. Python's own for an error is 1, which here would mean that a gate failed."""
    try:
        return program.main(prog_name="traceattn", standalone_mode=False)
    except click.ClickException as error:
        with to_stderr():
            error.show()
    except TraceError as error:
        tell(str(error))
    except MemoryError:
        tell("this machine ran out of memory. Record fewer steps, or use a larger machine.")
    except (click.Abort, KeyboardInterrupt):
        tell("interrupted.")
        return INTERRUPTED
    except SystemExit as exit:
        if exit.code in (0, None) or (isinstance(exit.code, int) and exit.code > 1):
            raise
        # click exits with 1 when its help meets a closed pipe, and so may a module given to `bench --custom`.
        tell(f"it was ended early, by a closed pipe or by code that it ran (exit: {exit.code}).")
    except Exception as error:
        _tell_unexpected(error)
    return UNUSABLE_INPUT


def _tell_unexpected(error: Exception) -> None:
    import traceback

    if os.environ.get("PYTHONDEVMODE"):
        with to_stderr():
            traceback.print_exception(error)
    if isinstance(error, OSError) and error.strerror:
        tell(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
        return
    place = traceback.extract_tb(error.__traceback__)[-1]
    tell(
        f"it failed unexpectedly, with {type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno}). "
        "Please report this as a bug. PYTHONDEVMODE=1 shows the whole stack."
    )
