"""The page's long tables of ops and kernels, which its search looks through."""

import html
from collections.abc import Sequence

from traceattn.quantities import ms, number, printable
from traceattn.render.document import Block, Cell, Section, Table, kernel_cell, number_cell
from traceattn.render.sections.ops import MAX_NAME_CHARS, MAX_OPS, kernel_rows, op_rows
from traceattn.report.catalogue import Catalogue, NameTime
from traceattn.report.records import Summary

FIRST_ROWS = 12
# Each table's part of the page's 8 MB, of which plotly takes 4.7. That is room for about 700 kernels.
MAX_TABLE_CHARS = 500_000
ROW_MARKUP_CHARS = 350
_FIGURES = ("category", "calls", "time", "in attention")


def catalogue_sections(summary: Summary, catalogue: Catalogue | None) -> list[Section]:
    """Without a catalogue, as in text and in a report read back from JSON, there are only the largest kernels."""
    if catalogue is None:
        return [Section("Largest kernels", [kernel_rows(summary.kernels)])]
    ops = [[_op_cell(one.name), *_figures(one), Cell(one.source or "")] for one in catalogue.ops]
    kernels = [
        [kernel_cell(one.name), *_figures(one), _op_cell(one.op), Cell(one.source or "")] for one in catalogue.kernels
    ]
    more_ops = op_rows(summary.ops[MAX_OPS:])
    return [
        Section("All ops by name", _long_table(["op", *_FIGURES, "mostly at"], ops)),
        Section("All kernels", _long_table(["kernel", *_FIGURES, "mostly by", "mostly at"], kernels)),
        Section("Smaller ops outside attention", _long_table(more_ops.headers, more_ops.cells(), first_rows=0)),
    ]


def _op_cell(name: str | None) -> Cell:
    if name is None:
        return Cell("")
    return Cell(name if len(name) <= MAX_NAME_CHARS else name[: MAX_NAME_CHARS - 1] + "…", full=name)


def _figures(one: NameTime) -> list[Cell]:
    in_attention = number_cell(one.attention_ms, ms) if one.attention_ms else Cell("")
    return [Cell(one.category or ""), number_cell(one.count, number), number_cell(one.device_ms, ms), in_attention]


def _long_table(headers: Sequence[str], rows: Sequence[Sequence[Cell]], first_rows: int = FIRST_ROWS) -> list[Block]:
    """As many rows as the page has room for."""
    room_chars = MAX_TABLE_CHARS
    for kept, row in enumerate(rows):
        room_chars -= ROW_MARKUP_CHARS + sum(len(html.escape(cell.text + printable(cell.full or ""))) for cell in row)
        if room_chars < 0:
            rest = (
                f"The page has room for the longest {kept:,} of {len(rows):,} rows, and its search finds only those. "
                "`report.kernels` has all of them."
            )
            return [Table(headers, rows[:kept], first_rows=first_rows), rest]
    return [Table(headers, rows, first_rows=first_rows)]
