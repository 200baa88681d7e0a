"""The options that every command has for its output, and the writing of it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from traceattn.api.outputs import FORMATS, refuse_to_replace_foreign, result_path
from traceattn.errors import TraceError
from traceattn.files import refuse_to_replace, refuse_unwritable
from traceattn.quantities import printable

if TYPE_CHECKING:
    from traceattn.api.result import Result

GATE_FAILED = 1
UNUSABLE_INPUT = 2
MAX_WIDTH = 120
STANDARD_STREAM = "-"  # in place of a path: stdin or stdout

Command = Callable[..., Any]

force_option = click.option(
    "--force", "overwrite", is_flag=True, help="Replace the output file even if traceattn did not write it."
)


def to_stderr() -> AbstractContextManager[None]:
    """Where stderr is closed or full nobody can be told, but the exit status must still be right."""
    return suppress(OSError, ValueError)


def tell(text: str) -> None:
    with to_stderr():
        click.echo(f"traceattn: {printable(text)}", err=True)


def settle_streams() -> None:
    """Drop what cannot be written. Python would try again at exit, complain, and change the exit status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except (OSError, ValueError):
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several click options as one decorator."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Output(Struct, frozen=True):
    format: str | None
    path: str | None  # as it was typed, since a closing slash means a folder; None for stdout
    details: bool
    overwrite: bool = False

    def write(self, result: "Result") -> None:
        if self.path:
            format = self.format or FORMATS.get(os.path.splitext(self.path)[1].lower(), "text")  # noqa: PTH122
            tell(f"wrote {result.save(self.path, format=format, details=self.details, overwrite=self.overwrite)}")
        elif self.format in (None, "text") and sys.stdout and sys.stdout.isatty():
            from shutil import get_terminal_size

            from traceattn.api.result import document_of
            from traceattn.render.terminal import to_text

            width = min(get_terminal_size().columns, MAX_WIDTH)
            text = to_text(
                document_of(result, details=self.details),
                details=self.details,
                width=width,
                colour=not os.environ.get("NO_COLOR"),
            )
            write_stdout(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
        else:
            write_utf8(result.render(self.format or "text", details=self.details))


def write_utf8(text: str) -> None:
    """Whatever the locale, since a file or another program reads it."""
    write_stdout(text.encode(errors="replace"))


def write_stdout(content: str | bytes) -> None:
    if sys.stdout is None:
        raise TraceError("stdout is closed, so the result cannot be written. Give a file for it.")
    try:
        if isinstance(content, str):
            click.echo(content, nl=False)
        else:
            _write_whole(content)
    except BrokenPipeError:
        pass  # the reader has what it wanted, as with `| head`
    except OSError as error:
        raise TraceError(f"stdout cannot be written ({error.strerror or error}). Give a file for it.") from error


def _write_whole(content: bytes) -> None:
    """Under `python -u`, a write that fills the disk returns a short count, and only the next one raises."""
    sys.stdout.flush()
    rest = memoryview(content)
    while rest:
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.buffer.flush()


def _named_files(value: object) -> Iterator[str]:
    """Whatever in a command's arguments may name a file: also `--data=FILE` and `FILE:function`."""
    if isinstance(value, tuple | list):
        for one in value:
            yield from _named_files(one)
    elif isinstance(value, str):
        yield from filter(None, (value, value.partition("=")[2], value.rpartition(":")[0]))


def _result_name(command_name: str | None, arguments: dict[str, Any]) -> str:
    """What the command's result will be called in a folder."""
    if command_name == "compare":
        return "ranking" if len(arguments["given"]) > 2 else "comparison"
    if command_name == "demo" and arguments["pair"]:
        return "comparison"
    return {"bench": "benchmark", "try": "trial"}.get(command_name or "", "report")


def _check_path(path: Path, arguments: dict[str, Any], overwrite: bool) -> None:
    """Before the work, which may take minutes. Saving checks again, against the files that were found in folders."""
    refuse_to_replace(path, _named_files(list(arguments.values())))
    # `-m train` and `--custom module:f` read files that no argument names, so --force does not lift this.
    if path.suffix.lower() == ".py" and os.path.isfile(path):  # noqa: PTH113
        raise TraceError(f"{path}: is a script, and would be lost. Write the result to another path.")
    refuse_unwritable(path)
    if not overwrite:
        refuse_to_replace_foreign(path)


def with_output(*path_flags: str) -> Callable[[Command], Command]:
    """Adds the output options, and passes them on as one argument, `output`.

    A command that takes `--report` also records. It has `--force` among its own options, which then serves both.
    """
    has_own_force = "--report" in path_flags

    def decorate(command: Command) -> Command:
        @click.option(
            "--format",
            type=click.Choice(["text", "markdown", "html", "json"]),
            help="By default text, or as the output file's suffix says.",
        )
        @click.option(
            *path_flags,
            "path",
            type=click.Path(readable=False, allow_dash=True),
            help="Write the result to this file, or into this folder/. - is stdout.",
        )
        @click.option("--details", is_flag=True, help="Show every section in the text format.")
        @wraps(command)
        def with_one_argument(format: str | None, path: str | None, details: bool, **others: Any) -> Any:
            path = None if path == STANDARD_STREAM else path
            overwrite = others["overwrite"] if has_own_force else others.pop("overwrite")
            if path:
                name = _result_name(click.get_current_context().command.name, others)
                _check_path(result_path(path, name, format), others, overwrite)
            return command(output=Output(format, path, details, overwrite), **others)

        return with_one_argument if has_own_force else force_option(with_one_argument)

    return decorate
