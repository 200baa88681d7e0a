"""Where a result is saved, and which files it may replace: the reports and reproducers that traceattn wrote.

This is asked before any work starts, so it imports nothing heavy.
"""

import json
import os
import re
from itertools import pairwise
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.files import AnyPath, home_expanded, matches_checksum

FORMATS = {".txt": "text", ".md": "markdown", ".html": "html", ".htm": "html", ".json": "json"}
_SUFFIXES = {"text": ".txt", "markdown": ".md", "html": ".html", "json": ".json"}
MAX_RESULT_BYTES = 200_000_000  # far above the largest page, and little enough to read at once

# The line below the verdict: of a run or a report, a comparison or a ranking, a benchmark, and a trial.
_CONTEXT = re.compile(
    r" · [\d,]+ steps? · | per step(?: under the profiler)? · |^\w+ step times · | · medians of \d+ repeats? · "
    r"| · started \d+ times?$"
)
_TEXT_ENDING = "Add --details for the evidence and all else."
_MARKDOWN_OPENING = re.compile(r"(?:> \*\*Caution:\*\* .*\n\n)*\*\*.*\*\*\n\n(?P<context>.*)\n")
_MARKDOWN_LAST_LINES = ("</details>", "| ", "**Versions:** ")
_SCRIPT_OPENING = re.compile(r'"""Runs .* of a profiled step alone.*\n\nWritten by traceattn\. ')


def names_folder(path: AnyPath) -> bool:
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(home_expanded(path))  # noqa: PTH112


def file_path(output: AnyPath, name_in_folder: str) -> Path:
    return home_expanded(output) / name_in_folder if names_folder(output) else home_expanded(output)


def result_path(output: AnyPath, result_name: str, format: str | None) -> Path:
    """In a folder, the file is named after the result and the format."""
    return file_path(output, result_name + _SUFFIXES.get(format or "text", ""))


def refuse_to_replace_foreign(path: Path) -> None:
    """Raise if `path` holds anything but a result of ours. A trace is none: it takes a training run to make again."""
    # A device or a pipe is written to, and not replaced. os.path, since Path raises where it may not look.
    if os.path.isfile(path) and not _is_replaceable(path):  # noqa: PTH113
        raise TraceError(
            f"{path}: would be lost, and is not a report or a reproducer as traceattn wrote it. Choose another path, "
            "or replace it with --force (overwrite=True)."
        )


def _is_replaceable(path: Path) -> bool:
    try:
        if path.stat().st_size > MAX_RESULT_BYTES:
            return False
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeError):
        return False
    if not text:  # as mktemp leaves it
        return True
    if (is_unedited := matches_checksum(text)) is not None:
        return is_unedited
    return any(is_form(text) for is_form in (_is_json, _is_page, _is_markdown, _is_script, _is_text))


def _is_json(text: str) -> bool:
    if not text.startswith('{\n  "schema": '):
        return False
    try:
        return {"verdict", "findings"} <= json.loads(text).keys()
    except (ValueError, RecursionError):
        return False


def _is_page(text: str) -> bool:
    is_whole = text.lstrip().startswith("<!DOCTYPE html>") and text.rstrip().endswith("</script>\n</body>\n</html>")
    return is_whole and '</head>\n<body>\n<main class="traceattn">\n<p class="context">traceattn ' in text


def _is_markdown(text: str) -> bool:
    """The first release wrote no checksum into Markdown or scripts, so they go by how they begin and end."""
    opening = _MARKDOWN_OPENING.match(text)
    return bool(opening and _CONTEXT.search(opening["context"])) and _last_line(text).startswith(_MARKDOWN_LAST_LINES)


def _is_script(text: str) -> bool:
    return bool(_SCRIPT_OPENING.match(text)) and _last_line(text) == "    sys.exit(0 if all(ran) else 1)"


def _is_text(text: str) -> bool:
    """Nothing may stand before the cautions or after the last section, as it does in a log that holds a report."""
    opening, _, sections = text.partition("\n\n")
    paragraphs = _paragraphs(opening)
    if not _CONTEXT.search(paragraphs[-1]) or not all(one.startswith("Caution: ") for one in paragraphs[:-2]):
        return False
    return _last_line(sections).startswith(" ") or _paragraphs(sections)[-1].endswith(_TEXT_ENDING)


def _paragraphs(text: str) -> list[str]:
    """Undoes the wrapping: a line continues the one before if its first word had no room there."""
    from traceattn.render.terminal import DEFAULT_WIDTH
    from traceattn.render.text_lines import width_of

    lines = text.rstrip("\n").split("\n")
    paragraphs = [[lines[0]]]
    for before, line in pairwise(lines):
        if width_of(f"{before} {line.partition(' ')[0]}") <= DEFAULT_WIDTH:
            paragraphs.append([])
        paragraphs[-1].append(line)
    return [" ".join(paragraph) for paragraph in paragraphs]


def _last_line(text: str) -> str:
    return text.rstrip("\n").rpartition("\n")[2]
