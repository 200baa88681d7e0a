"""The cell magic `%%traceattn`."""

import shlex
import tempfile
import traceback
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

import click

from traceattn.cli.recording import schedule_options
from traceattn.errors import TraceError

if TYPE_CHECKING:
    from traceattn.api.report import Report


@click.command(add_help_option=False)
@click.option("-o", "--output", "folder", type=click.Path(path_type=Path))
@schedule_options
def _options(**_: Any) -> None:
    pass


def register(shell: Any) -> None:
    def traceattn(line: str, cell: str) -> "Report | None":
        """Run the cell, record a few of its steps and show the report. The cell runs to its end, and writes as usual.

        %%traceattn [-o DIR] [--skip N] [--timed N] [--warmup N] [--active N] [--stacks] [--memory] [--force]
        """
        try:
            return _record_cell(shell, cell, **_options.make_context("%%traceattn", shlex.split(line)).params)
        except click.ClickException as error:
            shell.show_usage_error(error.format_message())
        except TraceError as error:
            shell.show_usage_error(error)
        return None

    shell.register_magic_function(traceattn, "cell")


def _record_cell(shell: Any, cell: str, folder: Path | None, **options: Any) -> "Report":
    from traceattn.api.recording import recording_of
    from traceattn.api.report import keep_alive

    scratch = None if folder else tempfile.TemporaryDirectory(prefix="traceattn-")
    code = _compiled(shell, cell)
    with recording_of(code, scratch.name if scratch else folder or "", options) as recording:  # type: ignore[arg-type]
        exec(code, shell.user_global_ns, shell.user_ns)
    keep_alive(recording.report, scratch)
    return recording.report


def _compiled(shell: Any, cell: str) -> CodeType:
    """Under the number of the cell that is running, and with the line numbers that its editor shows."""
    numbers = getattr(shell.compile, "_filename_map", {})
    running = [numbers[frame.filename] for frame in traceback.extract_stack() if frame.filename in numbers]
    # IPython drops blank lines at the top, so the line of the magic is kept as a comment.
    source = shell.transform_cell(f"# %%traceattn\n{cell}")
    filename = shell.compile.cache(source, running[-1] if running else shell.execution_count)
    return shell.compile(source, filename, "exec")
