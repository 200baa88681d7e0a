"""A document as Markdown that pastes into a GitHub issue."""

import html
import re

from traceattn.quantities import printable
from traceattn.render.document import Block, Cell, Code, Document, Items, Section, Table, text_bar
from traceattn.render.sections.bug_report import bug_report_sections
from traceattn.sharing.appendix import Appendix

MAX_CHARS = 65_000  # GitHub refuses an issue of more than 65,536
MAX_ROWS = 16
MAX_NAMED_VALUES = 80  # rows of a table without figures, such as versions and settings, of which any may matter
MAX_DOUBTS = 6
MAX_TEXT_CHARS = 600
MAX_CELL_CHARS = 120
MAX_SCRIPT_CHARS = 20_000  # only thousands of sequence lengths make it longer
MARKDOWN_COMMENT = "<!-- {} -->"

_VERSIONS_REQUEST = (
    "**Versions:** the trace does not say which torch ran. Please add the output of "
    "`python -m torch.utils.collect_env`, and the version of flash-attn if you use it."
)

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;"}
# An underscore inside a word is never emphasis, and escaping it would only hurt the raw text.
_MARKUP = re.compile(r"[&<>|\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]")
# GitHub links mentions, issue numbers and addresses after it has parsed escapes, so these get a zero-width space.
_LINKED = re.compile(r"@|#(?=\d)|:(?=//|\w+:)|(?<=www)\.|(?<=GH)-")


def escape(text: str, limit: int = MAX_TEXT_CHARS) -> str:
    text = printable(text if len(text) <= limit else text[: limit - 1] + "…")
    text = _MARKUP.sub(lambda mark: _ENTITIES.get(mark[0], "\\" + mark[0]), _LINKED.sub("\\g<0>\u200b", text))
    return text.replace("\u200b", "&#8203;")


def to_markdown(document: Document, appendix: Appendix | None = None) -> str:
    parts = [f"> **Caution:** {escape(doubt)}" for doubt in document.doubts[:MAX_DOUBTS]]
    parts += [f"**{escape(document.verdict)}**", escape(document.context)]
    ending = _appendix(appendix) if appendix else []
    for section in map(_section, (*document.sections, *bug_report_sections(appendix.runs if appendix else ()))):
        if sum(len(part) + len("\n\n") for part in (*parts, section, *ending)) < MAX_CHARS:
            parts.append(section)
    return "\n\n".join(parts + ending) + "\n\n"


def _appendix(appendix: Appendix) -> list[str]:
    parts = []
    if appendix.script and len(appendix.script) > MAX_SCRIPT_CHARS:
        parts.append(_collapsed("Reproducer", "It is too long to stand here. `traceattn repro TRACE` writes it."))
    elif appendix.script:
        parts.append(_collapsed("Reproducer", _fenced(Code(appendix.script), "python")))
    elif appendix.why_no_script:
        parts.append(_collapsed("Reproducer", escape(f"There is none: {appendix.why_no_script}")))
    return [*parts, _VERSIONS_REQUEST] if appendix.lacks_versions else parts


def _collapsed(title: str, body: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>\n\n{body}\n\n</details>"


def _section(section: Section) -> str:
    body = "\n\n".join(map(_block, section.blocks))
    if section.depth:
        return _collapsed(section.title, body)
    return f"#### {escape(section.title)}\n\n{body}" if section.title else body


def _block(block: Block) -> str:
    if isinstance(block, str):
        return escape(block)
    if isinstance(block, Items):
        return "\n".join(
            f"{f'{number}.' if block.numbered else '-'} {escape(text)}" for number, text in enumerate(block.texts, 1)
        )
    return _fenced(block) if isinstance(block, Code) else _table(block)


def _fenced(code: Code, language: str = "") -> str:
    # No run of backticks in the code is long enough to close this fence.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code.text))])
    return "\n".join([fence + ("diff" if code.is_diff else language), *code.lines(), fence])


def _cell(cell: Cell) -> str:
    if cell.bar is not None:
        return text_bar(cell.bar, 12)
    lines = [cell.text if cell.value is not None else escape(cell.text, MAX_CELL_CHARS)]
    lines += [f"<code>{escape(line)}</code>" for line in cell.code.splitlines()] if cell.code else []
    lines += [escape(cell.remark)] if cell.remark else []
    return "<br>".join(filter(None, lines))


def _table(table: Table) -> str:
    most_rows = MAX_ROWS if any(table.numeric_columns()) else MAX_NAMED_VALUES
    lines = [
        [escape(header) for header in table.headers],
        ["--:" if numeric else "---" for numeric in table.numeric_columns()],
    ]
    lines += [[_cell(cell) for cell in row] for row in table.cells()[:most_rows]]
    if table.ends_in_total and len(table.rows) <= most_rows:
        lines[-1][0] = f"**{lines[-1][0]}**"
    more = f"\n\nThe first {most_rows} of {len(table.rows)} rows." if len(table.rows) > most_rows else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more
