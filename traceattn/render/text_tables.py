"""Fitting a table into a terminal's width without ever breaking a figure.

Where room is short, text wraps. Then the bars go, as they only repeat a figure. Then the last columns move to a second
table below the first, which repeats the rows' names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from traceattn.quantities import printable
from traceattn.render.document import Cell, Table, text_bar
from traceattn.render.text_lines import Line, Style, indented, paragraph, width_of, wrapped

INDENT = 2
BELOW_ROW_INDENT = 7
COLUMN_GAP = 2
MOST_BAR_WIDTH = 24
LEAST_TEXT_WIDTH = 10  # narrower text is hard to read
LONGEST_WHOLE_WORD = 14  # longer ones, such as kernels' names, may be broken


@dataclass(frozen=True)
class _Column:
    header: tuple[str, Style]
    cells: Sequence[tuple[str, Style]]
    is_figure: bool
    is_bar: bool
    indent: int = 0  # of the cells, under a title

    @cached_property
    def full_width(self) -> int:
        return max([width_of(self.header[0]), *(self.indent + width_of(text) for text, _ in self.cells)])

    @cached_property
    def wrapped_width(self) -> int:
        """With no word broken, and no figure parted from its unit."""
        if self.is_bar:
            return self.full_width
        words = [word for text, _ in (self.header, *self.cells) for word in text.split()]
        if self.is_figure:
            return max(map(width_of, [*words, *(text for text, _ in self.cells)]))
        return min(self.full_width, self.indent + max([LEAST_TEXT_WIDTH, *map(width_of, words)]))

    @property
    def least_width(self) -> int:
        is_text = not (self.is_figure or self.is_bar)
        return min(self.wrapped_width, self.indent + LONGEST_WHOLE_WORD) if is_text else self.wrapped_width


def table_lines(table: Table, width: int, title: str | None = None) -> list[Line]:
    """A `title` stands in place of the first header."""
    columns, rows = _columns(table, width, title), table.cells()
    if _width_needed(columns) > width:
        columns = [column for column in columns if not column.is_bar] or columns
    first, *others = _split(columns, width)
    lines = list(_lines(first, width, below=[row[0] for row in rows]))
    for part in others:
        lines += [[], *_lines(part, width)]
    return lines


def _columns(table: Table, width: int, title: str | None) -> list[_Column]:
    columns = []
    for number, (header, is_figure) in enumerate(zip(table.headers, table.numeric_columns(), strict=False)):
        cells = [row[number] for row in table.cells()]
        texts = [_text(cell, width) for cell in cells]
        if table.ends_in_total and cells[-1].bar is None:
            texts[-1] = texts[-1][0], "bold"
        is_titled = bool(title) and number == 0
        heading: tuple[str, Style] = (printable(title), "bold") if title and is_titled else (printable(header), "dim")
        is_bar = any(cell.bar is not None for cell in cells)
        columns.append(_Column(heading, texts, is_figure, is_bar, INDENT if is_titled else 0))
    return columns


def _text(cell: Cell, width: int) -> tuple[str, Style]:
    if cell.bar is None:
        return printable(cell.text), None
    return text_bar(cell.bar, min(MOST_BAR_WIDTH, width // 4)), "green" if cell.bar < 0 else "cyan"


def _width_needed(columns: Sequence[_Column]) -> int:
    return sum(column.least_width for column in columns) + COLUMN_GAP * (len(columns) - 1)


def _split(columns: list[_Column], width: int) -> list[list[_Column]]:
    """Tables that each begin with the first column, and fit if any can."""
    parts = [columns[:2]]
    for column in columns[2:]:
        if _width_needed([*parts[-1], column]) > width:
            parts.append(columns[:1])
        parts[-1].append(column)
    return parts


def _widths(columns: Sequence[_Column], width: int) -> list[int]:
    """The widest column gives way until all fit: first by wrapping, and only then by breaking words."""
    widths = [column.full_width for column in columns]
    for floors in (
        [column.wrapped_width for column in columns],
        [column.least_width for column in columns],
        [column.least_width if column.is_figure else column.indent + 1 for column in columns],
    ):
        while sum(widths) + COLUMN_GAP * (len(columns) - 1) > width and (
            yielding := [number for number, floor in enumerate(floors) if widths[number] > floor]
        ):
            widths[max(yielding, key=widths.__getitem__)] -= 1
    return widths


def _lines(columns: Sequence[_Column], width: int, below: Sequence[Cell] = ()) -> Iterator[Line]:
    """`below` has, for each row, the cell whose code and remark stand below it."""
    if not columns:
        return
    widths = _widths(columns, width)
    yield from _row(columns, widths, [column.header for column in columns], indent=0)
    for row, cell in zip_longest(zip(*(column.cells for column in columns), strict=True), below):
        yield from _row(columns, widths, row, columns[0].indent)
        for code in cell.code.splitlines() if cell and cell.code else ():
            yield from indented(paragraph(code, width - BELOW_ROW_INDENT, "cyan"), BELOW_ROW_INDENT)
        if cell and cell.remark:
            yield from indented(paragraph(cell.remark, width - BELOW_ROW_INDENT, "dim"), BELOW_ROW_INDENT)


def _row(
    columns: Sequence[_Column], widths: Sequence[int], cells: Sequence[tuple[str, Style]], indent: int
) -> Iterator[Line]:
    inner_widths = [widths[0] - indent, *widths[1:]]
    texts = [wrapped(text, inner) for (text, _), inner in zip(cells, inner_widths, strict=True)]
    for pieces in zip_longest(*texts, fillvalue=""):
        line: Line = [(" " * indent, None)]
        for column, inner, piece, (_, style) in zip(columns, inner_widths, pieces, cells, strict=True):
            padding = " " * (inner - width_of(piece))
            before, after = (padding, "") if column.is_figure else ("", padding)
            line += [(before, None), (piece, style), (after + " " * COLUMN_GAP, None)]
        yield line
