"""Cells and lists that several layouts share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from traceattn.attention.kernel_names import short_name
from traceattn.causes.finding import Finding
from traceattn.causes.registry import SCENARIO_NAMES
from traceattn.quantities import UNPRINTABLE

UNKNOWN = "?"

# What our own sentences put in backticks: commands, flags, attributes and fixes. The sentences also hold names from
# the trace, whose backticks (MSVC writes `anonymous namespace') must stay as they are.
_OWN_CODE = re.compile(
    r"`((?:traceattn|pip install) [\w .&/=-]+|--[a-z][\w ,=-]*|(?:report|traceattn)\.\w+|compare|"
    + "|".join(SCENARIO_NAMES)
    + ")`"
)


def code_spans(sentence: str) -> list[tuple[str, bool]]:
    """The sentence in pieces, each with whether it is code. Code loses its backticks."""
    return [(piece, place % 2 == 1) for place, piece in enumerate(_OWN_CODE.split(sentence))]


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # makes it a figure: aligned right, and sorted by this
    full: str | None = None  # a longer form, for formats that can show it on demand
    bar: float | None = None  # drawn in place of the text, as a share of the column's width; negative for a saving
    code: str | None = None  # lines of code that stand below the text
    remark: str | None = None  # a sentence that stands below both
    path: str | None = None  # of a row in a tree. It replaces the text where the rows above are not its parents


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    ends_in_total: bool = False  # the last row sums the others, so it stands out and stays last when they are sorted
    first_rows: int | None = None  # the page shows only so many, until it is searched or asked for all

    def cells(self) -> list[list[Cell]]:
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in self.rows]

    def numeric_columns(self) -> list[bool]:
        return [any(cell.value is not None for cell in column) for column in zip(*self.cells(), strict=True)]

    def without_empty_columns(self) -> "Table":
        kept = [
            any(cell.text not in ("", UNKNOWN) or cell.bar is not None or bool(cell.code) for cell in column)
            for column in zip(*self.cells(), strict=True)
        ]
        pick = [index for index, keep in enumerate(kept) if keep]
        rows = [[row[index] for index in pick] for row in self.rows]
        return replace(self, headers=[self.headers[index] for index in pick], rows=rows)


@dataclass(frozen=True)
class Items:
    texts: Sequence[str]
    numbered: bool = False


@dataclass(frozen=True)
class Code:
    """Lines of code, a command or a unified diff. People copy it, so no format cuts it or breaks its lines."""

    text: str

    @property
    def is_diff(self) -> bool:
        return self.text.startswith(("--- ", "diff --git "))

    def lines(self) -> list[str]:
        """Printable, but with their tabs, without which a patch would not apply."""
        lines = re.split(r"\r?\n", self.text.rstrip("\r\n"))
        return ["\t".join(UNPRINTABLE.sub("\ufffd", piece) for piece in line.split("\t")) for line in lines]


Block = str | Table | Items | Code


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    # 0: the first screen. 1: open on the page, and elsewhere shown on request. 2: always on request.
    depth: int = 2
    brief: Sequence[Block] | None = None  # a shorter form for the terminal's first screen


@dataclass(frozen=True)
class Document:
    title: str
    verdict: str
    context: str
    doubts: Sequence[str]  # shown above the verdict
    sections: Sequence[Section]
    last_line: str = ""  # what to do next, for the terminal's first screen

    @property
    def try_command(self) -> str | None:
        """The one that the last line quotes. The page has no last line, and offers the command to copy."""
        quoted = (piece for piece, is_code in code_spans(self.last_line) if is_code)
        return next((code for code in quoted if code.startswith("traceattn try")), None)


def number_cell(value: float | None, write: Callable[[float], str]) -> Cell:
    return Cell(UNKNOWN) if value is None else Cell(write(value), value)


def sections(*candidates: Section) -> list[Section]:
    """Without the blocks that have nothing to show, and the sections that are then empty."""
    return [
        replace(section, blocks=blocks, brief=None if section.brief is None else _with_content(section.brief))
        for section in candidates
        if (blocks := _with_content(section.blocks))
    ]


def _with_content(blocks: Sequence[Block]) -> list[Block]:
    kept: list[Block] = []
    for block in blocks:
        if isinstance(block, Table):
            kept += [block.without_empty_columns()] if block.rows else []
        elif isinstance(block, Code):
            kept += [block] if block.text else []
        elif block.texts if isinstance(block, Items) else block:
            kept.append(block)
    return kept


def text_bar(share: float, width: int = 24) -> str:
    if share < 0:
        return "░" * round(min(-share, 1.0) * width)
    whole, eighths = divmod(round(min(share, 1.0) * width * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def findings_list(findings: Sequence[Finding]) -> Items:
    return Items([finding.text for finding in findings])


def kernel_cell(name: str | None) -> Cell:
    return Cell(short_name(name), full=name) if name else Cell("")
