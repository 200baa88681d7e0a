"""The options that every command has for its output, and the writing of it."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from traceattn.render.document import printable

if TYPE_CHECKING:
    from traceattn.api.result import Result

GATE_FAILED = 1
UNUSABLE_INPUT = 2
MAX_WIDTH = 120

Command = Callable[..., Any]


def tell(text: str) -> None:
    click.echo(f"traceattn: {printable(text)}", err=True)


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several click options as one decorator."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


@dataclass(frozen=True)
class Output:
    format: str | None
    path: Path | None
    details: bool

    def write(self, result: "Result") -> None:
        if self.path:
            from traceattn.api.result import FORMATS

            result.save(
                self.path, format=self.format or FORMATS.get(self.path.suffix.lower(), "text"), details=self.details
            )
            tell(f"wrote {self.path}")
        elif self.format in (None, "text") and sys.stdout.isatty():
            from traceattn.render.terminal import to_text

            width = min(shutil.get_terminal_size().columns, MAX_WIDTH)
            text = to_text(result._document(), details=self.details, width=width, colour=not os.environ.get("NO_COLOR"))
            click.echo(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), nl=False)
        else:
            write_utf8(result.render(self.format or "text", details=self.details))


def write_utf8(text: str) -> None:
    """Whatever the locale, since a file or another program reads it."""
    try:
        click.echo(text.encode(), nl=False)
    except BrokenPipeError:
        # The reader has what it wanted, as with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def with_output(*path_flags: str) -> Callable[[Command], Command]:
    """Adds the output options, and passes them on as one argument, `output`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--format",
            type=click.Choice(["text", "markdown", "html", "json"]),
            help="By default text, or as the output file's suffix says.",
        )
        @click.option(
            *path_flags, "path", type=click.Path(dir_okay=False, path_type=Path), help="Write the result to this file."
        )
        @click.option("--details", is_flag=True, help="Show every section in the text format.")
        @wraps(command)
        def with_one_argument(format: str | None, path: Path | None, details: bool, **others: Any) -> Any:
            return command(output=Output(format, path, details), **others)

        return with_one_argument

    return decorate
