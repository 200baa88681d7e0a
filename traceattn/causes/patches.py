"""The changes that a patch is made of. They name places in the unpatched files, so any of them can be combined."""

from dataclasses import dataclass

Position = tuple[int, int]  # a line from 1, and a column in characters from 0


class UnpatchableError(Exception):
    """No edit of the user's files or arguments makes the change. The message says what must change where."""


@dataclass(frozen=True)
class SetArgument:
    file: str
    call_end: Position
    name: str
    code: str | None  # None removes it
    position: int | None = None  # where it stands if it is passed without its name


@dataclass(frozen=True)
class ReplaceCall:
    file: str
    call_end: Position
    code: str


@dataclass(frozen=True)
class ReplaceStatement:
    file: str
    start: Position
    code: str | None  # None deletes it


@dataclass(frozen=True)
class Insert:
    file: str
    start: Position  # of the statement beside which it goes
    code: str
    before: bool = False


@dataclass(frozen=True)
class Wrap:
    """Puts consecutive statements of one block under a `with`."""

    file: str
    first: Position
    last: Position
    context: str


@dataclass(frozen=True)
class DropContext:
    """Takes one item out of a `with`. Without any other, its body moves out."""

    file: str
    start: Position
    item: int


@dataclass(frozen=True)
class SetOption:
    flags: tuple[str, ...]  # all the spellings, which go from the command
    takes_value: bool
    words: tuple[str, ...]  # which are added


@dataclass(frozen=True)
class SetVariable:
    name: str
    value: str


FileChange = SetArgument | ReplaceCall | ReplaceStatement | Insert | Wrap | DropContext
Change = FileChange | SetOption | SetVariable


@dataclass(frozen=True)
class Patch:
    changes: list[Change]
    # What it may change that no short run can check. Such a patch is unsafe, and is tried only if it is asked for.
    risk: str | None = None
