"""A document as text."""

from collections.abc import Iterator, Sequence

from traceattn.render.document import Block, Code, Document, Items, Table
from traceattn.render.text_lines import Line, Style, indented, paragraph, written
from traceattn.render.text_tables import INDENT, table_lines

DEFAULT_WIDTH = 110
LEAST_WIDTH = 20  # a narrower terminal breaks the lines itself
_DIFF_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


def to_text(document: Document, *, details: bool = False, width: int = DEFAULT_WIDTH, colour: bool = False) -> str:
    return "".join(written(line, colour) + "\n" for line in _lines(document, details, max(width, LEAST_WIDTH)))


def _lines(document: Document, details: bool, width: int) -> Iterator[Line]:
    for doubt in document.doubts:
        yield from paragraph(f"Caution: {doubt}", width, "yellow")
    yield from paragraph(document.verdict, width, "bold")
    yield from paragraph(document.context, width, "dim")
    for section in document.sections:
        blocks = section.blocks if details or section.brief is None else section.brief
        if blocks and (details or section.depth == 0):
            yield []
            yield from _section(section.title, blocks, width)
    if document.last_line and not details:
        yield from paragraph(document.last_line, width, "dim")


def _section(title: str, blocks: Sequence[Block], width: int) -> Iterator[Line]:
    first = blocks[0] if blocks else None
    if title and isinstance(first, Table) and len(first.headers) > 1 and not first.headers[0]:
        # The title takes the place of the first header, which saves a line.
        yield from table_lines(first, width, title)
        blocks = blocks[1:]
    elif title:
        yield from paragraph(title, width, "bold")
    for block in blocks:
        if block is not first and isinstance(block, Table) and len(block.headers) > 1:
            yield []
        if isinstance(block, Code):
            yield from _code(block)
        else:
            yield from indented(_block(block, width - INDENT), INDENT)


def _code(code: Code) -> Iterator[Line]:
    """At the margin, so that it can be copied as it stands."""
    for line in code.lines():
        yield [(line, _DIFF_STYLES.get(line[:1]) if code.is_diff else "cyan")]


def _block(block: str | Table | Items, width: int) -> list[Line]:
    if isinstance(block, str):
        return paragraph(block, width)
    if isinstance(block, Items):
        return list(_items(block, width))
    if len(block.headers) == 1:
        return paragraph(f"{block.headers[0]}: " + ", ".join(row[0].text for row in block.cells()), width)
    return table_lines(block, width)


def _items(items: Items, width: int) -> Iterator[Line]:
    marks = [f"{number}. " if items.numbered else "- " for number in range(1, len(items.texts) + 1)]
    mark_width = max(map(len, marks), default=0)
    for mark, text in zip(marks, items.texts, strict=True):
        first, *others = paragraph(text, width - mark_width)
        yield [(mark.ljust(mark_width), None), *first]
        yield from indented(others, mark_width)
