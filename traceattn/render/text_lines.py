"""Lines of text for a terminal: wrapped to a width, and in styles that can be left out."""

import re
from collections.abc import Iterable
from typing import Literal

from traceattn.quantities import printable

Style = Literal["bold", "dim", "red", "green", "yellow", "cyan"] | None
Line = list[tuple[str, Style]]

_ANSI_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_MAY_NOT_TAKE_ONE_CELL = re.compile("[^ -\u02ff\u2010-\u2027\u2190-\u22ff\u2500-\u259f]")
_WORD = re.compile(r"( *)([^ ]+)")


def width_of(text: str) -> int:
    """In the terminal's cells, of which a Chinese character takes two."""
    if not _MAY_NOT_TAKE_ONE_CELL.search(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrapped(text: str, width: int) -> list[str]:
    """Broken at spaces. Only a word that is longer than a whole line is broken itself."""
    if width_of(text) <= width:
        return [text]
    lines = [""]
    for spaces, word in _WORD.findall(text):
        if width_of(lines[-1] + spaces + word) <= width:
            lines[-1] += spaces + word
            continue
        if lines[-1]:
            lines.append("")
        for character in word:
            if lines[-1] and width_of(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def paragraph(text: str, width: int, style: Style = None) -> list[Line]:
    return [[(line, style)] for line in wrapped(printable(text), width)]


def indented(lines: Iterable[Line], spaces: int) -> list[Line]:
    return [[(" " * spaces, None), *line] for line in lines]


def written(line: Line, colour: bool) -> str:
    text = "".join(
        f"\x1b[{_ANSI_CODES[style]}m{text}\x1b[0m" if colour and style and text else text for text, style in line
    )
    # Only a line of several pieces has padding. A line of code keeps its last spaces, which matter in a diff.
    return text.rstrip() if len(line) > 1 else text
