"""Tables at any width."""

import re

import pytest

import traceattn
from traceattn.quantities import printable
from traceattn.render.document import Cell, Document, Section, Table
from traceattn.render.terminal import to_text


@pytest.mark.parametrize("width", [30, 40, 60, 80, 120])
def test_no_figure_is_split_and_no_line_is_too_long(loaded, width):
    report = loaded("gpt_mask")
    for document in (report._document(), traceattn.compare(report, loaded("gpt_loader"))._document()):
        text = to_text(document, details=True, width=width)
        assert max(map(len, text.splitlines())) <= width
        tables = [block for section in document.sections for block in section.blocks if isinstance(block, Table)]
        cells = [cell for table in tables for row in table.cells() for cell in row]
        figures = {printable(cell.text) for cell in cells if cell.value is not None and cell.bar is None}
        assert len(figures) > 20
        assert [figure for figure in figures if figure not in text] == []


def table_at(width, name="attention", colour=False):
    table = Table(["", "time", "share", ""], [[name, Cell("1,234.5 ms", 1234.5), Cell("41%", 0.41), Cell("", bar=0.5)]])
    document = Document("", "Verdict.", "", [], [Section("Budget", [table], 0)])
    return to_text(document, width=width, colour=colour).splitlines()[3:]


def test_the_bar_goes_first_and_then_columns_move_down():
    assert table_at(40) == ["Budget             time  share", "  attention  1,234.5 ms    41%  █████"]
    assert table_at(30) == ["Budget             time  share", "  attention  1,234.5 ms    41%"]
    assert table_at(24) == [
        "Budget             time",
        "  attention  1,234.5 ms",
        "",
        "Budget       share",
        "  attention    41%",
    ]


def test_wide_characters_take_two_cells():
    assert table_at(30, "注意力机制") == [
        "Budget              time",
        "  注意力机制  1,234.5 ms",
        "",
        "Budget        share",
        "  注意力机制    41%",
    ]


def test_colour_changes_no_text():
    coloured = table_at(80, colour=True)
    assert "\x1b[1mBudget\x1b[0m" in coloured[0]
    assert [re.sub(r"\x1b\[\d+m", "", line) for line in coloured] == table_at(80)
